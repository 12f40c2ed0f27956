"""What all requests share: the model, the engine, the threads and the limits."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated, Any

import torch
from fastapi import Depends, Request
from transformers import PreTrainedTokenizerBase

from ...modeling_norn import NornForCausalLM
from ...processing_norn import NornProcessor
from ..common.prompts import TooManyTokensError
from ..engine.events import Done
from ..engine.scheduler import Emit, Engine, Job
from ..engine.sources import Place, locate_sources
from . import MB, Limits
from .errors import ApiError
from .schema import GenerationBody
from .worker import Worker

THREADS = 2  # for each size of request, so that books do not hold up a question, or fill the memory


class Service:
    def __init__(
        self,
        model: NornForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        limits: Limits,
        processor: NornProcessor | None = None,
    ) -> None:
        self.processor = processor
        self.model, self.tokenizer, self.name, self.limits = model, tokenizer, name, limits
        self.created = int(time.time())
        with torch.inference_mode():
            self.state_bytes = model(
                torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True
            ).cache.nbytes
        self.engine = Engine(model, tokenizer, limits.max_batch, int(limits.snapshot_mb * MB // self.state_bytes))
        self.worker = Worker(self.engine)
        self.small_request_threads = ThreadPoolExecutor(THREADS)
        self.large_request_threads = ThreadPoolExecutor(THREADS)
        self.runs: set[Any] = set()

    @property
    def load(self) -> int:
        """Requests that arrive, wait or run."""
        return len(self.runs)

    def make_job(self, body: GenerationBody, owner: int, emit: Emit) -> Job:
        settings = body.settings()
        settings = replace(settings, owner=owner, max_tokens=min(settings.max_tokens, self.limits.max_reply_tokens))
        if body.memory and not (self.model.config.memory_layers or self.model.config.archive_tokens):
            raise ApiError(400, "this model has no memory layers", "memory")
        if (count := body.picture_count()) > self.limits.max_pictures:
            raise ApiError(413, f"{count} pictures are over the limit of {self.limits.max_pictures}", body.prompt_field)
        try:
            prompt = body.encode(self.tokenizer, self.processor, limit := self.limits.max_prompt_tokens)
            if len(prompt.ids) > limit:
                raise TooManyTokensError(limit)
            return Job(self.engine, prompt, settings, emit)
        except TooManyTokensError as error:
            raise ApiError(413, str(error), body.prompt_field, "context_length_exceeded") from None
        except ValueError as error:
            raise ApiError(400, str(error), body.prompt_field) from None

    def report(self, body: GenerationBody, done: Done) -> dict[str, Any]:
        """The fields that Norn adds to a response."""
        places = locate_sources(self.model, done, body.texts()) if done.sources else []
        sources = [
            {**source, **(place._asdict() if place else dict.fromkeys(Place._fields))}
            for source, place in zip(done.sources, places, strict=True)
        ]
        dropped = {"archive_dropped_tokens": done.dropped_tokens} if done.dropped_tokens else {}
        return {"sources": sources, **dropped, **(self._memory_report(body, done) if body.memory else {})}

    def _memory_report(self, body: GenerationBody, done: Done) -> dict[str, Any]:
        read = (done.prompt + done.tokens)[: len(done.surprise)]
        texts = {token: self.tokenizer.decode([token]) for token in set(read)}
        report = {
            "tokens": [texts[token] for token in read],
            "surprise": [round(surprise, 4) for surprise in done.surprise],
            "threshold": body.surprise_threshold,
            "surprising_tokens": sum(surprise > body.surprise_threshold for surprise in done.surprise),
            "state_bytes": self.state_bytes,
        }
        return {"memory": report}


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
