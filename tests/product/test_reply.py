"""From sampled tokens to reasoning, content and tool calls."""

import random

import pytest
import tiny
import torch
from serving import CALL, END, TOOL
from transformers import GenerationConfig

from norn.scripts.engine.events import Content, Reasoning, Settings, ToolCall, text_of
from norn.scripts.engine.reply import Reply
from norn.scripts.engine.sampling import Sampler

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@pytest.fixture(scope="module", params=["spelled tags", "tags as tokens"])
def tokenizer(request):
    tokenizer = tiny.tokenizer()
    if request.param == "tags as tokens":
        tokenizer.add_tokens(TAGS)
    return tokenizer


def write(tokenizer, text, after_thought=None, prompt="assistant\n", **settings):
    """A model that says `text` and ends its turn. If its thought is closed for it, it says `after_thought`."""
    reply = Reply(tokenizer, tokenizer.encode(prompt), Settings(**settings), {tokenizer.eos_token_id})
    wanted, streamed = tokenizer.encode(text + END), []
    while not reply.finish_reason:
        if after_thought and tokenizer.decode(reply.tokens).endswith("</think>\n\n"):
            wanted, after_thought = tokenizer.encode(after_thought + END), None
        while wanted and wanted[0] in reply.banned:
            wanted.pop(0)
        streamed += reply.add(wanted.pop(0) if wanted else tokenizer.eos_token_id)
    assert streamed == reply.parts
    return reply


def said(reply):
    calls = [(part.name, part.arguments) for part in reply.parts if isinstance(part, ToolCall)]
    return text_of(reply.parts, Reasoning), text_of(reply.parts, Content), calls


def test_reasoning_content_and_calls_come_apart(tokenizer):
    reply = write(tokenizer, f"<think>\nOne.\n\nTwo.\n</think>\n\nSure, 世界.\n{CALL}\n{CALL}", tools=[TOOL])
    assert said(reply) == ("One.\n\nTwo.", "Sure, 世界.", [("add", {"a": 1, "b": "é"})] * 2)
    assert reply.finish_reason == "stop"


def test_a_thought_that_the_template_opened_is_reasoning(tokenizer):
    assert said(write(tokenizer, "Hm.</think>Yes.", prompt="assistant\n<think>\n")) == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(
    ("text", "settings"),
    [(CALL, {}), ("Write <think>x</think>.", {}), (f" <think>a</think> {CALL} ", {"raw": True})],
)
def test_tags_are_content_where_they_mean_nothing(tokenizer, text, settings):
    assert said(write(tokenizer, text, **settings)) == ("", text, [])


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "add", "argu',
        '{"name": 1}',
        '{"name": "add", "arguments": 2}',
        "[1]",
        '{"name": "add", "arguments": {"a": NaN}}',
    ],
)
def test_a_malformed_call_is_shown_as_text(tokenizer, body):
    assert said(write(tokenizer, f"<tool_call>{body}", tools=[TOOL])) == ("", f"<tool_call>{body}", [])


def test_a_long_thought_is_closed_in_time_for_an_answer(tokenizer):
    reply = write(tokenizer, "<think>" + "m" * 500, after_thought="Forty-two.", max_tokens=80)
    assert said(reply)[1] == "Forty-two."
    assert reply.finish_reason == "stop"


def test_a_budget_past_max_tokens_lets_the_thought_run(tokenizer):
    reply = write(tokenizer, "<think>" + "m" * 500, max_tokens=80, thinking_budget=1000)
    assert (said(reply)[1], reply.finish_reason) == ("", "length")


@pytest.mark.parametrize("thought", ["<think>", "<think>Hm."])
def test_a_turn_cannot_end_in_a_thought_or_just_after_it(tokenizer, thought):
    assert said(write(tokenizer, thought, after_thought=f"{END} {END}Yes."))[1] == "Yes."


def test_a_stop_string_does_not_end_a_thought(tokenizer):
    assert said(write(tokenizer, "<think>a.b</think>c.d", stop=(".",))) == ("a.b", "c", [])


def test_content_ends_before_the_first_stop_string_to_be_completed(tokenizer):
    draw = random.Random(0)
    for _ in range(100):
        text, *stops = ("".join(draw.choices("abé", k=length)) for length in (12, 3, 3))
        cut = min((text.index(stop) for stop in stops if stop in text), default=len(text))
        assert said(write(tokenizer, text, stop=tuple(stops)))[1] == text[:cut]


@pytest.mark.parametrize(("opening", "content"), [("Assistant:", "Rice"), ("assistant\n", " Rice")])
def test_the_space_after_a_speakers_colon_is_no_part_of_the_reply(opening, content):
    tokenizer = tiny.tokenizer()
    reply = Reply(tokenizer, tokenizer.encode(opening), Settings(max_tokens=5), set())
    for token in tokenizer.encode(" Rice"):
        reply.write(
            torch.nn.functional.one_hot(torch.tensor(token), 272) * 99.0, Sampler(Settings(), GenerationConfig())
        )
    assert text_of(reply.parts, Content) == content
