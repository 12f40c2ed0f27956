"""Assembles the web application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse

from . import Access, ollama_api, openai_api, page, responses_api, unsupported_api
from .connection import server_for
from .guards import guarded_app, key_number
from .service import Service


def make_app(service: Service, access: Access) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.worker:
            yield

    async def identify(request: Request) -> None:
        request.state.owner = key_number(request, access.api_keys) if access.api_keys else 0

    async def health() -> dict[str, object]:
        return {"status": "ok", "requests": service.load, "snapshots": len(service.engine.snapshots)}

    async def root(request: Request) -> Response:
        is_browser = "text/html" in request.headers.get("accept", "")
        response = await page.static_file("index.html") if is_browser else JSONResponse(await health())
        response.headers.add_vary_header("Accept")
        return response

    app = guarded_app(access, lifespan=lifespan)
    app.state.service = service
    for api in (openai_api, responses_api, ollama_api, unsupported_api, page):
        app.include_router(api.router, dependencies=[Depends(identify)])
    app.add_api_route("/", root, methods=["GET", "HEAD"])
    app.add_api_route("/health", health, methods=["GET", "HEAD"])
    app.add_api_route("/static/{name}", page.static_file)
    return app


def make_server(service: Service, access: Access) -> uvicorn.Server:
    return server_for(make_app(service, access), service.limits)
