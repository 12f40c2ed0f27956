"""Carries a request to the engine and its events back, within the limits, for as long as the client listens."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import torch
from fastapi import Depends, Request
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from ..engine.events import Done, Event
from ..engine.scheduler import Emit, Engine, Job
from . import MB, Limits
from .errors import ApiError
from .schema import Body, GenerationBody, field_error
from .worker import Worker

TOKENIZING_THREADS = 2  # so that a book does not hold up a question, and many books do not fill the memory
CLIENT_LEFT = 499, "the client left"


class Service:
    def __init__(self, model: Any, tokenizer: Any, name: str, limits: Limits, processor: Any = None) -> None:
        self.processor = processor
        self.model, self.tokenizer, self.name, self.limits = model, tokenizer, name, limits
        self.created = int(time.time())
        with torch.inference_mode():
            self.state_bytes = model(
                torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True
            ).cache.nbytes
        self.engine = Engine(model, tokenizer, limits.max_batch, int(limits.snapshot_mb * MB // self.state_bytes))
        self.worker = Worker(self.engine)
        self._tokenizing = ThreadPoolExecutor(TOKENIZING_THREADS)
        self._watchers: set[asyncio.Task] = set()

    @property
    def load(self) -> int:
        """Requests that run or wait."""
        return len(self._watchers)

    async def parse(self, request: Request, schema: type[Body]) -> Body:
        """Takes JSON whatever the Content-Type says, since Ollama's users send none."""
        limit, body = self.limits.max_body_mb * MB, bytearray()
        too_large = f"the request body is over the limit of {self.limits.max_body_mb:g} MB"
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large)
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise ApiError(413, too_large)
            return schema.model_validate_json(body)
        except ValidationError as error:
            raise field_error(error) from None
        except ClientDisconnect:
            raise ApiError(*CLIENT_LEFT) from None

    async def start(self, request: Request, body: GenerationBody) -> "Run":
        """Refuses before any byte of the response is sent, or returns the request's events."""
        if self.load >= self.limits.max_batch + self.limits.max_queue:
            raise ApiError(429, f"the server is busy with {self.load} requests; try again shortly")
        run, loop = Run(), asyncio.get_running_loop()
        watcher = asyncio.create_task(run.stop_when_client_leaves(request))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        def emit(event: Event | Exception) -> None:
            loop.call_soon_threadsafe(run.events.put_nowait, event)

        def make_job() -> Job:
            if watcher.done():  # while it waited for a thread
                raise ApiError(*CLIENT_LEFT)
            return self._make_job(body, emit)

        job = await loop.run_in_executor(self._tokenizing, make_job)
        watcher.add_done_callback(lambda _: setattr(job, "cancelled", True))
        self.worker.submit(job)
        return run

    def memory_report(self, body: GenerationBody, done: Done) -> dict[str, Any]:
        """The response's `memory` field, if it was asked for."""
        if not body.memory:
            return {}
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

    def _make_job(self, body: GenerationBody, emit: Emit) -> Job:
        settings = body.settings()
        if body.memory and not self.model.config.memory_layers:
            raise ApiError(400, "this model has no memory layers", "memory")
        if (count := body.picture_count()) > self.limits.max_pictures:
            raise ApiError(413, f"{count} pictures are over the limit of {self.limits.max_pictures}", body.prompt_field)
        try:
            prompt = body.encode(self.tokenizer, self.processor)
            if len(prompt.ids) > (limit := self.limits.max_prompt_tokens):
                message = f"{len(prompt.ids)} tokens are over the limit of {limit}"
                raise ApiError(413, message, body.prompt_field, "context_length_exceeded")
            return Job(self.engine, prompt, settings, emit)
        except ValueError as error:
            raise ApiError(400, str(error), body.prompt_field) from None


class Run:
    """The events of one request, up to and including Done."""

    def __init__(self) -> None:
        self.events: asyncio.Queue[Event | Exception] = asyncio.Queue()

    async def stop_when_client_leaves(self, request: Request) -> None:
        """ASGI also reports a disconnect once the response is complete, so this ends for every request."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.events.put_nowait(ApiError(*CLIENT_LEFT))

    async def __aiter__(self) -> AsyncIterator[Event]:
        event = None
        while not isinstance(event, Done):
            event = await self.events.get()
            if isinstance(event, Exception):
                raise event
            yield event

    async def result(self) -> Done:
        (done,) = [event async for event in self if isinstance(event, Done)]
        return done


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
