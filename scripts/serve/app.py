"""Assembles the web application, and decides who may call it."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from ipaddress import ip_address
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from . import Access, ollama_api, openai_api
from .connection import ImpatientProtocol
from .errors import ApiError, respond_to_error
from .service import Service

HEALTH_PATHS = ("/", "/health")
SHUTDOWN_SECONDS = 3  # that running replies get after Ctrl-C
SPARE_CONNECTIONS = 800  # beside those of the requests that run or wait


def make_server(service: Service, access: Access) -> uvicorn.Server:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.worker:
            yield

    async def guard(request: Request) -> None:
        check_source(request, access)
        if request.scope["path"] not in HEALTH_PATHS:
            request.state.owner = key_number(request, access.api_keys) if access.api_keys else 0

    async def health() -> dict[str, object]:
        return {"status": "ok", "requests": service.load, "snapshots": len(service.engine.snapshots)}

    app = FastAPI(lifespan=lifespan, dependencies=[Depends(guard)], openapi_url=None)
    app.state.service = service
    app.include_router(openai_api.router)
    app.include_router(ollama_api.router)
    for path in HEALTH_PATHS:
        app.add_api_route(path, health, methods=["GET", "HEAD"])
    app.add_exception_handler(ApiError, respond_to_error)
    app.add_exception_handler(HTTPException, respond_to_error)
    app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    config = uvicorn.Config(
        app,
        http=partial(ImpatientProtocol, timeout=service.limits.timeout_seconds),  # type: ignore[arg-type]
        ws="none",
        limit_concurrency=service.limits.max_batch + service.limits.max_queue + SPARE_CONNECTIONS,
        log_level="warning",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def check_source(request: Request, access: Access) -> None:
    """A web page can reach loopback through the browser: under its own Origin, or under a name it has rebound."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if access.loopback and not _names_loopback(host):
        raise ApiError(403, "the Host header must be localhost or a loopback address")
    if origin not in (None, f"http://{host}", *access.origins):
        raise ApiError(403, "this Origin is not allowed; start the server with --allow-origin to allow it")


def key_number(request: Request, keys: tuple[str, ...]) -> int:
    scheme, _, sent = request.headers.get("authorization", "").partition(" ")
    matches = [secrets.compare_digest(sent.encode("latin-1"), key.encode()) for key in keys]
    if scheme.lower() != "bearer" or not any(matches):
        raise ApiError(401, "send the API key as 'Authorization: Bearer KEY'", code="invalid_api_key")
    return matches.index(True)


def _names_loopback(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    return False
