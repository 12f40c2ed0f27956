"""Assembles the web application, and decides who may call it."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from . import Access, ollama_api, openai_api
from .errors import ApiError, respond_to_error
from .service import Service

HEALTH_PATHS = ("/", "/health")
SHUTDOWN_SECONDS = 3  # that running replies get after Ctrl-C


def make_server(service: Service, access: Access) -> uvicorn.Server:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.worker:
            yield

    async def guard(request: Request) -> None:
        check_access(request, access)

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
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS))


def check_access(request: Request, access: Access) -> None:
    """A web page can reach loopback through the browser: under its own Origin, or under a name it has rebound."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if access.loopback and not _names_loopback(host):
        raise ApiError(403, "the Host header must be localhost or a loopback address")
    if origin not in (None, f"http://{host}", *access.origins):
        raise ApiError(403, "this Origin is not allowed; start the server with --allow-origin to allow it")
    if access.api_key and request.scope["path"] not in HEALTH_PATHS:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), access.api_key.encode()):
            raise ApiError(401, "send the API key as 'Authorization: Bearer KEY'", code="invalid_api_key")


def _names_loopback(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    return False
