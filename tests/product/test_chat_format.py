"""What conversion makes of real chat templates, and of a donor's generation_config.json."""

import json

import families
import pytest
import tiny
import torch
from serving import TOOL, user
from transformers import AutoTokenizer, GenerationConfig

from norn.scripts.common.prompts import encode_chat, end_tokens, shared_length, turn_end
from norn.scripts.convert.chat_format import make_generation_config, make_tokenizer, system_markers, with_chat_format
from norn.scripts.convert.donor import Donor
from norn.slots_norn import PINNED

SYSTEM = {"role": "system", "content": "Be brief.\n\nBe kind."}
ANSWER = {"role": "assistant", "content": "Noon."}


def converted(name, base=False):
    return with_chat_format(families.tokenizer(name, base))


def donor_with(folder, settings, tokenizer=None):
    tiny.donor(eos_token_id=0).save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    (folder / "generation_config.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
    return Donor(str(folder))


@torch.no_grad()
def pinned_text(tokenizer, messages):
    model, ids = tiny.model(num_slots=400, **system_markers(tokenizer)), encode_chat(tokenizer, messages)
    priorities = model(torch.tensor([ids]), use_cache=True).cache.layers[0].attention.priority[0, 0]
    return tokenizer.decode([ids[at] for at in sorted((priorities[priorities >= PINNED] % 2**31).tolist())])


@pytest.mark.parametrize("name", families.TEMPLATES)
def test_the_system_prompt_is_pinned_and_no_user_text_is(name):
    tokenizer, question = converted(name), user("Zebra " * 20)
    pinned = pinned_text(tokenizer, [SYSTEM, question, ANSWER, question])
    assert SYSTEM["content"] in pinned
    assert "Zebra" not in pinned + pinned_text(tokenizer, [question])


@pytest.mark.parametrize("tools", [None, [TOOL]])
@pytest.mark.parametrize("name", families.TEMPLATES)
def test_a_second_turn_begins_as_the_first_did(name, tools):
    tokenizer, messages = converted(name), [SYSTEM, user("When?")]
    first = encode_chat(tokenizer, messages, tools, add_generation_prompt=False)
    if name in ("phi3", "phi3_5", "phi4_mini"):  # these close a conversation that asks for no reply
        assert first.pop() == tokenizer.eos_token_id
    assert shared_length(first, encode_chat(tokenizer, [*messages, ANSWER, user("Why?")], tools)) == len(first)


@pytest.mark.parametrize("name", families.TEMPLATES)
def test_without_a_system_prompt_the_template_is_the_donors(name):
    messages = [user("When?"), ANSWER, user("Why?")]
    ours, theirs = (each(name).apply_chat_template(messages) for each in (converted, families.tokenizer))
    assert ours.input_ids == theirs.input_ids


@pytest.mark.parametrize("name", families.TEMPLATES)
def test_a_question_may_follow_a_tool_result_and_an_answer_may_be_continued(name):
    tokenizer, begun = converted(name), "It is </think> "
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {}}}]}
    messages = [SYSTEM, user("Add."), call, {"role": "tool", "content": "3"}, user("So?"), {**ANSWER, "content": begun}]
    text = tokenizer.decode(encode_chat(tokenizer, messages, [TOOL], continue_final_message=True))
    assert text.endswith(begun)
    assert all(said in text for said in ("Adds.", "3", "So?"))


@pytest.mark.parametrize("name", [*families.DEEPSEEK, "qwen3", "qwen3_thinking_2507"])
def test_thinking_can_be_turned_off_whatever_the_template(name):
    tokenizer = converted(name)
    text = tokenizer.decode(encode_chat(tokenizer, [user("Hi")], enable_thinking=False))
    assert text.endswith("<think>\n\n</think>\n\n")
    assert text.count("<think>") == 1
    assert "</think>" not in tokenizer.decode(encode_chat(tokenizer, [user("Hi")]))


@pytest.mark.parametrize(
    ("name", "base", "end"),
    [
        ("qwen2_5", False, "<|im_end|>"),
        ("qwen", True, "<|im_end|>"),
        ("llama3", False, "<|eot_id|>"),
        ("llama", True, "<|end_of_text|>"),
        ("mistral", True, "</s>"),
        ("deepseek_r1_distill", False, "<｜end▁of▁sentence｜>"),
    ],
)
def test_the_templates_end_stops_a_reply_and_the_start_token_stays(tmp_path, name, base, end):
    donor = donor_with(tmp_path, {"eos_token_id": 0}, families.tokenizer(name, base))
    tokenizer = make_tokenizer(donor)
    assert tokenizer.decode(turn_end(tokenizer)) == end
    assert {0, turn_end(tokenizer)} <= set(make_generation_config(donor, tokenizer).eos_token_id)
    assert turn_end(tokenizer) in end_tokens(tiny.model(), tokenizer)
    ids = encode_chat(tokenizer, [SYSTEM, user("Hi")])
    assert not tokenizer.bos_token or (ids[0], ids.count(ids[0])) == (tokenizer.bos_token_id, 1)
    assert SYSTEM["content"] in pinned_text(tokenizer, [SYSTEM, user("Hi" * 20)])


@pytest.mark.parametrize("name", ["qwen3", "llama3_2", "mistral_7b_v0_3", "deepseek_r1_distill"])
def test_control_tokens_stay_text_through_a_plain_apply_chat_template(tmp_path, name):
    converted(name).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    text = "".join(token.content for token in tokenizer.added_tokens_decoder.values())
    hostile, plain = (tokenizer.apply_chat_template([user(said)]).input_ids for said in (text, "words"))
    assert [token for token in hostile if token >= 256] == [token for token in plain if token >= 256]
    assert text in tokenizer.decode(hostile)


def test_a_thought_inside_an_answer_still_renders_as_qwen3_has_it():
    messages = [user("Hi"), {"role": "assistant", "content": "<think>\nGreet.\n</think>\n\nHi."}] * 2
    ours, theirs = (each("qwen3").apply_chat_template(messages) for each in (converted, families.tokenizer))
    assert ours.input_ids == theirs.input_ids


@pytest.mark.parametrize(
    ("stored", "kept"),
    [
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"do_sample": False, "temperature": None}),
        ({"do_sample": True, "temperature": 0}, {"do_sample": False}),
        ({"do_sample": True, "top_k": -1}, {"top_k": 0}),
        ({"temperature": 0.6}, {"do_sample": True, "temperature": 0.6}),
        ({"pad_token_id": -1, "eos_token_id": [-1, 2]}, {"pad_token_id": None, "eos_token_id": 2}),
        ({"use_cache": False, "num_beams": 1, "length_penalty": 2}, {"use_cache": None, "length_penalty": None}),
    ],
)
def test_harmless_settings_convert(tmp_path, stored, kept):
    make_generation_config(donor_with(tmp_path, stored), tiny.tokenizer()).save_pretrained(tmp_path / "out")
    saved = GenerationConfig.from_pretrained(tmp_path / "out")
    assert {field: getattr(saved, field) for field in kept} == kept


@pytest.mark.parametrize(
    "stored",
    ['{"do_sample": tr', "7", {"top_p": 2}, {"temperature": "hot"}, {"eos_token_id": "end"}, {"max_new_tokens": 0}],
)
def test_unusable_settings_are_refused_by_name(tmp_path, stored):
    with pytest.raises(ValueError, match=r"generation_config\.json"):
        make_generation_config(donor_with(tmp_path, stored), tiny.tokenizer())


def test_only_a_model_that_writes_its_calls_in_json_gets_the_response_template():
    assert [bool(converted(name).response_template) for name in ("qwen3", "qwen3_5_think")] == [True, False]
