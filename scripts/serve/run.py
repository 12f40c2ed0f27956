"""One request, from its first byte to its last: its place, its body, its job and its events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from ..engine.events import Done, Event
from ..engine.scheduler import Job
from . import MB
from .errors import ApiError, model_failure
from .schema import Body, GenerationBody, parse_body
from .service import Served, Service

T = TypeVar("T")

CLIENT_LEFT = 499, "the client left"
SMALL_BODY = 2**16  # bytes
BODIES_AT_ONCE = 16  # of the largest size, that may be arriving together
TIMEOUTS_PER_UPLOAD = 10  # so that a trickle cannot hold a place for ever


class Run:
    """Iterating gives the request's events, up to and including Done."""

    def __init__(self, service: Service, request: Request) -> None:
        self.service, self.request = service, request
        self.arriving = 0  # bytes of the body that are held unparsed
        self.report: dict[str, Any] = {}  # what the response adds at its end, known with Done
        self._events: asyncio.Queue[Event | Exception] = asyncio.Queue()
        self._threads = service.small_request_threads
        self._watcher: asyncio.Task | None = None
        self._job: Job | None = None

    async def parse(self, schema: type[Body]) -> Body:
        """Takes JSON whatever the Content-Type says, since Ollama's users send none."""
        limits = self.service.limits
        return await self.take_body(
            lambda body: parse_body(schema, body, limits.max_prompt_tokens), limits.max_body_mb * MB
        )

    async def take_body(self, parse: Callable[[bytearray], T], largest: float) -> T:
        try:
            body = await self._receive(largest)
        except ClientDisconnect:
            raise ApiError(*CLIENT_LEFT) from None
        except TimeoutError:
            raise ApiError(408, "the request body did not arrive in time") from None
        self._watcher = asyncio.create_task(self._stop_when_client_leaves())
        if len(body) > SMALL_BODY:
            self._threads = self.service.large_request_threads
        parsed = await self._in_thread(parse, body)
        self.arriving = 0
        return parsed

    async def start(self, body: GenerationBody) -> None:
        """Refuses, if at all, before any byte of the response is sent."""
        loop, events = asyncio.get_running_loop(), self._events

        def emit(event: Event | Exception) -> None:
            loop.call_soon_threadsafe(
                events.put_nowait, model_failure(event) if isinstance(event, Exception) else event
            )

        self._body = body
        self._job = await self._in_thread(self.service.make_job, body, self.request.state.owner, emit)
        self.service.worker.submit(self._job)

    async def __aiter__(self) -> AsyncIterator[Event]:
        event, patience = None, self.service.limits.max_wait_seconds
        while not isinstance(event, Done):
            try:
                async with asyncio.timeout(patience if event is None else None):
                    event = await self._events.get()
            except TimeoutError:
                raise ApiError(429, f"the server was busy for {patience:g} seconds; try again later") from None
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Done):
                report = partial(self.service.report, self._body, event)
                self.report = await self._in_thread(report) if self._body.memory or event.sources else report()
            yield event

    async def result(self) -> Done:
        (done,) = [event async for event in self if isinstance(event, Done)]
        return done

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._job:
            self._job.cancelled = True
        self._watcher = self._job = None

    async def _receive(self, largest: float) -> bytearray:
        limits, body, chunks = self.service.limits, bytearray(), self.request.stream()
        declared = int(self.request.headers.get("content-length", 0))
        async with asyncio.timeout(limits.timeout_seconds * TIMEOUTS_PER_UPLOAD):
            while max(declared, len(body)) <= largest:
                if len(body) > SMALL_BODY and sum(run.arriving for run in self.service.runs) > BODIES_AT_ONCE * largest:
                    raise ApiError(429, "the server is busy with other large requests; try again shortly")
                async with asyncio.timeout(limits.timeout_seconds):
                    if not (chunk := await anext(chunks, b"")):
                        return body
                body += chunk
                self.arriving = len(body)
        raise ApiError(413, f"the request body is over the limit of {largest / MB:g} MB")

    async def _stop_when_client_leaves(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(ApiError(*CLIENT_LEFT))

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        def unless_client_left() -> T:  # while it waited for a thread
            if self._watcher is None or self._watcher.done():
                raise ApiError(*CLIENT_LEFT)
            return work(*arguments)

        return await asyncio.get_running_loop().run_in_executor(self._threads, unless_client_left)


async def _admit(request: Request, service: Served) -> AsyncIterator[Run]:
    """Holds one of the server's places from before the body is read until the response is sent."""
    if service.load >= service.limits.max_batch + service.limits.max_queue:
        raise ApiError(429, f"the server is busy with {service.load} requests; try again shortly")
    service.runs.add(run := Run(service, request))
    try:
        yield run
    finally:
        run.close()
        service.runs.remove(run)


Admitted = Annotated[Run, Depends(_admit)]
