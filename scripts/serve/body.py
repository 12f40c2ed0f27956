"""Takes in a request's body, within limits of size and time."""

import asyncio
from collections.abc import Callable

from fastapi import Request
from starlette.requests import ClientDisconnect

from . import MB, Limits
from .errors import ApiError

CLIENT_LEFT = 499, "the client left"
SMALL_BODY = 2**16  # bytes
BODIES_AT_ONCE = 16  # of the largest size, that may be arriving together
TIMEOUTS_PER_UPLOAD = 10  # so that a trickle cannot hold a place for ever


async def receive_body(request: Request, limits: Limits, largest: float, hold: Callable[[int], int]) -> bytearray:
    """`hold` is told how many bytes have come, and says how many all requests now hold unparsed."""
    body, chunks, declared = bytearray(), request.stream(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(limits.timeout_seconds * TIMEOUTS_PER_UPLOAD):
            while max(declared, len(body)) <= largest:
                if hold(len(body)) > BODIES_AT_ONCE * largest and len(body) > SMALL_BODY:
                    raise ApiError(429, "the server is busy with other large requests; try again shortly")
                async with asyncio.timeout(limits.timeout_seconds):
                    if not (chunk := await anext(chunks, b"")):
                        return body
                body += chunk
    except ClientDisconnect:
        raise ApiError(*CLIENT_LEFT) from None
    except TimeoutError:
        raise ApiError(408, "the request body did not arrive in time") from None
    raise ApiError(413, f"the request body is over the limit of {largest / MB:g} MB")


async def client_leaves(request: Request) -> None:
    """For after the body has come."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
