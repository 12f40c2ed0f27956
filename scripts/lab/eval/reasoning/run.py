"""Asks each model what the results file lacks, and keeps every prompt, reply and verdict."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from time import monotonic

from ...results import note
from ...tables import Row
from ..results import ArmResults, open_arm_results
from .grading import ModelReply, grade
from .local import LocalModel
from .prompting import Answerer, Prompting
from .report import plot_reasoning, summarise
from .server import ServedModel
from .suite import SuiteCase

SECONDS_A_SAVE = 30


def find_models(sources: Sequence[str], device: str, dtype: str, four_bit: bool) -> list[Answerer]:
    models: dict[str, Answerer] = {}
    for source in sources:
        served = re.match("https?://", source, re.IGNORECASE)
        model: Answerer = ServedModel(source) if served else LocalModel(source, device, dtype, four_bit)
        if models.setdefault(model.name, model) is not model:
            raise ValueError(f"{model.name} is given twice")
    return list(models.values())


def graded(case: SuiteCase, reply: ModelReply) -> Row:
    given, verdict = grade(case.question, reply)
    return {
        "case": case.name,
        "group": case.group,
        "question": case.question.text,
        "answer": case.question.answer,
        "reply": reply.text,
        "given": given,
        "verdict": verdict,
        "correct": verdict == "right",
        "guessing": round(case.guessing, 4),
    }


def regrade(results: ArmResults, cases: dict[str, SuiteCase]) -> None:
    """Stored replies are judged afresh, so that the models in one file are all held to the same rules."""
    for readings in results.readings.values():
        for name in readings.keys() & cases.keys():
            (row,) = readings[name]
            if row["question"] != cases[name].question.text:
                raise ValueError(f'{results.file.path} holds another question as "{name}"; choose another --json')
            readings[name] = [graded(cases[name], ModelReply(row["reply"], row["verdict"] == "cut off"))]


def measure(model: Answerer, cases: Sequence[SuiteCase], prompting: Prompting, results: ArmResults) -> None:
    lacking = {case.name: case for case in cases if results.lacking([model.name], case.name)}
    if not lacking:
        return
    note(f"{model.name}: {len(lacking)} questions to answer")
    rows: dict[str, list[Row]] = {}
    saved_at = monotonic()
    try:
        with closing(model.answer({name: case.question.text for name, case in lacking.items()}, prompting)) as replies:
            for name, reply in replies:
                rows[name] = [graded(lacking[name], reply)]
                if monotonic() - saved_at > SECONDS_A_SAVE:
                    results.add(model.name, rows)
                    note(f"{model.name}: {len(rows)} of {len(lacking)} answered")
                    saved_at = monotonic()
    finally:
        if rows:
            results.add(model.name, rows)


def run(
    models: list[Answerer], suite: list[SuiteCase], limit: int, prompting: Prompting, seed: int, path: Path | None
) -> None:
    settings = {
        "measure": "reasoning",
        "seed": seed,
        "direct": prompting.direct,
        "max_tokens": prompting.max_tokens,
        "messages": prompting.messages("{question}"),
    }
    with open_arm_results(path, settings, {}, summarise, plot_reasoning) as results:
        regrade(results, {case.name: case for case in suite})
        for model in models:
            with model.opened() as identity:
                results.identify({model.name: identity})
                measure(model, suite[:limit], prompting, results)
        results.save()
