"""The app in front of the replicas. It names each request's conversation, by which Ray chooses the replica."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, Request, Response
from starlette.types import Receive, Scope, Send

from ..common.files import LARGEST_DOCUMENT
from . import MB, Access, Limits
from .body import client_leaves, receive_body
from .connection import server_for
from .errors import ApiError, respond_to_error
from .guards import guarded_app, key_number
from .json_size import JsonAllowance

OPENING = 4096  # characters that name a conversation, so that all questions about one document go one way
ATTEMPTS = 3
FORWARDED = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")


def make_gateway(replicas: Any, count: int, access: Access, limits: Limits) -> uvicorn.Server:
    arriving: dict[Request, int] = {}  # every request in progress, with the bytes that it holds unparsed

    async def admit(request: Request) -> AsyncIterator[bytearray]:
        def hold(size: int) -> int:
            arriving[request] = size
            return sum(arriving.values())

        if request.method != "POST":
            yield bytearray()
            return
        if access.api_keys:  # the replica checks it too, but only after the whole body has come
            key_number(request, access.api_keys)
        if len(arriving) >= count * (limits.max_batch + limits.max_queue):
            raise ApiError(429, f"the server is busy with {len(arriving)} requests; try again shortly")
        largest = LARGEST_DOCUMENT if request.scope["path"] == "/page/documents" else limits.max_body_mb * MB
        try:
            yield await receive_body(request, limits, largest, hold)
        finally:
            arriving.pop(request, None)

    async def forward(request: Request, body: Annotated[bytearray, Depends(admit)]) -> Response:
        session = request.headers.get("x-session-id") or await asyncio.to_thread(conversation_of, body, limits)
        if body:
            arriving[request] = 0
        return _Relay(replicas.respond.options(stream=True, session_id=session), request, bytes(body))

    app = guarded_app(access)
    app.add_api_route("/{path:path}", forward, methods=["GET", "HEAD", "POST", "DELETE"])
    return server_for(app, limits, count)


def conversation_of(body: bytes | bytearray, limits: Limits) -> str:
    """A digest of how the prompt or the first user message opens. Empty for a request that may go anywhere."""
    with suppress(ApiError, ValueError, TypeError, LookupError, AttributeError, StopIteration):  # a replica says why
        JsonAllowance(limits.max_prompt_tokens).spend(body)
        fields = json.loads(body)
        opening = fields.get("messages") or fields.get("input") or fields["prompt"]
        if isinstance(opening[0], dict):
            opening = next(message for message in opening if str(message.get("role")).lower() == "user")["content"]
            if isinstance(opening, list):  # a client may send one text now whole and now in parts
                opening = "".join(part.get("text") or json.dumps(part) for part in opening)
        return hashlib.sha256(json.dumps(opening[:OPENING]).encode()).hexdigest()
    return ""


class _Relay(Response):
    """A replica's response. If the replica dies before it has sent any of it, another is asked."""

    def __init__(self, respond: Any, request: Request, body: bytes) -> None:
        super().__init__()
        self._respond, self._request, self._body = respond, request, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            relaying, leaving = tasks.create_task(self._relay(send)), tasks.create_task(client_leaves(self._request))
            relaying.add_done_callback(lambda _: leaving.cancel())
            leaving.add_done_callback(lambda _: relaying.cancel())

    async def _relay(self, send: Send) -> None:
        from ray.exceptions import RayActorError  # not before Ray has its settings

        request, has_begun = self._request, False
        for _ in range(ATTEMPTS):
            messages = self._respond.remote({field: request.scope[field] for field in FORWARDED}, self._body)
            try:
                async for message in messages:
                    has_begun = True
                    await send(message)
                return
            except RayActorError:
                if has_begun:
                    return  # the connection closes short of the response's end, which every client takes as an error
            except asyncio.CancelledError:
                messages.cancel()
                raise
        refusal = await respond_to_error(request, ApiError(503, "the replicas are restarting; try again shortly"))
        await refusal(request.scope, request.receive, send)
