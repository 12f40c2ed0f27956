"""Builds calibration sequences: spans of text, half of them inside a chat turn."""

import random

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...common.data import read_documents

CHARACTERS_PER_TOKEN = 6  # generous, so that a span fills its sequence
LONGEST_TEXT = 400_000  # characters
MOST_CHARACTERS = 50_000_000  # read from each source


def read_texts(sources: list[str], length: int) -> list[str]:
    """Each text gives a sequence of `length` tokens in turn, so long documents are cut and short ones joined."""
    texts: list[str] = []
    for source in sources:
        total = 0
        texts.append("")
        for document in read_documents([source]):
            for start in range(0, len(document), LONGEST_TEXT):
                piece = document[start : start + LONGEST_TEXT]
                if len(texts[-1]) < length * CHARACTERS_PER_TOKEN:
                    texts[-1] = f"{texts[-1]}\n\n{piece}".lstrip()
                else:
                    texts.append(piece)
            if (total := total + len(document)) > MOST_CHARACTERS:
                break
    return texts


def build_calibration(
    texts: list[str], tokenizer: PreTrainedTokenizerBase, sequences: int, length: int, seed: int
) -> Tensor:
    """Ids, [sequences, length]."""
    rng = random.Random(seed)
    order = rng.sample(range(len(texts)), len(texts))
    rows = []
    for row in range(sequences):
        span = _span(texts, order[row % len(order)], length * CHARACTERS_PER_TOKEN, rng)
        opening = _chat_opening(tokenizer) if rng.random() < 0.5 else tokenizer("").input_ids
        ids = opening + tokenizer(span, add_special_tokens=False, split_special_tokens=True).input_ids
        rows.append((ids * -(-length // len(ids)))[:length])
    return torch.tensor(rows)


def _span(texts: list[str], source: int, characters: int, rng: random.Random) -> str:
    """A random span of one text, continued with other texts if it is short."""
    start = rng.randrange(max(1, len(texts[source]) - characters))
    span = texts[source][start : start + characters]
    while len(span) < characters:
        span += "\n\n" + rng.choice(texts)[:characters]
    return span


def _chat_opening(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    marker = "<<text>>"
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": marker}], tokenize=False)
    return tokenizer(rendered.partition(marker)[0], add_special_tokens=False).input_ids
