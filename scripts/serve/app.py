"""Assembles the web application, and the server that runs it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from . import Access, ollama_api, openai_api
from .connection import ImpatientProtocol
from .errors import ApiError, respond_to_error
from .guards import check_source, key_number
from .service import Service

HEALTH_PATHS = ("/", "/health")
SHUTDOWN_SECONDS = 3  # that running replies get after Ctrl-C
SPARE_CONNECTIONS = 800  # beside those of the requests that run or wait


def make_app(service: Service, access: Access) -> FastAPI:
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
    return app


def make_server(service: Service, access: Access) -> uvicorn.Server:
    config = uvicorn.Config(
        make_app(service, access),
        loop="asyncio",
        http=partial(ImpatientProtocol, timeout=service.limits.timeout_seconds),  # type: ignore[arg-type]
        ws="none",
        limit_concurrency=service.limits.max_batch + service.limits.max_queue + SPARE_CONNECTIONS,
        log_level="warning",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
