"""Which tasks make up each group, and the questions that a seed gives."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from random import Random
from typing import NamedTuple

from . import GROUPS, QUESTIONS, gym, procedures, published, puzzles
from .forms import IMPOSSIBLE
from .grading import Problem

Task = Callable[[Random], Problem | None]

TASKS: dict[str, tuple[Task, ...]] = {
    "graphs": (gym.star_path, gym.grid_path),
    "kinship": (gym.relation, gym.siblings),
    "analogies": (puzzles.word_analogy, puzzles.letter_analogy),
    "modular-sequences": (procedures.recurrence, procedures.fibonacci, procedures.power),
    "combinatorics": (procedures.arrangements, procedures.teams, gym.coins, gym.dice),
    "number-theory": (gym.gcd, gym.lcm, gym.prime_factors, gym.prime_count),
    "code-tracing": (procedures.assignments, procedures.loop, procedures.aliasing),
    "algorithms": (procedures.bubble_pass, procedures.stack, gym.base_change),
    "negative-constraints": (puzzles.banned_letters, puzzles.banned_numbers, puzzles.elimination),
    "causal": (puzzles.intervention, puzzles.counterfactual),
    "logic": (puzzles.syllogism, gym.knights),
    "false-premises": (puzzles.square_root, puzzles.spending, puzzles.triangle),
    "arithmetic": (gym.sums, gym.products, gym.decimals),
}
# The answers that a task's questions take in turn. None stands for any that is not listed.
BALANCE: dict[Task, tuple[str | None, ...]] = {
    gym.relation: gym.RELATIONS,
    puzzles.intervention: ("yes", "no"),
    puzzles.syllogism: ("no", "yes"),
    puzzles.square_root: (IMPOSSIBLE, None),
    puzzles.spending: (None, IMPOSSIBLE),
    puzzles.triangle: (IMPOSSIBLE, None),
}


class SuiteCase(NamedTuple):
    name: str
    group: str
    question: Problem
    guessing: float  # what its task's best blind strategy scores here


def build_suite(seed: int, groups: Sequence[str], gsm8k: str, arc_easy: str) -> list[SuiteCase]:
    """Groups take turns, as do the tasks of a group, so the first N cases are an even sample for any N."""
    sources = {
        "word-problems": ("gsm8k", gsm8k, published.gsm8k_question),
        "science": ("arc_easy", arc_easy, published.arc_question),
    }
    by_group = []
    for group in groups:
        size = _share(QUESTIONS, GROUPS, group)
        if group in sources:
            name, source, read = sources[group]
            tasks = {name: published.sample(source, read, Random(f"{seed} {name}"), size)}
        else:
            tasks = {task.__name__: _generate(task, seed, _share(size, TASKS[group], task)) for task in TASKS[group]}
        by_group.append(_interleave(_cases(group, name, questions) for name, questions in tasks.items()))
    return _interleave(by_group)


def _share[Item](total: int, takers: Sequence[Item], taker: Item) -> int:
    return len(range(takers.index(taker), total, len(takers)))


def _interleave(lists: Iterable[list[SuiteCase]]) -> list[SuiteCase]:
    return [case for turn in zip_longest(*lists) for case in turn if case]


def _generate(task: Task, seed: int, count: int) -> list[Problem]:
    rng = Random(f"{seed} {task.__name__}")  # Random takes a string's SHA-512, not its hash()
    turns = BALANCE.get(task, (None,))
    questions: dict[str, Problem] = {}
    while len(questions) < count:
        question = task(rng)
        if question and (question.answer if question.answer in turns else None) == turns[len(questions) % len(turns)]:
            questions.setdefault(question.text, question)
    return list(questions.values())


def _cases(group: str, task: str, questions: list[Problem]) -> list[SuiteCase]:
    """The blind strategies are one answer to every question, and a random one of the listed options."""
    values = dict.fromkeys(value for question in questions if (value := question.form(question.answer)))
    constants = ([float(question.accepts(value)) for question in questions] for value in values)
    best = max(*constants, [question.chance for question in questions], key=sum)
    return [SuiteCase(f"{task} {index}", group, question, best[index]) for index, question in enumerate(questions)]
