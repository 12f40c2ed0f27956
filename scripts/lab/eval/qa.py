"""`norn eval qa`: questions on real passages that were read long before."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...common import data
from ...common.jobs import digest
from ...common.prompts import encode_text
from ..tables import Row, Tables, accuracy, bootstrap, by_arm, grouped
from .arms import Arms
from .documents import ChatFrame, Corpus, DocumentQuestion, QuizDocument, spread
from .facts import OWNERS
from .plots import plot_qa
from .quiz import paired, quiz
from .results import open_model_results
from .scoring import mentions

BABI_PEOPLE = ("Mary", "John", "Daniel", "Sandra")
BABI_THINGS = ("milk", "football", "apple")
THINGS = (
    "hammer pillow basket candle wallet mirror pencil bucket helmet kettle spoon blanket "
    "lantern towel camera bottle ladder notebook glove trumpet broom necklace shovel rope"
)
SPACING = 64  # tokens of text for each passage, to stand between them


class QuestionAnswer(NamedTuple):
    question: str
    answers: list[str]
    rivals: list[str]


@dataclass
class Passage:
    text: str
    asked: list[QuestionAnswer]


def squad_passages(records: Sequence[data.Record]) -> list[Passage]:
    passages: dict[str, Passage] = {}
    for record in records:
        context, answers = record.text("context"), record.fields.get("answers")
        answers = _strings(record, answers.get("text") if isinstance(answers, dict) else answers, "answers")
        passages.setdefault(context, Passage(context, [])).asked.append(
            QuestionAnswer(record.text("question"), answers, [])
        )
    return list(passages.values())


def babi_passages(records: Sequence[data.Record], rng: random.Random) -> list[Passage]:
    """One question a story. A story's lines follow each other, and each repeats the facts before it."""
    places = sorted({record.text("answer") for record in records})
    stories: list[list[Passage]] = []
    for record in records:
        text = " ".join(_strings(record, record.fields.get("facts"), "facts"))
        question, answer = record.text("question").strip(), record.text("answer")
        rivals = [place for place in places if place != answer and not mentions(question, place)]
        if not stories or not text.startswith(stories[-1][-1].text):
            stories.append([])
        stories[-1].append(Passage(text, [QuestionAnswer(question, [answer], rivals)]))
    return [rng.choice(story) for story in stories]


def _strings(record: data.Record, value: object, name: str) -> list[str]:
    if not (isinstance(value, list) and value and all(isinstance(item, str) and item.strip() for item in value)):
        raise ValueError(f'{record.where}: "{name}" must hold a list of one or more strings')
    return value


def recast(story: Passage, place: int) -> Passage:
    """Every story has the same people and things, so each place in a document gets its own."""
    people, things = OWNERS.split()[place * len(BABI_PEOPLE) :], THINGS.split()[place * len(BABI_THINGS) :]
    if not things:
        raise ValueError(f"a document holds at most {place} bAbI stories; lower --passages")
    cast = dict(zip(BABI_PEOPLE, people, strict=False)) | dict(zip(BABI_THINGS, things, strict=False))
    rename = partial(re.sub, r"\w+", lambda word: cast.get(word[0], word[0]))
    return Passage(rename(story.text), [asked._replace(question=rename(asked.question)) for asked in story.asked])


def read_groups(source: str, size: int, seed: int) -> list[list[Passage]]:
    """The source's passages, shuffled, in groups that share a document. The first record says which set it is."""
    records, rng = list(data.read_records(source, "validation")), random.Random(seed)
    stories = "facts" in records[0].fields
    passages = babi_passages(records, rng) if stories else squad_passages(records)
    rng.shuffle(passages)
    groups = [passages[start : start + size] for start in range(0, len(passages), size)]
    if len(groups) < 2:
        raise ValueError(f"{source} has {len(passages)} passages, too few for two documents; lower --passages")
    return [[recast(story, place) for place, story in enumerate(group)] for group in groups] if stories else groups


def build_document(
    corpus: Corpus, groups: list[list[Passage]], task: str, gap: int, seed: int, index: int
) -> QuizDocument:
    """The two documents of a pair have the same length, so that their states can change places."""

    def texts(index: int) -> list[str]:
        return [f"\n\n{passage.text}\n\n" for passage in groups[index % len(groups)]]

    frame, own = ChatFrame(corpus.tokenizer), groups[index % len(groups)]
    sizes = [sum(len(encode_text(corpus.tokenizer, text)) + SPACING for text in texts(at)) for at in (index, index ^ 1)]
    length = len(frame.head) + max(sizes) + gap
    passages = [((place + 0.5) / len(own), text) for place, text in enumerate(texts(index))]
    ids, ends = corpus.plant(frame.head, passages, length, spread(index, seed), clear=gap)
    name = f"{task} {digest(ids)}"
    questions = [
        DocumentQuestion(
            text,
            frame.prompt(text),
            answers,
            rivals,
            {"task": task, "case": f"{name}/{end}/{number}", "distance": length - end},
        )
        for passage, end in zip(own, ends, strict=True)
        for number, (text, answers, rivals) in enumerate(passage.asked)
    ]
    return QuizDocument(name, ids, {length: questions})


def summarise(rows: list[Row]) -> Tables:
    table = []
    for labels, group in grouped(rows, "task"):
        arms = by_arm(group)
        for arm, own in arms.items():
            ends = arms.get("window", []), arms.get("donor", [])
            closed = None if arm in ("window", "donor") else bootstrap(_gap_closed, "correct", own, *ends)
            table.append({**labels, "arm": arm, **accuracy(own), "gap_closed": closed})
    return {"by task": table}


def _gap_closed(own: float, window: float, donor: float) -> float:
    return (own - window) / (donor - window)


@dataclass(kw_only=True)
class QaOptions:
    tasks: list[str]
    sources: list[str]
    documents: int
    passages: int
    gap: int
    seed: int
    batch_size: int
    kvpress: Path | None


def run(arms: Arms, options: QaOptions, path: Path | None) -> None:
    groups = {task: read_groups(task, options.passages, options.seed) for task in options.tasks}
    corpus = Corpus(arms.tokenizer, options.sources)
    pairs = []
    for task in options.tasks:
        build = partial(build_document, corpus, groups[task], Path(task).name, options.gap, options.seed)
        pairs += paired(build, min(options.documents, len(groups[task])), arms.stand_in_tokens)
    settings = {
        "measure": "qa",
        "passages": options.passages,
        "gap": options.gap,
        "seed": options.seed,
        "text": digest(corpus.ids),
    }
    with open_model_results(path, settings, arms, summarise, plot_qa) as results:
        quiz(arms, results, pairs, options.batch_size, options.kvpress)
