"""The chat page's files, and the two calls that it needs beside chat completions. The browser keeps the chats."""

from functools import partial
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from ..common.files import LARGEST_DOCUMENT, parse_document
from .errors import ApiError
from .run import Admitted
from .service import Served

STATIC = {file.name: file for file in files(__package__).joinpath("static").iterdir()}
# Not `mimetypes`, which on Windows takes whatever the registry says.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    # The browser loads nothing from elsewhere, and refuses to parse any string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

router = APIRouter(prefix="/page")


async def static_file(name: str) -> Response:
    if name not in STATIC:
        raise ApiError(404, f"the page has no file {name}")
    return Response(STATIC[name].read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES.get(Path(name).suffix))


@router.get("/model")
async def describe_model(service: Served) -> dict[str, Any]:
    return {
        "name": service.name,
        "archive_tokens": service.model.config.archive_tokens,
        "sees_pictures": service.processor is not None,
        "largest_file": LARGEST_DOCUMENT,
    }


@router.post("/documents")
async def read_upload(request: Request, run: Admitted) -> dict[str, Any]:
    """The body is a file, and `?name=` its name."""
    return await run.take_body(partial(_in_sections, request.query_params.get("name") or "the file"), LARGEST_DOCUMENT)


def _in_sections(name: str, data: bytearray) -> dict[str, Any]:
    """Cut up, since JavaScript would count offsets in other units."""
    try:
        document = parse_document(name, bytes(data))
    except ValueError as error:
        raise ApiError(400, str(error)) from None
    if not document.text.strip():
        raise ApiError(400, f"{name} has no text in it")
    edges = sorted({0, *(start for start, _ in document.labels), len(document.text)})
    labels = dict(document.labels)
    sections = [{"label": labels.get(start), "text": document.text[start:end]} for start, end in pairwise(edges)]
    return {"sections": sections, "first_line": document.first_line, "warning": document.warning}
