"""The HTTP server. It closes a connection whose client has stopped sending its request's head, or reading its reply."""

import asyncio
import socket
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from . import Limits

SHUTDOWN_SECONDS = 3  # that running replies get after Ctrl-C
SPARE_CONNECTIONS = 800  # beside those of the requests that run or wait
CHECKS = 4  # in a row that must find no progress
SEND_BUFFER = 2**16  # bytes; the system's own would take megabytes of a stream that nobody reads


def server_for(app: FastAPI, limits: Limits, replicas: int = 1) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        loop="asyncio",
        http=partial(ImpatientProtocol, timeout=limits.timeout_seconds),  # type: ignore[arg-type]
        ws="none",
        limit_concurrency=replicas * (limits.max_batch + limits.max_queue) + SPARE_CONNECTIONS,
        log_level="warning",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


class ImpatientProtocol(H11Protocol):
    """uvicorn itself waits without limit for both."""

    def __init__(self, *args: Any, timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._interval = timeout / CHECKS

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._watch = self.loop.create_task(self._abort_when_stalled())

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    async def _abort_when_stalled(self) -> None:
        stalls = 0
        while stalls < CHECKS:
            before = self._awaited()
            await asyncio.sleep(self._interval)
            stalls = stalls + 1 if before is not None and before == self._awaited() else 0
        self.transport.abort()

    def _awaited(self) -> tuple[object, int] | None:
        """The latest request and the bytes not yet taken; None while it is the application's turn."""
        unsent = self.transport.get_write_buffer_size()
        return (self.cycle, unsent) if unsent or self.cycle is None or self.cycle.response_complete else None
