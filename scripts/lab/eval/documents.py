"""Builds the documents that are read: real text, with passages planted in it, inside a user's turn."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from pydoc_data.topics import topics
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...common.data import read_documents
from ...common.prompts import encode_chat, encode_text

REFERENCE = "Python language reference"
CORPUS_TOKENS = 2**21  # a larger source is read this far
SENTENCE_TOKENS = 64  # how far a passage may move to follow the end of a sentence
SENTENCE_END = re.compile(r"[.!?][\"\u201d)]?\s*$")
QUESTION_WORDING = "\n\nQuestion: {} Answer in one sentence."
GOLDEN = 0.6180339887


@dataclass
class DocumentQuestion:
    text: str
    prompt: list[int]  # follows the document, and opens the assistant's turn
    answers: list[str]  # a right reply holds one of these
    rivals: list[str]  # and none of these
    labels: dict[str, Any]  # copied to the reply's row


@dataclass
class QuizDocument:
    name: str
    ids: list[int]
    stops: dict[int, list[DocumentQuestion]]  # what is asked after so many tokens


def spread(index: int, seed: int) -> float:
    """Points in [0, 1) that cover it evenly, however many are taken."""
    return (random.Random(seed).random() + index * GOLDEN) % 1


class Corpus:
    """The tokens of some sources, end to end. With none, the language reference that ships with Python."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, sources: Sequence[str]) -> None:
        self.tokenizer = tokenizer
        self.name = ", ".join(sources) or REFERENCE
        self.ids: list[int] = []
        for text in read_documents(sources, "test") if sources else dict.fromkeys(topics.values()):
            self.ids += encode_text(tokenizer, text.rstrip("\n") + "\n\n")
            if len(self.ids) >= CORPUS_TOKENS:
                break
        self._ends = {token for token in set(self.ids) if SENTENCE_END.search(tokenizer.decode([token]))}

    def tokens_from(self, place: float) -> Iterator[int]:
        """Endless: starts this share of the way in, and goes round."""
        return islice(cycle(self.ids), int(place * len(self.ids)), None)

    def plant(
        self, head: list[int], passages: Sequence[tuple[float, str]], length: int, place: float, clear: int = 0
    ) -> tuple[list[int], list[int]]:
        """`length` ids: `head`, then text with each passage at its depth in [0, 1), then `clear` tokens with none.

        Also returns where each passage ends.
        """
        encoded = [encode_text(self.tokenizer, passage) for _, passage in passages]
        room = length - clear - len(head) - sum(map(len, encoded))
        if room < 0:
            raise ValueError(f"{length} tokens cannot hold what is planted, which takes {length - room}")
        text = list(islice(self.tokens_from(place), room + clear))
        ids, ends, done = list(head), [0] * len(passages), 0
        for index in sorted(range(len(passages)), key=lambda index: passages[index][0]):
            wanted = int(passages[index][0] * room)
            nearby = range(wanted, min(wanted + SENTENCE_TOKENS, room))
            cut = max(done, next((at + 1 for at in nearby if text[at] in self._ends), wanted))
            ids += text[done:cut] + encoded[index]
            ends[index], done = len(ids), cut
        return ids + text[done:], ends


class ChatFrame:
    """A conversation cut open at the user's message, so that one reading of a document serves many questions."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, system: str | None = None) -> None:
        self._tokenizer = tokenizer
        first = [{"role": "system", "content": system}] if system else []
        a, b = (
            encode_chat(tokenizer, [*first, {"role": "user", "content": content}], enable_thinking=False)
            for content in "AB"
        )
        self.head, self._tail = _shared_start(a, b), _shared_start(a[::-1], b[::-1])[::-1]

    def prompt(self, question: str) -> list[int]:
        return encode_text(self._tokenizer, QUESTION_WORDING.format(question)) + self._tail


def _shared_start(a: list[int], b: list[int]) -> list[int]:
    return [x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]
