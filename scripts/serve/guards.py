"""Decides who may call the server."""

import secrets
import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from . import Access
from .errors import ApiError, respond_to_error

LOCAL_DOMAINS = (".localhost", ".local", ".internal")  # that nobody can register; Docker's host has a name in the last


def guarded_app(access: Access, **options: Any) -> FastAPI:
    """An app with no routes yet, which checks where each request comes from and words its refusals."""

    async def guard(request: Request) -> None:
        _check_source(request, access)

    app = FastAPI(dependencies=[Depends(guard)], openapi_url=None, **options)
    app.add_exception_handler(ApiError, respond_to_error)
    app.add_exception_handler(HTTPException, respond_to_error)
    app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app


def _check_source(request: Request, access: Access) -> None:
    """A web page can reach loopback through the browser: under its own Origin, or under a name it has rebound."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if access.loopback and not _is_local(host):
        raise ApiError(403, "the Host header must be a local name or address, such as localhost")
    if origin not in (None, f"http://{host}", f"https://{host}", *access.origins):
        raise ApiError(403, "this Origin is not allowed; start the server with --allow-origin to allow it")


def key_number(request: Request, keys: tuple[str, ...]) -> int:
    scheme, _, sent = request.headers.get("authorization", "").partition(" ")
    matches = [secrets.compare_digest(sent.encode("latin-1"), key.encode()) for key in keys]
    if scheme.lower() != "bearer" or not any(matches):
        raise ApiError(401, "send the API key as 'Authorization: Bearer KEY'", code="invalid_api_key")
    return matches.index(True)


def _is_local(host: str) -> bool:
    """As Ollama has it."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        is_named = name in ("localhost", socket.gethostname().lower()) or name.endswith(LOCAL_DOMAINS)
        return is_named or ip_address(name).is_private
    return False
