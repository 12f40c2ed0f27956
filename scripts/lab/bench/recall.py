"""Times reading a long document, skimmed and whole, and the first token of an answer about it beside the donor's."""

import random
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ....modeling_norn import NornForCausalLM
from ...common.prompts import encode_chat, encode_text, shared_length
from ...engine.events import Done, Progress, Settings
from ...engine.pictures import Prompt
from ...engine.scheduler import Engine
from ..timing import now, seconds_a_call, take_turns

WHOLE_TOKENS = 8192  # read without skimming, whose speed does not depend on the length
DONOR_PROMPT = 512
QUESTIONS = 9
QUESTION_WORDS = 8
MEMORY_SAMPLES = 8


def run(
    model: NornForCausalLM, donor: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, tokens: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The document goes round `text`. Each question quotes a few of its words, so that something is recalled."""
    one, other = (encode_chat(tokenizer, [{"role": "user", "content": letter}]) for letter in "AB")
    opening, ending = one[: shared_length(one, other)], one[len(one) - shared_length(one[::-1], other[::-1]) :]
    document = opening + list(islice(cycle(encode_text(tokenizer, text)), tokens))
    engine, device, words = Engine(model, tokenizer), model.device, tokenizer.decode(document[-(2**17) :]).split()
    rng = random.Random(0)

    def question() -> list[int]:
        quoted = " ".join(words[rng.randrange(len(words) - QUESTION_WORDS) :][:QUESTION_WORDS])
        return document + encode_text(tokenizer, f"\n\nWhat is said about {quoted}?") + ending

    def seconds_to_read(prompt: Prompt, skim: bool, resident: list[int]) -> float:
        start = now(device)
        for event in engine.generate(prompt, Settings(max_tokens=0, skim=skim)):
            if isinstance(event, Progress) and event.read * MEMORY_SAMPLES >= event.total * (len(resident) + 1):
                resident.append(psutil.Process().memory_info().rss)
        return now(device) - start

    whole = Prompt(document[:WHOLE_TOKENS])
    seconds_to_read(Prompt(document[1:DONOR_PROMPT]), False, [])  # warms up
    whole_speed = len(whole.ids) / seconds_to_read(whole, False, [])
    engine, resident = Engine(model, tokenizer, snapshots=4), list[int]()
    skimmed = engine.with_skimming(Prompt(question()), Settings()).head(len(document))
    speed = len(document) / seconds_to_read(skimmed, True, resident)
    yield "reading", {"tokens": tokens, "skimmed_tokens_per_second": speed, "whole_tokens_per_second": whole_speed}
    state = engine.snapshots.longest_prefix(skimmed.key())
    assert state is not None
    yield "memory", {"state_bytes": state.cache.nbytes, "resident_bytes": resident}

    recalled = []

    def norn_first_token() -> float:
        engine.snapshots.add(state)
        prompt, start = Prompt(question()), now(device)
        *_, done = engine.generate(prompt, Settings(max_tokens=1, temperature=0))
        assert isinstance(done, Done)
        recalled.append(bool(done.sources))
        return now(device) - start

    @torch.inference_mode()
    def donor_first_token() -> float:
        ids = torch.tensor([document[:DONOR_PROMPT]], device=device)
        return seconds_a_call(lambda: donor(ids, logits_to_keep=1), device)

    donor_first_token()
    times = take_turns({"norn": norn_first_token, "donor": donor_first_token}, QUESTIONS, patience=600)
    ratio = times["norn"]["seconds"] / times["donor"]["seconds"]
    yield "first_token", {**times, "over_donor": ratio, "questions": len(recalled), "recalled_for": sum(recalled)}
