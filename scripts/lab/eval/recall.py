"""`norn eval recall`: facts planted at every depth of real text, asked for in a chat."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import truediv
from pathlib import Path

from ...common.jobs import digest
from ..tables import Row, Tables, accuracy, bootstrap, by_arm, grouped
from .arms import Arms
from .documents import ChatFrame, Corpus, DocumentQuestion, QuizDocument, spread
from .facts import TYPES, Fact, Facts
from .plots import DEPTH_BINS, plot_recall
from .quiz import paired, quiz
from .results import open_model_results

SYSTEM = "You are a helpful assistant."


def draw_facts(facts: Facts, cases: dict[str, int], index: int, rng: random.Random) -> list[Fact]:
    """Each kind's facts are evenly spaced from a random start, and the types take turns."""
    drawn: list[Fact] = []
    for kind, count in cases.items():
        together = len(TYPES) if kind == "four" else 1
        start, owners = rng.random(), [facts.owner() for _ in range(count)]
        for place in range(count * together):
            type = TYPES[(index + len(drawn)) % len(TYPES)]
            drawn.append(facts.draw(kind, type, (start + place) / (count * together), owners[place // together]))
    return drawn


def build_document(
    corpus: Corpus, cases: dict[str, int], seed: int, checkpoints: Sequence[int], length: int, index: int
) -> QuizDocument:
    """Document `index` has the same facts at the same depths, whatever its length."""
    rng = random.Random(f"{seed} {index}")
    facts = Facts(rng)
    drawn = draw_facts(facts, cases, index, rng)
    instructions = "".join(fact.statement for fact in drawn if fact.kind == "instruction")
    frame = ChatFrame(corpus.tokenizer, SYSTEM + instructions)
    planted = [fact for fact in drawn if fact.kind != "instruction"]
    passages = [decoy for fact in planted for decoy in fact.decoys] + [(fact.depth, fact.statement) for fact in planted]
    ids, ends = corpus.plant(frame.head, passages, length, spread(index, seed))
    end_of = {statement: end for (_, statement), end in zip(passages, ends, strict=True)}

    def questions_at(stop: int) -> list[DocumentQuestion]:
        place = {"length": stop, "document_length": length}
        return [
            facts.question(fact, frame, case=f"{index}/{number}", **place, depth=round(end / stop, 3))
            for number, fact in enumerate(drawn)
            if (end := end_of.get(fact.statement, len(frame.head))) <= stop
        ]

    stops = {stop: asked for stop in (*checkpoints, length) if stop <= length and (asked := questions_at(stop))}
    return QuizDocument(f"document {index} of {length}", ids, stops)


def summarise(rows: list[Row]) -> Tables:
    donor = [row for row in rows if row["arm"] == "donor" and row["length"] == row["document_length"]]
    baseline = grouped(donor, "length")[0][1] if donor else []
    place = "length", "document_length"
    known = {row["case"] for row in baseline if row["correct"]}

    def against_donor(own: list[Row]) -> Row:
        shared = [row for row in own if row["case"] in known]
        return {
            "over_donor": bootstrap(truediv, "correct", own, baseline),
            "where_donor_right": accuracy(shared)["accuracy"] if shared else None,
        }

    def table(rows: list[Row], *fields: str) -> list[Row]:
        return [
            {**labels, "arm": arm, **accuracy(own), **({} if arm == "donor" else against_donor(own))}
            for labels, group in grouped(rows, *place, *fields)
            for arm, own in by_arm(group).items()
        ]

    binned = [
        {**row, "depth": min(int(row["depth"] * DEPTH_BINS), DEPTH_BINS - 1) / DEPTH_BINS}
        for row in rows
        if row["kind"] != "instruction"
    ]
    return {
        "by depth": table(binned, "depth"),
        "by type": table(rows, "type"),
        "by kind": table(rows, "kind"),
        "overall": table(rows),
    }


@dataclass(kw_only=True)
class RecallOptions:
    sources: list[str]
    lengths: list[int]
    checkpoints: list[int]
    documents: int
    cases: dict[str, int]
    seed: int
    batch_size: int
    kvpress: Path | None


def run(arms: Arms, options: RecallOptions, path: Path | None) -> None:
    corpus = Corpus(arms.tokenizer, options.sources)
    build = partial(build_document, corpus, options.cases, options.seed, options.checkpoints)
    pairs = [
        pair
        for length in options.lengths
        for pair in paired(partial(build, length), options.documents, arms.stand_in_tokens)
    ]
    settings = {"measure": "recall", "cases": options.cases, "seed": options.seed, "text": digest(corpus.ids)}
    with open_model_results(path, settings, arms, summarise, plot_recall) as results:
        quiz(arms, results, pairs, options.batch_size, options.kvpress)
