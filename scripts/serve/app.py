"""Assembles the web application, and the server that runs it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from . import Access, ollama_api, openai_api, page, responses_api, unsupported_api
from .connection import ImpatientProtocol
from .errors import ApiError, respond_to_error
from .guards import check_source, key_number
from .service import Service

SHUTDOWN_SECONDS = 3  # that running replies get after Ctrl-C
SPARE_CONNECTIONS = 800  # beside those of the requests that run or wait


def make_app(service: Service, access: Access) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.worker:
            yield

    async def guard(request: Request) -> None:
        check_source(request, access)

    async def identify(request: Request) -> None:
        request.state.owner = key_number(request, access.api_keys) if access.api_keys else 0

    async def health() -> dict[str, object]:
        return {"status": "ok", "requests": service.load, "snapshots": len(service.engine.snapshots)}

    async def root(request: Request) -> Response:
        is_browser = "text/html" in request.headers.get("accept", "")
        response = await page.static_file("index.html") if is_browser else JSONResponse(await health())
        response.headers.add_vary_header("Accept")
        return response

    app = FastAPI(lifespan=lifespan, dependencies=[Depends(guard)], openapi_url=None)
    app.state.service = service
    for api in (openai_api, responses_api, ollama_api, unsupported_api, page):
        app.include_router(api.router, dependencies=[Depends(identify)])
    app.add_api_route("/", root, methods=["GET", "HEAD"])
    app.add_api_route("/health", health, methods=["GET", "HEAD"])
    app.add_api_route("/static/{name}", page.static_file)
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
