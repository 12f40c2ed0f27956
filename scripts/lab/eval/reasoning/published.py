"""Questions from GSM8K and ARC, in the fields that they are published with."""

from collections.abc import Callable
from random import Random
from string import ascii_uppercase

from ....common.data import Record, read_records
from .forms import choice, number
from .grading import LONGEST_ANSWER, Problem


def gsm8k_question(record: Record) -> Problem:
    text, answer = record.text("question"), record.text("answer").rpartition("####")[2].strip()
    if len(answer) > LONGEST_ANSWER or number(answer) is None:
        raise ValueError(f'{record.where}: "answer" must be a number, or end in #### and a number')
    return Problem(text, answer)


def arc_question(record: Record) -> Problem:
    """Some questions number their options; all are lettered here."""
    match record.fields:
        case {"choices": {"text": list(options), "label": list(labels)}, "answerKey": key} if (
            key in labels
            and len(labels) == len(options) <= len(ascii_uppercase)
            and all(isinstance(option, str) for option in options)
        ):
            lines = [f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False)]
            text = "\n".join((record.text("question"), *lines, "Give the letter."))
            return Problem(text, ascii_uppercase[labels.index(key)], choice(options), chance=1 / len(options))
    raise ValueError(f'{record.where} needs "choices", with lists "text" and "label", and one label as "answerKey"')


def sample(source: str, read: Callable[[Record], Problem], rng: Random, count: int) -> list[Problem]:
    questions = {question.text: question for question in map(read, read_records(source, "test"))}
    if len(questions) < count:
        raise ValueError(f"{source} holds {len(questions)} different questions, and the suite takes {count}")
    return rng.sample(list(questions.values()), count)
