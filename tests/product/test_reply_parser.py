"""Each family's tool calls, text that only looks like one, and replies cut into any pieces."""

import json
import random
from itertools import groupby, pairwise

import families
import pytest

from norn.scripts.common.prompts import turn_end
from norn.scripts.engine.events import Settings, ToolCall
from norn.scripts.engine.reply import Reply
from norn.scripts.engine.reply_parser import ReplyParser

SCHEMAS = {"n": {"type": "integer"}, "on": {"anyOf": [{"type": "boolean"}, {"type": "null"}]}, "odd": {"anyOf": True}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": SCHEMAS}}}]
QUOTED = 'a </tool_call> "<tool_call>" } ] \\ </parameter> ``` </function>\n世界'
ARGUMENTS = {"n": 1, "on": True, "odd": "2", "text": QUOTED}
GIVEN = json.dumps(ARGUMENTS, ensure_ascii=False)
FORMS = [
    f'<tool_call>\n{{"name": "add", "arguments": {GIVEN}}}\n</tool_call>',
    f'<tool_call>{{"name": "add", "parameters": {GIVEN}}}',
    f'<tool_call>{{"name": "add", "arguments": {json.dumps(GIVEN)}}}</tool_call>',
    f'<|python_tag|>{{"type": "function", "name": "add", "parameters": {GIVEN}}}',
    f'{{"name": "add", "parameters": {json.dumps(ARGUMENTS | {"n": "1", "on": "true"})}}}',
    f"<function=add>{GIVEN}</function>",
    f"[TOOL_CALLS]add[ARGS]{GIVEN}",
    f'[TOOL_CALLS] [{{"name": "add", "arguments": {GIVEN}}}]',
    f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{GIVEN}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<tool_call>\n<function=add>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
]
SCRAPS = ["<think>", "</think>", " ", "\n", "a", "é", ";", "\ufdd2", *'{}[]"\\<', "NaN", "1e999", '"\\ud800"', "[" * 70]


def parse(*pieces, tools=TOOLS, **options):
    parser = ReplyParser(tools, **options)
    return joined([part for piece in pieces for part in parser.feed(piece)] + parser.feed("", last=True))


def joined(parts):
    result = []
    for kind, run in groupby(parts, type):
        if kind is ToolCall:
            result += [(call.name, call.arguments) for call in run]
        else:
            result.append((kind.__name__, "".join(part.text for part in run)))
    return result


def check_a_random_reply(draw):
    def scrap():
        form = draw.choice(FORMS)
        first, last = sorted(draw.choices(range(len(form) + 1), k=2))
        return draw.choice(
            [
                form,
                form[:last],
                form[first:],
                form[:first] + draw.choice(SCRAPS) + form[first:],
                *draw.choices(SCRAPS, k=4),
            ]
        )

    text = "".join(scrap() for _ in range(draw.randrange(8)))
    options = {
        "tools": draw.choice([TOOLS, TOOLS, None]),
        "may_think": draw.random() < 0.8,
        "thinking": draw.random() < 0.1,
    }
    whole = parse(text, **options)
    cuts = [0, *sorted(draw.choices(range(len(text) + 1), k=draw.randrange(20))), len(text)]
    assert parse(*(text[start:end] for start, end in pairwise(cuts)), **options) == whole, text
    assert parse(*text, **options) == whole, text
    json.dumps(whole, allow_nan=False, ensure_ascii=False).encode()
    if "<think>" not in text and not options["thinking"] and all(kind == "Content" for kind, _ in whole):
        assert "".join(said for _, said in whole) == text.replace("\ufdd2", ""), text


def test_a_reply_cut_into_any_pieces_parses_as_it_does_whole():
    draw = random.Random(0)
    for _ in range(1000):
        check_a_random_reply(draw)


@pytest.mark.parametrize("form", FORMS[:-1], ids=range(len(FORMS) - 1))
def test_every_form_of_call_gives_its_arguments_unchanged(form):
    assert parse(form) == [("add", ARGUMENTS)]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llama3_1", 1),
        ("llama3_2", 1),
        ("mistral_7b_v0_3", 2),
        ("mistral_nemo", 2),
        ("qwen2_5", 2),
        ("qwen3", 2),
        ("qwen3_coder", 2),
        ("deepseek_r1_distill", 2),
    ],
)
def test_calls_are_read_as_the_real_templates_write_them(name, count):
    tokenizer, question = families.tokenizer(name), [{"role": "user", "content": "Add."}]
    function = {"name": "add", "arguments": GIVEN if "deepseek" in name else ARGUMENTS}
    message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "id": "123456789", "function": function}] * count,
    }
    if "deepseek" in name:  # it writes calls only where content is None, which transformers drops
        tokenizer.chat_template = tokenizer.chat_template.replace("is none", "== ''").replace("is not none", "!= ''")
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False).removesuffix(
        "<think>\n"
    )
    written = tokenizer.apply_chat_template([*question, message], tokenize=False).removeprefix(prompt)
    reply = Reply(tokenizer, tokenizer.encode(prompt), Settings(tools=TOOLS), {turn_end(tokenizer)})
    tokens = iter(tokenizer.encode(written, add_special_tokens=False))
    while not reply.finish_reason:
        reply.add(next(tokens))
    assert joined(reply.parts) == [("add", ARGUMENTS)] * count


@pytest.mark.parametrize(
    "text",
    [
        "End it with </tool_call> and go on. ",
        " Put it between <tool_call> and </tool_call> tags.\n",
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}} and so on </tool_call>',
        "<tool_call>" + "[" * 1200,
        '<tool_call>{"name": "add", "arguments": ' + json.dumps('{"a":' + "[" * 1200 + "]" * 1200 + "}") + "}",
        '{"name": "Ada", "parameters": {}}',
        '{"name": "add"}',
        'Send {"name": "add", "parameters": {}}',
        "[TOOL_CALLS] []",
    ],
    ids=range(9),
)
def test_what_is_no_call_is_content_unchanged(text):
    assert parse(text) == [("Content", text)]


def test_text_on_both_sides_of_a_call_stays_apart():
    assert parse(f"One.\n{FORMS[0]}\nTwo.") == [("Content", "One."), ("add", ARGUMENTS), ("Content", "\nTwo.")]


def test_a_tag_that_the_model_spells_out_is_text_where_it_has_a_token():
    tokenizer, text = families.tokenizer("qwen3"), '<tool_call>{"name": "add"}</tool_call>'
    reply = Reply(tokenizer, [0], Settings(tools=TOOLS, max_tokens=len(text)), set())
    for character in text:
        reply.add(*tokenizer.encode(character))
    assert joined(reply.parts) == [("Content", text)]
