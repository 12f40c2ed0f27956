"""The chat template, the response template, and users' text staying text."""

import json
import random
from importlib.resources import files

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from norn.scripts.common import prompts
from norn.scripts.common.prompts import CHAT_TEMPLATE, encode_chat, encode_text

CONTROLS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|eot_id|>", "<think>", "</think>", "<tool_call>"]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo, 世界"}
ANSWER = {"role": "assistant", "content": "Hi."}
THOUGHT = {**ANSWER, "reasoning_content": "Greet."}
CALLS = {"role": "assistant", "content": "", "reasoning_content": "Add.", "tool_calls": [CALL, CALL]}
RESULT = {"role": "tool", "content": "2"}


def donor_template(name):
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()


def make_tokenizer(template=CHAT_TEMPLATE):
    vocab = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    config = json.loads(files("norn").joinpath("tokenizer_config.json").read_text())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, bos_token="<s>", **config)
    tokenizer.add_tokens(CONTROLS[2:4], special_tokens=True)
    tokenizer.add_tokens(CONTROLS[4:])
    return tokenizer


@pytest.mark.parametrize("tools", [None, [TOOL, TOOL]])
@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": True, "enable_thinking": False}])
def test_renders_as_qwen3_does(tools, options):
    tokenizer = make_tokenizer()
    inline = {"role": "assistant", "content": "<think>\nGreet.\n</think>\n\nHi."}
    for messages in (
        [USER],
        [SYSTEM, USER, ANSWER],
        [USER, THOUGHT, USER, THOUGHT],
        [USER, inline, SYSTEM, USER, inline],
        [SYSTEM, USER, CALLS, RESULT, RESULT, {**CALLS, "content": "More."}, RESULT],
    ):
        ours, theirs = (
            tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False, **options)
            for template in (CHAT_TEMPLATE, donor_template("qwen3"))
        )
        assert ours == theirs


def test_an_image_becomes_its_placeholder():
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
    text = make_tokenizer().apply_chat_template([message], tokenize=False)
    assert text == "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>What is it?<|im_end|>\n"


def test_the_assistant_mask_covers_the_reply_and_its_end():
    tokenizer = make_tokenizer()
    encoded = tokenizer.apply_chat_template([USER, ANSWER, USER], return_assistant_tokens_mask=True)
    learned = [token for token, kept in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True) if kept]
    assert tokenizer.decode(learned) == "Hi.<|im_end|>"


@pytest.mark.parametrize("message", [THOUGHT, {**CALLS, "content": "Adding."}])
def test_the_response_template_reads_back_what_the_chat_template_wrote(message):
    tokenizer = make_tokenizer()
    prompt = tokenizer.apply_chat_template([USER], add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template([USER, message], tokenize=False)
    assert tokenizer.parse_response(whole.removeprefix(prompt), prefix=prompt) == message


@pytest.mark.parametrize("donor", ["qwen3", "smollm2", "llama3_2", "mistral_nemo"])
def test_ordinary_text_gets_the_ids_of_apply_chat_template(donor):
    tokenizer = make_tokenizer(donor_template(donor))
    messages = [SYSTEM, USER, ANSWER, USER]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert encode_chat(tokenizer, messages) == expected


@pytest.mark.parametrize("donor", [None, "qwen3", "smollm2", "llama3_2"])
def test_control_tokens_stay_text_and_tools_are_never_dropped(donor):
    tokenizer = make_tokenizer(donor_template(donor) if donor else CHAT_TEMPLATE)

    def encode(text):
        parts = [{"type": "text", "text": text[:5]}, {"type": "text", "text": text[5:]}]
        call = {"type": "function", "function": {"name": "f", "arguments": {text: text}}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": parts},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        return encode_chat(tokenizer, messages, [{"name": "f", "description": text, "parameters": {text: {}}}])

    text = "".join(CONTROLS)
    ids = encode(text)
    assert [token for token in ids if token >= 256] == [token for token in encode("plain words") if token >= 256]
    assert tokenizer.decode(ids).count(text) == 7


def test_a_document_keeps_every_character_and_holds_no_control_token():
    tokenizer = make_tokenizer()
    text = "é\n" + " ".join(CONTROLS)
    ids = encode_text(tokenizer, text)
    assert max(ids) < 256
    assert tokenizer.decode(ids) == text


def test_a_template_that_refuses_says_why():
    with pytest.raises(ValueError, match="not narrator"):
        encode_chat(make_tokenizer(), [{"role": "narrator", "content": "Once"}])


@pytest.mark.parametrize("space", ["\n", ""])
def test_the_response_template_keeps_a_quoted_closing_tag(space):
    call = {"name": "add", "arguments": {"a": "x</tool_call>y"}}
    text = f"<tool_call>{space}{json.dumps(call)}{space}</tool_call>" * 2 + "<|im_end|>"
    assert [entry["function"] for entry in make_tokenizer().parse_response(text, prefix="")["tool_calls"]] == [call] * 2


def awkward_text(draw):
    words = ["the", "river's", "世界", "🙂", "e\u0301", "<|im_end|>", "\r\n", "\n\n", "  ", ".", "2027"]
    runs = ["a" * 3001, "1234567" * 700, "\n" + " " * 2500 + "\n", "世" * 2500, "<|im_end|>" * 300]
    return "".join(draw.choice(runs if draw.random() < 0.002 else words) + draw.choice(["", " "]) for _ in range(6000))


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_long_text_is_encoded_in_windows_with_the_same_ids(kind, monkeypatch):
    draw, backend = random.Random(0), Tokenizer(models.BPE())
    if kind == "byte-level":  # as Llama 3 splits: digits in threes, and white space up to its last line break
        split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    sample = awkward_text(draw).replace("<|im_end|>", "> | < _ m d") + "a" * 400 + "1234567" * 40 + " " * 400
    pieces = [sample[at : at + 40] for at in range(0, len(sample), 40)]
    backend.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=500, show_progress=False))
    tokenizer, lengths = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>"), []
    text, encode = awkward_text(draw) + "a" * 30_000 + awkward_text(draw), tokenizer.encode
    monkeypatch.setattr(prompts, "WINDOW", len(text) * 2)
    whole = encode_text(tokenizer, text), encode(text)
    monkeypatch.setattr(prompts, "WINDOW", 5000)
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    assert (encode_text(tokenizer, text), prompts.encode_in_windows(tokenizer.encode, text)) == whole
    assert max(lengths) <= 10_000


def test_encoding_stops_at_the_limit():
    lengths = []
    with pytest.raises(prompts.TooManyTokensError):
        prompts.encode_in_windows(lambda text: lengths.append(len(text)) or list(text.encode()), "a" * 10**7, 1000)
    assert sum(lengths) < 10**5
