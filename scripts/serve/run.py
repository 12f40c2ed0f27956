"""One request, from its first byte to its last: its place, its body, its jobs and its events."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request

from ..engine.events import Content, Done, Event, Part, Progress, Reasoning, Score, Scores, ToolCall
from ..engine.scheduler import Job
from . import MB
from .body import CLIENT_LEFT, SMALL_BODY, client_leaves, receive_body
from .errors import ApiError, model_failure
from .fields import Json, Schema, parse_body
from .schema import GenerationBody
from .service import Choice, Served, Service


class Step(NamedTuple):
    choice: int
    event: Progress | Part | Done
    scores: list[Score]  # of the tokens since this choice's last part
    report: Json  # with Done, what Norn adds to a response

    @property
    def done(self) -> Done:
        assert isinstance(self.event, Done)
        return self.event


class Run:
    """Iterating gives the steps of the request's choices, until each is Done."""

    def __init__(self, service: Service, request: Request) -> None:
        self.service, self.request = service, request
        self.arriving = 0  # bytes of the body that are held unparsed
        self.choices: list[Choice] = []
        self._events: asyncio.Queue[tuple[int, Event] | ApiError] = asyncio.Queue()
        self._threads = service.small_request_threads
        self._watcher: asyncio.Task | None = None
        self._unsent: deque[Job] = deque()

    async def parse[Body: Schema](self, schema: type[Body]) -> Body:
        """Takes JSON whatever the Content-Type says, since Ollama's users send none."""
        limits = self.service.limits
        return await self.take_body(
            lambda body: parse_body(schema, body, limits.max_prompt_tokens), limits.max_body_mb * MB
        )

    async def take_body[T](self, parse: Callable[[bytearray], T], largest: float) -> T:
        body = await receive_body(self.request, self.service.limits, largest, self._hold)
        self._watcher = asyncio.create_task(self._stop_when_client_leaves())
        if len(body) > SMALL_BODY:
            self._threads = self.service.large_request_threads
        parsed = await self.in_thread(parse, body)
        self.arriving = 0
        return parsed

    async def start(self, body: GenerationBody) -> None:
        """Refuses, if at all, before any byte of the response is sent."""
        loop, events = asyncio.get_running_loop(), self._events

        def emit(choice: int, event: Event | Exception) -> None:
            told = model_failure(event) if isinstance(event, Exception) else (choice, event)
            loop.call_soon_threadsafe(events.put_nowait, told)

        self.choices = await self.in_thread(self.service.make_choices, body, self.request.state.owner, emit)
        self._unsent = deque(choice.job for choice in self.choices)
        self._submit(self.service.limits.max_batch)

    async def __aiter__(self) -> AsyncIterator[Step]:
        left, patience = len(self.choices), self.service.limits.max_wait_seconds
        deadline: float | None = patience
        scores: defaultdict[int, list[Score]] = defaultdict(list)
        while left:
            try:
                async with asyncio.timeout(deadline):
                    told, deadline = await self._events.get(), None
            except TimeoutError:
                raise ApiError(429, f"the server was busy for {patience:g} seconds; try again later") from None
            match told:
                case ApiError():
                    raise told
                case index, Scores(more):
                    scores[index] += more
                case index, Progress() as progress:
                    yield Step(index, progress, [], {})
                case index, Done() as done:
                    left, body = left - 1, self.choices[index].body
                    self._submit(1)
                    report = partial(self.service.report, body, done)
                    extras = await self.in_thread(report) if body.memory or done.sources else report()
                    yield Step(index, done, scores.pop(index, []), extras)
                case index, Reasoning() | Content() | ToolCall() as part:
                    yield Step(index, part, scores.pop(index, []), {})

    async def results(self) -> list[Step]:
        """Each choice's last step, with all of its scores."""
        scores: defaultdict[int, list[Score]] = defaultdict(list)
        ends = {}
        async for step in self:
            scores[step.choice] += step.scores
            ends[step.choice] = step
        return [ends[index]._replace(scores=scores[index]) for index in sorted(ends)]

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        for choice in self.choices:
            choice.job.cancelled = True
        self._watcher, self.choices, self._unsent = None, [], deque()

    def _submit(self, count: int) -> None:
        """At most a batch of one request's jobs is with the engine, so that other requests get their turn."""
        for _ in range(min(count, len(self._unsent))):
            self.service.worker.submit(self._unsent.popleft())

    def _hold(self, size: int) -> int:
        self.arriving = size
        return sum(run.arriving for run in self.service.runs)

    async def _stop_when_client_leaves(self) -> None:
        await client_leaves(self.request)
        self._events.put_nowait(ApiError(*CLIENT_LEFT))

    async def in_thread[T](self, work: Callable[..., T], *arguments: Any) -> T:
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
