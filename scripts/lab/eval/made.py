"""Documents and questions that are made afresh from a seed: source code, a log, a table and things said in a chat."""

import ast
import random
import sysconfig
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from .facts import GIVEN_NAMES, OWNERS, SURNAMES, WORDS
from .qa import Passage, QuestionAnswer

LINES = 5  # of a passage of a log, a table or code; one of them is asked about
CITIES = "Lisbon Oslo Dublin Prague Madrid Vienna Toronto Denver Nairobi Osaka Lima Perth Krakow Geneva Seattle Cairo"
SERVICES = ("billing", "search", "gateway", "mailer", "storage", "auth")
LOG_LINES = (
    ("INFO {service}: request {id} finished in {value} ms", "How many ms did request {id} take?"),
    ("WARN {service}: upload {id} was rejected at {value} bytes", "At how many bytes was upload {id} rejected?"),
    ("ERROR {service}: job {id} failed with exit code {value}", "What was the exit code of job {id}?"),
    ("INFO {service}: session {id} opened on port {value}", "On which port was session {id} opened?"),
)
COLUMNS = ("order", "customer", "product", "city", "price")
REMARKS = (
    ("My friend {name} has just moved to {city}.", "Where did {name} move to?", "city"),
    ("I owe {name} {number} dollars for the tickets.", "How much do I owe {name}?", "number"),
    ("{name} got a new puppy and called it {pet}.", "What is {name}'s puppy called?", "pet"),
    ("I lent my {thing} to {name} last week.", "What did I lend to {name}?", "thing"),
    ("The extension for {name} at work is {number}.", "What is {name}'s extension at work?", "number"),
)


class PassageSet(NamedTuple):
    """Passages that are asked about, and more text of their kind to stand between them."""

    passages: list[Passage]
    filler: Iterator[str] | None = None  # None for the text that the user names
    heading: str = ""  # opens the document, and each passage when it is shown alone
    separator: str = "\n\n"
    in_turns: bool = False  # each passage is a message of its own


def log(rng: random.Random, questions: int) -> PassageSet:
    def entries() -> Iterator[tuple[str, QuestionAnswer]]:
        moment, ids = datetime(2026, 3, 1), iter(rng.sample(range(16**6, 16**7), 10**5))
        for number in ids:
            moment += timedelta(seconds=rng.randrange(40))
            line, question = rng.choice(LOG_LINES)
            fields = {"service": rng.choice(SERVICES), "id": f"{number:x}", "value": rng.randrange(100, 60000)}
            yield (
                f"{moment} {line.format(**fields)}",
                QuestionAnswer(question.format(**fields), [str(fields["value"])], []),
            )

    return _of_lines(entries(), rng, questions)


def table(rng: random.Random, questions: int) -> PassageSet:
    def entries() -> Iterator[tuple[str, QuestionAnswer]]:
        for order in rng.sample(range(10**5, 10**6), 10**5):
            customer = f"{rng.choice(OWNERS.split())} {rng.choice(SURNAMES.split())}"
            price = f"{rng.uniform(5, 900):.2f}"
            row = [str(order), customer, rng.choice(WORDS.split()), rng.choice(CITIES.split()), price]
            column = rng.randrange(1, len(COLUMNS))
            yield ",".join(row), QuestionAnswer(f"What is the {COLUMNS[column]} of order {order}?", [row[column]], [])

    return _of_lines(entries(), rng, questions)._replace(heading=",".join(COLUMNS) + "\n")


def _of_lines(entries: Iterator[tuple[str, QuestionAnswer]], rng: random.Random, questions: int) -> PassageSet:
    groups = [list(islice(entries, LINES)) for _ in range(questions)]
    passages = [Passage("\n".join(line for line, _ in group), [rng.choice(group)[1]]) for group in groups]
    return PassageSet(passages, (line for line, _ in entries), separator="\n")


def chat(rng: random.Random, questions: int) -> PassageSet:
    names = [*OWNERS.split(), *GIVEN_NAMES.split()]
    cases = [(name, remark) for name in names for remark in REMARKS]
    passages = []
    for name, (remark, question, asked_for) in rng.sample(cases, min(questions, len(cases))):
        fields = {"name": name, "city": rng.choice(CITIES.split()), "number": str(rng.randrange(100, 9000))}
        fields |= {"pet": rng.choice(WORDS.split()).title(), "thing": rng.choice(WORDS.split())}
        passages.append(
            Passage(remark.format(**fields), [QuestionAnswer(question.format(**fields), [fields[asked_for]], [])])
        )
    return PassageSet(passages, in_turns=True)


def code(rng: random.Random, questions: int, folder: Path | None = None) -> PassageSet:
    """Python's standard library, asked for constants and default arguments whose names occur once in it."""
    paths = sorted((folder or Path(sysconfig.get_path("stdlib"))).glob("*.py"))
    sources = [path.read_text(encoding="utf-8") for path in rng.sample(paths, len(paths))]
    found = [(source, *each) for source in sources for each in _askable(source)]
    definitions = Counter(name for _, name, _, _ in found)
    passages: list[Passage] = []
    remaining = {source: source.split("\n") for source in sources}
    for source, name, line, asked in rng.sample(found, len(found)):
        lines, near = remaining[source], slice(max(line - LINES // 2, 0), line + LINES // 2 + 1)
        if asked and definitions[name] == 1 and "\0" not in lines[near] and len(passages) < questions:
            passages.append(Passage("\n".join(lines[near]), [asked]))
            lines[near] = ["\0"] * len(lines[near])  # it stands once, where it is planted
    filler = ("\n".join(line for line in lines if line != "\0") for lines in remaining.values())
    return PassageSet(passages, chain.from_iterable(text.split("\n\n") for text in filler))


def _askable(source: str) -> Iterator[tuple[str, int, QuestionAnswer | None]]:
    """Each defined name, its line from 0, and a question if it has a value that cannot be guessed."""

    def value_of(node: ast.expr) -> str | None:
        value = node.value if isinstance(node, ast.Constant) else None
        is_number = type(value) in (int, float) and str(value) == ast.get_source_segment(source, node)
        is_word = isinstance(value, str) and value.isalpha()
        return str(value) if (is_number and len(str(value)) > 1) or (is_word and 2 < len(str(value)) < 20) else None

    def ask(question: str, value: str | None) -> QuestionAnswer | None:
        return QuestionAnswer(question, [value], []) if value and value.lower() not in question.lower() else None

    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name.isupper() and len(name) > 4:
                yield name, node.lineno - 1, ask(f"What is the value of {name}?", value_of(value))
            case ast.FunctionDef(name=name, args=ast.arguments(args=[*_, last], defaults=[*_, default])):
                question = f"What is the default value of {last.arg} in {name}?"
                yield name, node.lineno - 1, ask(question, value_of(default) if last.lineno == node.lineno else None)


MADE: dict[str, Callable[[random.Random, int], PassageSet]] = {"code": code, "log": log, "table": table, "chat": chat}
