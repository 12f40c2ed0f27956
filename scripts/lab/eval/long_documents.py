"""Builds one long document for each data set and length, and draws the questions that it is asked."""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ...common import data
from ...common.prompts import Message, encode_chat, encode_text, shared_length
from .made import MADE, PassageSet
from .qa import Passage, QuestionAnswer, squad_passages
from .scoring import words

ASKED_WITHIN = 32768  # tokens of passages, so that every length is asked the same questions
LONGEST_ANSWER = 6  # words; a reply has 32 tokens
ACKNOWLEDGEMENT = "Thanks for letting me know."


class DocumentCase(NamedTuple):
    asked: QuestionAnswer
    passage: str | None  # the one that holds the answer; None for a question about something else


class LongDocument(NamedTuple):
    ids: list[int]  # up to where a question would begin
    ending: list[int]  # after the question
    heading: str
    cases: list[DocumentCase]

    def prompt(self, tokenizer: PreTrainedTokenizerBase, case: DocumentCase) -> list[int]:
        return self.ids + encode_text(tokenizer, case.asked.question) + self.ending


def read_passage_set(source: str, questions: int, seed: int) -> PassageSet:
    """`source` names a kind of made document, or a data set with SQuAD's fields."""
    if source in MADE and not Path(source).exists():
        return MADE[source](random.Random(f"{source} {seed}"), questions)
    return PassageSet(squad_passages(list(data.read_records(source, "validation"))))


def unrelated_cases(source: str, seed: int) -> list[DocumentCase]:
    """ARC's short questions that can be answered without seeing the choices."""
    cases = []
    for record in data.read_records(source, "test"):
        question, choices = record.text("question"), record.fields.get("choices")
        if not isinstance(choices, dict) or record.text("answerKey") not in choices.get("label", ()):
            raise ValueError(f'{record.where} needs ARC\'s "choices", with a label that "answerKey" names')
        answer = choices["text"][choices["label"].index(record.text("answerKey"))]
        stands_alone = question.endswith("?") and not re.search(r"(?i)following|these|which|best|below", question)
        if stands_alone and len(question.split()) <= 25 and 0 < len(words(answer)) <= 2:
            cases.append(DocumentCase(QuestionAnswer(question, [answer], []), None))
    return random.Random(seed).sample(cases, len(cases))


def build_document(
    tokenizer: PreTrainedTokenizerBase, passage_set: PassageSet, sources: Sequence[str], length: int, seed: int
) -> LongDocument:
    """The passages in their order, evenly spread, with filler between them. Those that do not fit are left out."""

    def size(piece: str | list[Message]) -> int:
        if isinstance(piece, str):
            return len(encode_text(tokenizer, piece + passage_set.separator))
        return sum(size(message["content"]) + 3 for message in piece)

    def as_piece(passage: Passage) -> str | list[Message]:
        exchange = [{"role": "user", "content": passage.text}, {"role": "assistant", "content": ACKNOWLEDGEMENT}]
        return exchange if passage_set.in_turns else passage.text

    ends = list(accumulate(size(as_piece(passage)) for passage in passage_set.passages))
    placed = [(passage, end) for passage, end in zip(passage_set.passages, ends, strict=True) if end <= length]
    if not placed:
        raise ValueError(f"{length} tokens cannot hold even the first passage")
    filler = passage_set.filler or (_exchanges(sources) if passage_set.in_turns else _paragraphs(sources))
    pieces: list[Any] = []
    room, filled, waiting = length - placed[-1][1], 0, cycle(filler)
    for number, (passage, _) in enumerate(placed, 1):
        pieces.append(as_piece(passage))
        while filled < room * number / len(placed):
            pieces.append(next(waiting))
            filled += size(pieces[-1])

    def encoded(question: str) -> list[int]:
        text = "" if passage_set.in_turns else f"{passage_set.heading}{passage_set.separator.join(pieces)}\n\n"
        earlier = [message for piece in pieces for message in piece] if passage_set.in_turns else []
        return encode_chat(tokenizer, [*earlier, {"role": "user", "content": text + question}], enable_thinking=False)

    one, other = encoded("A"), encoded("B")
    shared, ending = shared_length(one, other), shared_length(one[::-1], other[::-1])
    cases = [
        DocumentCase(asked, passage.text)
        for passage, end in placed
        for asked in passage.asked
        if end <= ASKED_WITHIN and 0 < len(words(asked.answers[0])) <= LONGEST_ANSWER
    ]
    drawn = random.Random(seed).sample(cases, len(cases))
    return LongDocument(one[:shared], one[len(one) - ending :], passage_set.heading, drawn)


def _paragraphs(sources: Sequence[str]) -> Iterator[str]:
    for text in data.read_documents(sources, "test") if sources else dict.fromkeys(topics.values()):
        yield from filter(str.strip, re.split(r"\n\s*\n|\n(?= \S)", text))  # WikiText indents each paragraph


def _exchanges(sources: Sequence[str]) -> Iterator[list[Message]]:
    """From records with `messages`. A text's paragraphs stand in for both speakers."""
    if sources and "messages" in next(data.read_records(sources[0], "test")).fields:
        for record in (record for source in sources for record in data.read_records(source, "test")):
            yield [message for message in record.fields["messages"] if message["role"] != "system"]
        return
    paragraphs = _paragraphs(sources)
    for asked, answered in zip(paragraphs, paragraphs, strict=False):
        yield [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
