"""Builds calibration sequences: spans of text with remarks planted in them, half of them inside a chat turn."""

import random
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import read_documents
from .statements import Statements

CHARACTERS_PER_TOKEN = 6  # generous, so that a span fills its sequence
LONGEST_TEXT = 400_000  # characters
MOST_CHARACTERS = 50_000_000  # read from each source
SENTENCE_END = re.compile(r"(?<=[.!?:\"”])(?=\s)|(?=\n\n)")
SENTENCE = re.compile(r"(?<=[.!?] )[A-Z][^.!?]{25,140}[.!?]")


class Calibration(NamedTuple):
    input_ids: Tensor  # [sequences, length]
    planted: Tensor  # [sequences, length], true on the tokens of a remark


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


def build_calibration(texts: list[str], tokenizer: Any, sequences: int, length: int, seed: int) -> Calibration:
    rng = random.Random(seed)
    words = sorted({word for text in texts for word in re.findall(r"\b[a-z]{4,10}\b", text[:200_000])})
    statements = Statements(rng, words or ["thing"])
    order = rng.sample(range(len(texts)), len(texts))
    rows = []
    for row in range(sequences):
        source = order[row % len(order)]
        span = _span(texts, source, length * CHARACTERS_PER_TOKEN, rng)
        opening = _chat_opening(tokenizer) if rng.random() < 0.5 else tokenizer("").input_ids
        others = texts[:source] + texts[source + 1 :]
        ids, planted = _tokenize(tokenizer, *_plant(span, statements, others, rng))
        ids, planted = opening + ids, [False] * len(opening) + planted
        repeats = -(-length // len(ids))
        rows.append(((ids * repeats)[:length], (planted * repeats)[:length]))
    return Calibration(*(torch.tensor(column) for column in zip(*rows, strict=True)))


def _span(texts: list[str], source: int, characters: int, rng: random.Random) -> str:
    """A random span of one text, continued with other texts if it is short."""
    start = rng.randrange(max(1, len(texts[source]) - characters))
    span = texts[source][start : start + characters]
    while len(span) < characters:
        span += "\n\n" + rng.choice(texts)[:characters]
    return span


def _chat_opening(tokenizer: Any) -> list[int]:
    marker = "<<text>>"
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": marker}], tokenize=False)
    return tokenizer(rendered.partition(marker)[0], add_special_tokens=False).input_ids


def _plant(span: str, statements: Statements, others: list[str], rng: random.Random) -> tuple[str, list[bool]]:
    """The text with remarks in it, and which characters are theirs."""
    mean_gap = rng.choice([400, 800, 1600])  # characters; varied, since each remark makes the next less surprising
    text, planted = "", []
    due = rng.expovariate(1 / mean_gap)
    for piece in SENTENCE_END.split(span):
        text += piece
        planted += [False] * len(piece)
        if len(text) >= due:
            remark = _stray_sentence(others, rng) if others and rng.random() < 0.15 else None
            remark = remark or statements.draw()
            gap = rng.choice([" ", " ", "\n", "\n\n"])
            after = "" if gap == " " else gap[1:]
            text += gap + remark + after
            planted += [False] * len(gap) + [True] * len(remark) + [False] * len(after)
            due = len(text) + rng.expovariate(1 / mean_gap)
    return text, planted


def _stray_sentence(texts: list[str], rng: random.Random) -> str | None:
    """A real sentence from another text, so that the scores learn more than the grammar's wording."""
    text = rng.choice(texts)
    match = SENTENCE.search(text, rng.randrange(len(text)))
    return match and " ".join(match[0].split())


def _tokenize(tokenizer: Any, text: str, planted: list[bool]) -> tuple[list[int], list[bool]]:
    encoded = tokenizer(text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True)
    return encoded.input_ids, [any(planted[start:end]) for start, end in encoded.offset_mapping]
