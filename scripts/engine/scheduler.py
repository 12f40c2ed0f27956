"""The engine: reads prompts in pieces, resumes from snapshots, and decodes every running reply as one batch."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...cache_norn import NornCache
from ...modeling_norn import NornForCausalLM
from ...recall_norn import Source, recall_rows, reread
from ...recall_transcript import Transcript, skimmed_spans
from ...trace_norn import trace_memory
from ..common.prompts import end_tokens
from .drafts import Drafter
from .events import Done, Event, NotFiniteError, Progress, Scores, Settings
from .pictures import Prompt
from .reply import Reply
from .sampling import Sampler, score_tokens
from .snapshots import Snapshot, Snapshots, as_array, digest_of, snapshot_places

CPU_PIECE, GPU_PIECE = 256, 1024  # tokens of a prompt read in one call
SKIMMED_PIECES = 8  # that take about as long as one that is read
STEPS_BETWEEN_PIECES = 8  # that running replies get while a long prompt is read
CPU = torch.device("cpu")

Emit = Callable[[Event | Exception], None]


class Job:
    """One request. Making one does not touch the model, and any thread may set `cancelled`.

    `emit` gets its events, of which the last is Done or the exception that ended it.
    """

    def __init__(self, engine: Engine, prompt: Prompt, settings: Settings, emit: Emit) -> None:
        if not prompt.ids:
            raise ValueError("the prompt is empty")
        if (vision := engine.model.get_decoder().vision) is not None:  # now, or it would fail the whole batch
            vision.check_count(prompt.ids.count(vision.image_token_id), sum(each.tiles for each in prompt.pictures))
        prompt = engine.with_skimming(prompt, settings)
        self.prompt, self.key, self.settings, self.emit = prompt, prompt.key(), settings, emit
        self.reply = Reply(engine.tokenizer, prompt.ids, settings, engine.end_tokens)
        self.sampler = Sampler(settings, engine.model.generation_config)
        self.places = set(map(prompt.cut_after, snapshot_places(self.key, engine.end_tokens, engine.piece)))
        self.drafter = Drafter(prompt.ids, engine.model.config.image_token_id)
        self.cancelled = False
        self.cache: NornCache | None = None  # while the prompt is read; afterwards the job is a row of the batch
        self.read = self.cached = 0
        self.surprise: list[float] = []
        self.sources: list[Source] = []  # with any, its row of the batch holds more than the conversation
        self.submitted_at = self.first_token_at = perf_counter()


class Engine:
    """Belongs to one thread. A job with `max_tokens=0` only reads its prompt, and leaves a snapshot of it."""

    def __init__(
        self, model: NornForCausalLM, tokenizer: PreTrainedTokenizerBase, max_batch: int = 1, snapshots: int = 8
    ) -> None:
        self.model, self.tokenizer, self.max_batch = model, tokenizer, max_batch
        self.snapshots = Snapshots(snapshots)
        self.piece = CPU_PIECE if model.device.type == "cpu" else GPU_PIECE
        self.end_tokens = end_tokens(model, tokenizer)
        self.drafts = not model.config.has_block_options  # whose tokens cannot be taken back
        self.waiting: deque[Job] = deque()
        self.reading: list[Job] = []
        self.writing: list[Job] = []  # in the order of the rows of `_caches`
        self._caches: list[NornCache] = []  # the batch, and then those that have yet to join it
        self._read_ahead = 0  # prompt tokens read at the cost of running replies, and not yet made up to them

    @property
    def jobs(self) -> list[Job]:
        return [*self.writing, *self.reading, *self.waiting]

    def with_skimming(self, prompt: Prompt, settings: Settings) -> Prompt:
        """Decides what of a prompt is skimmed, unless that is decided. Any thread may call it."""
        config, spelling = self.model.config, self.model.get_decoder().spelling
        if (
            prompt.skimmed is not None
            or spelling is None
            or settings.reads_every_token
            or not (settings.skim and settings.recall)
        ):
            return prompt
        spans = skimmed_spans(Transcript(as_array(prompt.ids), spelling, config), config.sliding_window)
        return prompt._replace(skimmed=tuple(spans))

    def generate(self, prompt: Prompt, settings: Settings) -> Iterator[Event]:
        """Runs one job to its end, for callers that have the engine to themselves."""
        events: deque[Any] = deque()
        self.waiting = deque([Job(self, prompt, settings, events.append)])
        try:
            while self.jobs:
                self.step()
                while events:
                    if isinstance(event := events.popleft(), Exception):
                        raise event
                    yield event
        finally:
            self.drop_running()

    def drop_running(self) -> list[Job]:
        """For after a step that stopped halfway. Snapshots are copies, so they stay sound."""
        dropped = self.reading + self.writing
        self.reading, self.writing, self._caches = [], [], []
        return dropped

    @torch.inference_mode()
    def step(self) -> None:
        """Makes one call of the model: a piece of one prompt, or a token for every reply."""
        self._drop_cancelled()
        while self.waiting and len(self.reading) + len(self.writing) < self.max_batch:
            self.reading.append(self.waiting.popleft())
            with self._failing_alone(self.reading[-1]):
                self._resume(self.reading[-1])
        job = min(self.reading, key=lambda job: len(job.key) - job.read, default=None)
        if self.writing and (job is None or self._read_ahead >= self.piece):
            self._write_tokens()
            self._read_ahead = max(self._read_ahead - self.piece // STEPS_BETWEEN_PIECES, 0)
        elif job:
            with self._failing_alone(job):
                self._read_piece(job)

    @contextmanager
    def _failing_alone(self, job: Job) -> Iterator[None]:
        """An exception ends this job and no other. The caller drops the job's row of the batch, if it has one."""
        try:
            yield
        except Exception as error:
            if job in self.reading:
                self.reading.remove(job)
            job.cache = None
            job.emit(error)

    def _drop_cancelled(self) -> None:
        self.waiting = deque(job for job in self.waiting if not job.cancelled)
        for job in [job for job in self.reading if job.cancelled]:
            self.reading.remove(job)
            if job.cache is not None:  # a client that timed out will ask again
                self._keep(job, job.key[: job.read], job.cache)
        self._keep_rows([row for row, job in enumerate(self.writing) if not job.cancelled])

    def _resume(self, job: Job) -> None:
        """Skips to the best snapshot. The last token is always read, for its logits."""
        found = (
            None if job.settings.reads_every_token else self.snapshots.longest_prefix(job.key[:-1], job.settings.owner)
        )
        if found and found.length > job.read:
            job.cache = found.cache.clone().to(self.model.device, self.model.dtype)
            job.cached += found.length - job.read
            job.read = found.length

    def _read_piece(self, job: Job) -> None:
        self._resume(job)  # another job may have read the same document meanwhile
        spans = job.prompt.skimmed or ()
        skims = any(start <= job.read < stop for start, stop in spans)
        # Pieces end on one grid wherever reading starts, so that a resumed run rounds as a cold one does.
        piece = self.piece * (SKIMMED_PIECES if skims else 1)
        grid, edges = job.prompt.cut_after((job.read // piece + 1) * piece), chain(job.places, *spans)
        end = min(grid, len(job.key), *(place for place in edges if place > job.read))
        cache, ids = job.cache or NornCache(), job.prompt.ids[job.read : end]
        job.cache = cache
        if job.settings.scores_prompt:
            logits = self._score_piece(job, ids, cache)
        else:
            logits = self._forward([ids], cache, [job], job.prompt.pixels_between(job.read, end), skims)
        _check_finite(logits[0])  # before a snapshot of this state is kept
        self._read_ahead = self._read_ahead + len(ids) * self.piece // piece if self.writing else 0
        job.read = end
        job.emit(Progress(end, len(job.key)))
        only_reads = job.settings.max_tokens == 0
        if end in job.places or (only_reads and end == len(job.key)):
            self._keep(job, job.key[:end], cache.clone())
        if end < len(job.key):
            return
        if job.settings.recall and not only_reads and (recalled := self._recall(job, cache)) is not None:
            logits = recalled
        job.cache, job.first_token_at = None, perf_counter()
        if only_reads or self._write(job, logits[0]):
            self._finish(job)
        else:
            self._caches.append(cache)
            self.writing.append(job)
        self.reading.remove(job)

    def _score_piece(self, job: Job, ids: list[int], cache: NornCache) -> Tensor:
        """Reads text as `_forward` does, and reports how likely the token after each of `ids` was."""
        logits = self.model(torch.tensor([ids], device=self.model.device), cache=cache).logits
        _check_finite(logits)
        following = job.prompt.ids[job.read + 1 : job.read + 1 + len(ids)]
        job.emit(Scores(score_tokens(logits[0], following, job.settings.logprobs or 0)))
        return logits[:, -1].to(CPU, torch.float32)

    def _recall(self, job: Job, cache: NornCache) -> Tensor | None:
        """The logits after re-reading, if there is anything to re-read."""
        backbone = self.model.get_decoder()
        [recollection] = recall_rows(backbone, cache)
        if recollection is None:
            return None
        self._keep(job, job.key, cache.clone())  # the next turn goes on from here, and reads the reply again
        job.sources = recollection.sources
        logits = self.model.lm_head(reread(backbone, cache, [recollection]))[:, -1].to(CPU, torch.float32)
        _check_finite(logits[0])
        return logits

    def _write_tokens(self) -> None:
        """A reply that has the batch to itself also checks a draft, and so may get several tokens."""
        first, cache = self.writing[0], self._batch()
        drafts = self.drafts and len(self.writing) == 1 and not first.settings.reports_surprise
        if draft := first.drafter.draft(first.reply.tokens) if drafts else []:
            cache.activate_past_recording()
            ids = torch.tensor([first.reply.tokens[-1:] + draft], device=self.model.device)
            logits = self.model(ids, cache=cache).logits.to(CPU, torch.float32)
        else:
            logits = self._forward([job.reply.tokens[-1:] for job in self.writing], cache, self.writing, [])[:, None]
        running = []
        for row, job in enumerate(self.writing):
            with self._failing_alone(job):
                has_ended, accepted = self._write_while_drafted(job, logits[row], draft)
                if draft:
                    job.drafter.learn(accepted)
                    cache.crop(accepted - len(draft))
                    cache.stop_past_recording()
                if not has_ended:
                    running.append(row)
                    continue
                if not job.sources:
                    self._keep(job, np.concatenate([job.key, as_array(job.reply.tokens[:-1])]), cache.select([row]))
                self._finish(job)
        self._keep_rows(running)

    def _write_while_drafted(self, job: Job, logits: Tensor, draft: list[int]) -> tuple[bool, int]:
        """Whether the reply has ended, and how much of the draft it goes on from. Tokens are chosen as without one."""
        accepted = 0
        while True:
            _check_finite(logits[accepted])
            if (has_ended := self._write(job, logits[accepted])) or job.reply.tokens[-1:] != draft[accepted:][:1]:
                return has_ended, accepted
            accepted += 1

    def _forward(
        self, tokens: list[list[int]], cache: NornCache, jobs: list[Job], pictures: list[Tensor], skims: bool = False
    ) -> Tensor:
        """Each row's next logits, in fp32 on the CPU."""
        ids = torch.tensor(tokens, device=self.model.device)
        pixel_values = torch.cat(pictures) if pictures else None
        if any(job.settings.reports_surprise for job in jobs):
            outputs = trace_memory(self.model, ids, cache=cache, pixel_values=pixel_values)
            for job, surprise in zip(jobs, outputs.surprise.tolist(), strict=True):
                job.surprise += surprise if job.settings.reports_surprise else []
        else:
            skimmed = torch.ones_like(ids, dtype=torch.bool) if skims else None
            outputs = self.model(ids, cache=cache, logits_to_keep=1, pixel_values=pixel_values, skimmed=skimmed)
        return outputs.logits[:, -1].to(CPU, torch.float32)

    def _write(self, job: Job, logits: Tensor) -> bool:
        """Adds a token to the job's reply, and says whether that ended it."""
        for event in job.reply.write(logits, job.sampler):
            job.emit(event)
        return job.reply.finish_reason is not None

    def _finish(self, job: Job) -> None:
        job.emit(
            Done(
                finish_reason=job.reply.finish_reason or "length",
                parts=job.reply.parts,
                prompt=job.prompt.ids,
                tokens=job.reply.tokens,
                reasoning_tokens=job.reply.reasoning_tokens,
                cached_tokens=job.cached,
                reading_seconds=job.first_token_at - job.submitted_at,
                writing_seconds=perf_counter() - job.first_token_at,
                surprise=job.surprise,
                sources=job.sources,
                dropped_tokens=max(len(job.key) - capacity, 0) if (capacity := self.model.config.archive_tokens) else 0,
            )
        )

    def _keep(self, job: Job, tokens: np.ndarray, cache: NornCache) -> None:
        """Takes `cache` over. Snapshots wait in main memory, which is cheaper than a GPU's."""
        self.snapshots.add(
            Snapshot(len(tokens), digest_of(tokens), cache.to(CPU, self.model.dtype)), job.settings.owner
        )

    def _batch(self) -> NornCache:
        """Joining copies every row, so jobs that arrive together join at once."""
        if len(self._caches) > 1:
            self._caches = [NornCache.cat(self._caches)]
        return self._caches[0]

    def _keep_rows(self, rows: list[int]) -> None:
        if len(rows) < len(self.writing):
            self._caches = [self._batch().select(rows)] if rows else []
            self.writing = [self.writing[row] for row in rows]


def _check_finite(logits: Tensor) -> None:
    if not logits.max().isfinite():  # a NaN anywhere is the maximum
        raise NotFiniteError
