"""Puts documents and their questions to every arm. Documents go in pairs, and each lends its state to the other."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ..results import note
from ..tables import Row
from .answers import ask, empty_cache, read
from .arms import Arms
from .choices import PRESSES, SWAPS
from .documents import QuizDocument
from .results import ArmResults
from .scoring import ANSWER_TOKENS, reply_row

DocumentPair = tuple[QuizDocument, QuizDocument]


def paired(build: Callable[[int], QuizDocument], count: int, stand_in_tokens: int) -> list[DocumentPair]:
    """An odd document out is paired with the start of one more, which is asked nothing."""
    documents = [build(index) for index in range(count)]
    if count % 2:
        documents.append(QuizDocument("stand-in", build(count).ids[:stand_in_tokens], {}))
    return list(zip(documents[::2], documents[1::2], strict=True))


def quiz(arms: Arms, results: ArmResults, pairs: Sequence[DocumentPair], batch_size: int, kvpress: Path | None) -> None:
    limit = arms.config.max_position_embeddings
    trained = [pair for pair in pairs if all(_tokens_needed(document) <= limit for document in pair)]
    if len(trained) < len(pairs) and {"donor", *PRESSES} & set(arms.chosen):
        note(f"The donor skips documents that, with question and answer, pass its trained length of {limit} tokens.")
    for name, served in arms.by_model().items():
        for pair in trained if name == "donor" else pairs:
            _read_pair(arms, name, served, results, pair, batch_size)
    for press in PRESSES:
        if kvpress and press in arms.chosen:
            _run_press(arms, press, results, [document for pair in trained for document in pair], kvpress)


def _tokens_needed(document: QuizDocument) -> int:
    prompts = (len(question.prompt) for questions in document.stops.values() for question in questions)
    return len(document.ids) + max(prompts, default=0) + ANSWER_TOKENS


def _key(document: QuizDocument, stop: int) -> str:
    return f"{document.name} at {stop}"


def _store(results: ArmResults, arm: str, key: str, rows: list[Row]) -> None:
    results.add(arm, {key: rows})
    note(f"{arm}, {key}: {sum(row['correct'] for row in rows)} of {len(rows)}")


def _read_pair(
    arms: Arms, name: str, served: list[str], results: ArmResults, pair: DocumentPair, batch_size: int
) -> None:
    if not any(results.lacking(served, _key(document, stop)) for document in pair for stop in document.stops):
        return
    model = arms.model(name)
    caches = [empty_cache(model) for _ in pair]

    def read_to(side: int, stop: int) -> None:
        if unread := pair[side].ids[caches[side].get_seq_length() : stop]:
            read(model, unread, caches[side], arms.skim)

    for stop in sorted({stop for document in pair for stop in document.stops}):
        for side, document in enumerate(pair):
            if stop in document.stops and (lacking := results.lacking(served, _key(document, stop))):
                read_to(side, stop)
                if set(lacking) & set(SWAPS):
                    read_to(1 - side, stop)
                for arm, cache in arms.states(lacking, caches[side], caches[1 - side]):
                    rows = ask(model, arms.tokenizer, cache, document.stops[stop], batch_size)
                    _store(results, arm, _key(document, stop), rows)


def _run_press(arms: Arms, press: str, results: ArmResults, documents: list[QuizDocument], python: Path) -> None:
    """kvpress needs an older transformers, so `python` runs it in another environment and the replies come back."""
    work = [(each, stop) for each in documents for stop in each.stops if results.lacking([press], _key(each, stop))]
    if not work:
        return
    job = {
        **arms.identities[press],
        "press": press,
        "device": str(arms.device),
        "dtype": arms.dtype,
        "answer_tokens": ANSWER_TOKENS,
        "cases": [{"ids": each.ids[:stop], "prompts": [q.prompt for q in each.stops[stop]]} for each, stop in work],
    }
    arms.release()
    with tempfile.TemporaryFile("w+") as file:
        json.dump(job, file)
        file.seek(0)
        command = [str(python.absolute()), "-I", str(Path(__file__).with_name("run_kvpress.py"))]
        with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, text=True) as runner:
            for line, (document, stop) in zip(runner.stdout or (), work, strict=False):
                replies = zip(document.stops[stop], json.loads(line), strict=True)
                _store(results, press, _key(document, stop), [reply_row(*reply) for reply in replies])
    if runner.returncode:
        raise OSError(f"{press} failed in {python}; its error is above")
