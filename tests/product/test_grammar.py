"""Whatever a model would write, a reply that ends by itself follows its schema."""

import json
import random
from functools import cache
from typing import Annotated, Literal

import families
import pytest
import tiny
import torch
from jsonschema import Draft202012Validator
from llguidance.hf import from_tokenizer
from pydantic import BaseModel, Field, TypeAdapter
from serving import CALL, END
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from norn.scripts.engine.events import Content, Reasoning, Settings, ToolCall, text_of
from norn.scripts.engine.grammar import Grammar, answer_matcher, call_matcher
from norn.scripts.engine.reply import Reply
from norn.scripts.engine.sampling import Sampler
from norn.scripts.engine.schemas import SchemaError

ADD = {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}, "required": ["a", "b"]}
LEAVES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "number"},
    {"type": "string", "minLength": 1, "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"enum": ["<tool_call>", "</think>", END, "世界", "3", 3, None]},
    {"$ref": "#/$defs/pair"},
]


def sentencepiece():
    """Like Llama 2's: it adds a space before a text, and its tokens cross the edges of tags and of JSON's parts."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False, prepend_scheme="first")
    backend.train_from_iterator(
        [f"<think>Hm.</think>Yes {CALL}"], trainers.BpeTrainer(vocab_size=60, show_progress=False)
    )
    saved = json.loads(backend.to_str())
    saved["model"]["vocab"] |= {f"<0x{byte:02X}>": backend.get_vocab_size() + byte for byte in range(256)}
    backend = Tokenizer.from_str(json.dumps(saved))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


@cache
def tokenizer_and_vocabulary(name):
    tokenizer = {"bytes": tiny.tokenizer, "sentencepiece": sentencepiece}.get(name, lambda: families.tokenizer(name))()
    return tokenizer, from_tokenizer(tokenizer)


def start(name, answer=None, tools=None, allows_text=False, prompt="assistant\n", **settings):
    tokenizer, vocabulary = tokenizer_and_vocabulary(name)
    call = tools and call_matcher(vocabulary, tools, tools)
    grammar = Grammar(answer and answer_matcher(vocabulary, answer), call, allows_text, tools or {})
    listed = tools and [{"name": name, "parameters": schema} for name, schema in tools.items()]
    settings = Settings(grammar=grammar, tools=listed, **{"max_tokens": 400, **settings})
    reply = Reply(tokenizer, tokenizer.encode(prompt), settings, {tokenizer.eos_token_id})
    return tokenizer, reply, Sampler(settings, GenerationConfig())


def wishing(text, name="qwen3", **options):
    """What comes of a model whose nth wish is the nth token of `text`, and that closes its JSON when overruled."""
    tokenizer, reply, sampler = start(name, **options)
    wishes = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    while not reply.finish_reason:
        logits = torch.zeros(len(tokenizer))
        logits[tokenizer.encode('"}1', add_special_tokens=False)] = torch.tensor([1.0, 3.0, 2.0])
        logits[wishes[min(len(reply.tokens), len(wishes) - 1)]] = 9
        reply.write(logits, sampler)
    return said(reply)


def said(reply):
    calls = [(part.name, part.arguments) for part in reply.parts if isinstance(part, ToolCall)]
    return text_of(reply.parts, Reasoning), text_of(reply.parts, Content), calls


def random_object(draw, depth=2):
    def value():
        if not depth or (kind := draw.random()) < 0.6:
            return draw.choice(LEAVES)
        if kind < 0.75:
            return {"type": "array", "items": draw.choice(LEAVES), "minItems": 1, "maxItems": 2}
        return {"anyOf": draw.sample(LEAVES, 2)} if kind < 0.9 else random_object(draw, depth - 1)

    keys = draw.sample(["name", "arguments", "format", "é", 'q"'], draw.randint(1, 3))
    return {"type": "object", "properties": {key: value() for key in keys}, "required": keys[:2]}


@pytest.mark.parametrize("name", ["bytes", "qwen3", "sentencepiece"])
def test_random_logits_give_replies_that_validate(name):
    draw, noise, ended = random.Random(0), torch.Generator().manual_seed(0), 0
    pair = {"$defs": {"pair": {"type": "array", "prefixItems": LEAVES[:2], "items": False, "minItems": 2}}}
    for seed in range(25):
        answer, one, other = (random_object(draw) | pair for _ in range(3))
        tools = {"get": one, "get_all": other}
        asked = draw.choice([{"answer": answer}, {"tools": tools}, {"answer": answer, "tools": tools}])
        prompt = draw.choice(["assistant\n", "assistant\n<think>\n"])
        tokenizer, reply, sampler = start(name, **asked, prompt=prompt, temperature=1, seed=seed, thinking_budget=5)
        while not reply.finish_reason:
            logits = 3 * torch.randn(len(tokenizer) + 40, generator=noise)
            if name == "sentencepiece":  # its decoder cannot stream a thought that is not UTF-8
                logits[tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(128, 256)])] -= 30
            reply.write(logits, sampler)
        if reply.finish_reason == "stop":
            ended += 1
            _, content, calls = said(reply)
            assert bool(content) != bool(calls)
            assert calls or "answer" in asked
            for schema, value in [(tools[tool], given) for tool, given in calls] or [(answer, json.loads(content))]:
                Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(value)
    assert ended >= 22


@pytest.mark.parametrize("name", ["bytes", "qwen3"])
def test_what_follows_the_schema_is_left_as_the_model_writes_it(name):
    text = '{\n  "a": 1,\n  "b": "a. <b>"\n}'
    assert wishing(text, name, answer=ADD, stop=(".",)) == ("", text, [])
    assert wishing(f"{CALL}\n{CALL}", name, tools={"add": ADD}) == ("", "", [("add", {"a": 1, "b": "é"})] * 2)


def test_the_model_may_think_first_and_may_choose_between_a_call_and_the_answer():
    asked, thought = {"answer": ADD, "tools": {"add": ADD}}, "<think>Hm.</think>\n\n"
    assert wishing(thought + CALL, **asked) == ("Hm.", "", [("add", {"a": 1, "b": "é"})])
    assert wishing(thought + '{"a": 2, "b": ""}', **asked) == ("Hm.", '{"a": 2, "b": ""}', [])


def test_no_text_follows_a_required_call():
    assert wishing(f"{CALL}Done.", tools={"add": ADD}) == ("", "", [("add", {"a": 1, "b": "é"})])


@pytest.mark.parametrize("name", ["bytes", "qwen3"])
def test_a_strict_tool_leaves_text_free_and_puts_a_call_right(name):
    assert wishing("No {call}.", name, tools={"add": ADD}, allows_text=True) == ("", "No {call}.", [])
    wrong = "Sure.\n" + CALL.replace("add", "sub").replace("1", "x")
    assert wishing(wrong, name, tools={"add": ADD}, allows_text=True) == ("", "Sure.", [("add", {"a": 1, "b": "é"})])


def test_a_call_in_another_form_counts_only_if_it_follows_a_strict_schema():
    right, wrong = (f'{{"name": "add", "parameters": {{"b": "x", "a": {a}}}}}' for a in ("1", "1.5"))
    assert wishing(right, "llama3_1", tools={"add": ADD}, allows_text=True) == ("", "", [("add", {"a": 1, "b": "x"})])
    assert wishing(wrong, "llama3_1", tools={"add": ADD}, allows_text=True) == ("", wrong, [])


def test_a_number_too_large_for_a_float_still_makes_a_call():
    tools = {"add": {"properties": {"a": {"type": "number"}}}}
    *_, [(_, arguments)] = wishing('<tool_call>\n{"name": "add", "arguments": {"a": 1e999}}\n</tool_call>', tools=tools)
    assert 1e308 < arguments["a"] < float("inf")


def follows(schema, text):
    end = answer_matcher(tokenizer_and_vocabulary("bytes")[1], schema).after(text)
    return end is not None and end.is_complete


def test_an_object_has_only_the_keys_that_it_lists_unless_it_asks_for_more():
    more = '{"a": 1, "b": "", "c": 2}'
    assert not follows(ADD, more)
    assert follows(ADD | {"additionalProperties": True}, more)
    assert follows(ADD | {"required": ["c"]}, more)
    assert follows({"allOf": [ADD, {"properties": {"c": {}}}]}, more)


def test_white_space_is_bounded_and_an_unknown_format_is_passed_over():
    assert follows({"type": "array"}, "[\n    1\n]")
    assert not follows({"type": "array"}, "[\n\n1]")
    assert follows({"type": "string", "format": "password"}, '"x"')


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)a"}, "look-around"),
        ({"type": "string", "pattern": "a?" * 5001}, "10,000 characters"),
        ({"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}}, "too many references"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_unless_its_tool_is_not_strict(schema, says):
    vocabulary, tools = tokenizer_and_vocabulary("bytes")[1], {"f": {"properties": {"a": schema}, "required": ["a"]}}
    with pytest.raises(SchemaError, match=says):
        answer_matcher(vocabulary, schema)
    with pytest.raises(SchemaError, match=f"^f: .*{says}"):
        call_matcher(vocabulary, tools, ["f"])
    assert call_matcher(vocabulary, tools, []).after('{"name": "f", "arguments": {"a": []}}\n').is_complete


def test_unions_as_pydantic_and_titled_enums_write_them():
    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]
        friend: "Dog | None"

    union = TypeAdapter(Annotated[Cat | Dog, Field(discriminator="kind")]).json_schema()
    assert follows(union, '{"kind": "dog", "friend": {"kind": "dog", "friend": null}}')
    assert not follows(union, '{"kind": "dog"}')
    titled = {"oneOf": [{"const": 1, "title": "One"}, {"const": 2, "title": "Two"}]}
    assert [follows(titled, text) for text in "123"] == [True, True, False]
