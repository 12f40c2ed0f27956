"""Decides whether a reply is right."""

import re
from typing import Any

from .documents import DocumentQuestion

ANSWER_TOKENS = 32
ARTICLES = {"a", "an", "the"}
# Digits stay joined across a separator, so that 3 is not found in 3.5, nor KX-48 in KX-48-2.
WORD = re.compile(r"[^\W_]+(?:(?:(?<=\d)[.,-](?=\d))[^\W_]+)*")


def words(text: str) -> list[str]:
    return [word.replace(",", "") for word in WORD.findall(text.casefold()) if word not in ARTICLES]


def mentions(text: str, value: str) -> bool:
    """Whether `value` stands whole in `text`, whatever the case, punctuation and articles."""
    return bool(words(value)) and f" {' '.join(words(value))} " in f" {' '.join(words(text))} "


def reply_row(question: DocumentQuestion, reply: str) -> dict[str, Any]:
    found = any(mentions(reply, answer) for answer in question.answers)
    hedged = any(mentions(reply, rival) for rival in question.rivals)
    return {
        **question.labels,
        "question": question.text,
        "answer": question.answers[0],
        "reply": reply,
        "correct": found and not hedged,
    }
