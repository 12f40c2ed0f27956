"""Finds the one answer that a reply gives, and judges it. Nothing here evaluates a reply's text."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from .forms import BOXED, Form, number

Verdict = Literal["right", "wrong", "unreadable", "cut off"]

LONGEST_ANSWER = 300  # characters. No form sees more, so grading takes time in proportion to the reply.
LATEX = (
    (re.compile(r"\{(,)\}"), r"\1"),
    (re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}"), r"\1"),
    (re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}"), r"\1/\2"),
)
# The most explicit first.
MARKERS = (
    re.compile(r"\banswer\**:(.*)", re.IGNORECASE),
    BOXED,
    re.compile(r"\banswer is\b:?(.*)", re.IGNORECASE),
)


class Problem(NamedTuple):
    text: str
    answer: str
    form: Form = number
    verifier: Callable[[str], bool] | None = None  # where several answers are right; it sees only what `form` wrote
    chance: float = 0  # of picking the right one at random, where it lists options

    def accepts(self, value: str) -> bool:
        return self.verifier(value) if self.verifier else value == self.form(self.answer)


class ModelReply(NamedTuple):
    text: str
    cut_off: bool = False


def given_answer(reply: str, form: Form) -> str | None:
    """The value of the marked answers and of the lines after them; with no marker, of all lines. They must agree."""
    text = reply.rpartition("</think>")[2].partition("<think>")[0]
    for pattern, replacement in LATEX:
        text = pattern.sub(replacement, text)
    marked = next((found for marker in MARKERS if (found := list(marker.finditer(text)))), [])
    claims = [match[1] for match in marked] + text[marked[-1].end() if marked else 0 :].splitlines()
    values = {form(claim) for claim in set(claims) if len(claim) <= LONGEST_ANSWER} - {None}
    return values.pop() if len(values) == 1 else None


def grade(question: Problem, reply: ModelReply) -> tuple[str | None, Verdict]:
    if reply.cut_off:  # "12" may have been the start of "125"
        return None, "cut off"
    if (value := given_answer(reply.text, question.form)) is None:
        return None, "unreadable"
    return value, "right" if question.accepts(value) else "wrong"
