"""`norn eval questions`: questions about what a long document itself says, beside the donor with and without help."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import truediv
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from ....positions_norn import pad_left
from ....recall_archive import PAGE, Archive
from ....recall_norn import start_search
from ....recall_transcript import Span, Transcript
from ...common.jobs import digest
from ...common.loading import load_model, speed_up
from ...common.prompts import encode_chat, end_tokens
from ...convert.recall import PHRASES
from ...engine.events import Done, Settings
from ...engine.pictures import Prompt
from ...engine.scheduler import Engine, Job
from ..provenance import files_digest
from ..results import note
from ..tables import Row, Tables, accuracy, bootstrap, by_arm, grouped
from .arms import Arms
from .choices import DONOR_READERS, FINDERS
from .long_documents import DocumentCase, LongDocument, build_document, read_passage_set, unrelated_cases
from .pipeline import Pipeline, TokenPipeline, plain_text
from .plots import plot_questions
from .results import ArmResults, open_arm_results
from .scoring import ANSWER_TOKENS, mentions

PIPELINE_CHUNKS = 3  # the best number on the development questions
FOUND_WITHIN = 3  # chunks or pairs of passages: 384 tokens
GREEDY = Settings(max_tokens=ANSWER_TOKENS, temperature=0, raw=True)


@dataclass(kw_only=True)
class QuestionOptions:
    """What is asked, and how."""

    sources: list[str]
    text: list[str]
    lengths: list[int]
    questions: int
    searched: int
    unrelated: str | None
    skim: bool
    seed: int
    batch_size: int


class DocumentAnswerer:
    """Every arm's way of answering about one document. Norn answers through the engine of `norn chat` and `serve`."""

    def __init__(self, arms: Arms, donor: PreTrainedModel, document: LongDocument, options: QuestionOptions) -> None:
        self.model, self.tokenizer, self.donor = arms.model("norn"), arms.tokenizer, donor
        self.document, self.options = document, options
        self.transcript = Transcript(np.array(document.ids), self.model.model.spelling, self.model.config)

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.transcript)

    @cached_property
    def token_pipeline(self) -> Pipeline:
        return TokenPipeline(self.transcript, self.tokenizer)

    @cached_property
    def read(self) -> tuple[Prompt, Any]:
        """The document's prompt, and the snapshot of the state that has read it."""
        engine = Engine(self.model, self.tokenizer)
        whole = Prompt(self.document.prompt(self.tokenizer, self.document.cases[0]))
        prompt = engine.with_skimming(whole, Settings(skim=self.options.skim)).head(len(self.document.ids))
        *_, done = engine.generate(prompt, Settings(max_tokens=0, skim=self.options.skim))
        assert isinstance(done, Done)
        note(f"Read {len(prompt.ids):,} tokens in {done.reading_seconds:.0f} s")
        return prompt, engine.snapshots.longest_prefix(prompt.key())

    def rows(self, arm: str, cases: Sequence[DocumentCase]) -> list[Row]:
        if arm in FINDERS:
            return [{"correct": any(self._holds(span, case) for span in self._find(arm, case))} for case in cases]
        rows = self._by_donor(arm, cases) if arm in DONOR_READERS else self._by_norn(arm, cases)
        for row, (asked, _) in zip(rows, cases, strict=True):
            right = any(mentions(row["reply"], answer) for answer in asked.answers)
            row |= {"question": asked.question, "answer": asked.answers[0], "correct": right}
        return rows

    @torch.no_grad()
    def _by_donor(self, arm: str, cases: Sequence[DocumentCase]) -> list[Row]:
        """It is shown its text in the words that Norn puts around what it recalls."""

        def message(case: DocumentCase) -> str:
            if arm == "no-document":
                return case.asked.question
            found = [] if arm == "paragraph" else self.pipeline.search(case.asked.question, PIPELINE_CHUNKS)
            texts = [plain_text(self.transcript, span) for span in reversed(found)] or [case.passage or ""]
            context = self.document.heading + "".join(text + PHRASES["gap"] for text in texts)
            return PHRASES["heading"] + context + PHRASES["request"] + case.asked.question

        chats = ([{"role": "user", "content": message(case)}] for case in cases)
        prompts = [encode_chat(self.tokenizer, chat, enable_thinking=False) for chat in chats]
        order = sorted(range(len(cases)), key=lambda index: len(prompts[index]))
        replies: dict[int, str] = {}
        greedy = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "repetition_penalty": 1.0}
        ends = sorted(end_tokens(self.donor, self.tokenizer))
        for start in range(0, len(order), self.options.batch_size):
            batch = order[start : start + self.options.batch_size]
            ids, mask = pad_left([prompts[index] for index in batch], self.donor.device)
            written = self.donor.generate(ids, attention_mask=mask, eos_token_id=ends, pad_token_id=ends[0], **greedy)
            texts = self.tokenizer.decode(written[:, ids.shape[1] :], skip_special_tokens=True)
            replies |= dict(zip(batch, texts, strict=True))
        return [{"reply": replies[index]} for index in range(len(cases))]

    def _by_norn(self, arm: str, cases: Sequence[DocumentCase]) -> list[Row]:
        (prompt, snapshot), size = self.read, self.options.batch_size
        if arm == "other-holograms":
            snapshot = snapshot._replace(cache=snapshot.cache.clone())
            snapshot.cache.archives = [self._with_other_holograms(snapshot.cache.archives[0])]
        settings, rows = replace(GREEDY, recall=arm != "no-recall", skim=self.options.skim), []
        self.model.config.recall_exact_match = arm not in ("holograms", "other-holograms")
        for start in range(0, len(cases), size):
            engine = Engine(self.model, self.tokenizer, size, snapshots=3 * size)
            engine.snapshots.add(snapshot)
            heard: list[list[Any]] = [[] for _ in cases[start : start + size]]
            for case, events in zip(cases[start:], heard, strict=False):
                question = prompt._replace(ids=self.document.prompt(self.tokenizer, case))
                engine.waiting.append(Job(engine, question, settings, events.append))
            while engine.jobs:
                engine.step()
            for *_, done in heard:
                if isinstance(done, Exception):
                    raise done
                rows.append({"reply": done.content, "sources": [[each["start"], each["end"]] for each in done.sources]})
        self.model.config.recall_exact_match = True
        return rows

    def _with_other_holograms(self, archive: Archive) -> Archive:
        """Those of a document of the same length and words: this one's tokens, shuffled."""
        shuffled = np.random.default_rng(self.options.seed).permutation(archive.ids())
        pages = (shuffled[start : start + PAGE] for start in range(0, len(archive.pages) * PAGE, PAGE))
        return archive._replace(holograms=tuple(map(self.model.model.write_holograms, pages)))

    def _find(self, arm: str, case: DocumentCase) -> list[Span]:
        if arm.endswith("bm25"):
            pipeline = self.pipeline if arm == "find-bm25" else self.token_pipeline
            return pipeline.search(case.asked.question, FOUND_WITHIN)
        archive = self.read[1].cache.archives[0]
        asked = self.document.prompt(self.tokenizer, case)[archive.length :]
        if (search := start_search(self.model.model, archive.extended(np.array(asked)))) is None:
            return []
        found = search.best_passages(search.scores() if arm == "find-both" else search.hologram_scores(), FOUND_WITHIN)
        first, end = search.archive.first, len(self.transcript)
        return [Span(min(first + span.start, end), min(first + span.stop, end)) for span in found]

    def _holds(self, span: Span, case: DocumentCase) -> bool:
        """Whether the part of it that lies in the right passage has the answer."""
        passage = (case.passage or "").strip().encode()
        start, offsets = self.transcript.text.find(passage), self.transcript.offsets
        shared = self.transcript.text[max(start, offsets[span.start]) : min(start + len(passage), offsets[span.stop])]
        return any(mentions(shared.decode(errors="ignore"), answer) for answer in case.asked.answers)


def summarise(rows: list[Row]) -> Tables:
    """An arm that sees no document has no length, and stands in the table of each."""
    tables: Tables = {"answers": [], "found in 384 tokens": []}
    for labels, group in grouped((row for row in rows if row["length"]), "task", "length"):
        cases = {row["case"] for row in group}
        arms = by_arm([*(row for row in rows if not row["length"] and row["case"] in cases), *group])
        for arm, own in arms.items():
            entry = {**labels, "arm": arm, **accuracy(own)}
            if arm in FINDERS:
                tables["found in 384 tokens"].append(entry)
                continue
            ratio = None if arm == "paragraph" else bootstrap(truediv, "correct", own, arms.get("paragraph", []))
            recalled = sum(bool(row["sources"]) for row in own) if "sources" in own[0] else None
            tables["answers"].append(entry | {"over_paragraph": ratio, "recalled_for": recalled})
    return tables


def _ask(
    results: ArmResults,
    answerer: DocumentAnswerer,
    chosen: Sequence[str],
    task: str,
    length: int,
    cases: list[DocumentCase],
) -> None:
    for arm in chosen:
        asked = cases[: answerer.options.searched if arm in FINDERS else answerer.options.questions]
        sized = 0 if arm in ("no-document", "paragraph") else length
        key = f"{task} {sized} {digest([asked, sized and answerer.document.ids[::97]])}"
        if results.lacking([arm], key):
            rows = zip(answerer.rows(arm, asked), asked, strict=True)
            labelled = [{"task": task, "length": sized, "case": digest(case), **row} for row, case in rows]
            for other in [other for other in results.readings.get(arm, {}) if other.startswith(f"{task} {sized} ")]:
                del results.readings[arm][other]  # of another document, or other questions
            results.add(arm, {key: labelled})
            note(f"{task}, {length} tokens, {arm}: {sum(row['correct'] for row in labelled)} of {len(labelled)}")


def run(arms: Arms, options: QuestionOptions, path: Path | None) -> None:
    if not arms.config.archive_tokens:
        raise ValueError(f"{arms.source.model} has no archive; `norn add-recall` gives it one")
    for source in options.sources:  # so that a bad one is refused before any work
        read_passage_set(source, options.questions, options.seed)
    unrelated = unrelated_cases(options.unrelated, options.seed) if options.unrelated else []
    donor, identities = None, dict.fromkeys(arms.chosen, arms.identities["norn"])
    if readers := [arm for arm in arms.chosen if arm in DONOR_READERS]:
        name = arms.require_donor()
        identities |= {arm: {"model": name, "donor_files": files_digest(name)} for arm in readers}
        donor = speed_up(
            load_model(name, arms.source.device, arms.dtype, arms.source.four_bit, eight_bit=arms.source.eight_bit)
        )
    settings = {"measure": "questions", "seed": options.seed, "skim": options.skim, "dtype": arms.dtype}
    with open_arm_results(path, settings | arms.source.quantisation, identities, summarise, plot_questions) as results:
        for length in options.lengths:
            for source in options.sources:
                passage_set = read_passage_set(source, options.questions, options.seed)  # afresh: filler is used up
                document = build_document(arms.tokenizer, passage_set, options.text, length, options.seed)
                if not document.cases:
                    raise ValueError(f"{source} has no question with a short answer in its first {length} tokens")
                answerer, task = DocumentAnswerer(arms, donor, document, options), Path(source).stem
                _ask(results, answerer, arms.chosen, task, length, document.cases)
                if unrelated:
                    blind = [arm for arm in arms.chosen if arm in ("no-document", "norn", "no-recall")]
                    _ask(results, answerer, blind, f"unrelated, after {task}", length, unrelated)
