"""The parts of both protocols that Norn does not have, so that a client is told why and not only "Not Found"."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter

from .errors import ApiError
from .responses_body import NOT_STORED

REFUSALS = {
    "Norn makes no embeddings; use another server for them, or send the whole document, which Norn searches itself": [
        "/v1/embeddings",
        "/api/embed",
        "/api/embeddings",
    ],
    "Norn writes only text": ["/v1/audio/{rest:path}", "/v1/images/{rest:path}", "/v1/videos{rest:path}"],
    "Norn has no model for moderation or reranking": ["/v1/moderations", "/v1/rerank"],
    "this server stores no files; send a file in a message, as a file part": [
        "/v1/files{rest:path}",
        "/v1/uploads{rest:path}",
        "/v1/vector_stores{rest:path}",
    ],
    NOT_STORED: ["/v1/responses/{rest:path}", "/v1/conversations{rest:path}"],
    "this server keeps no jobs; send requests at once to batch them, and use `norn train` to train": [
        "/v1/batches{rest:path}",
        "/v1/fine_tuning/{rest:path}",
    ],
    "this server has the one model that `norn serve` was given; `norn convert` makes others": [
        "/api/pull",
        "/api/push",
        "/api/create",
        "/api/copy",
        "/api/delete",
        "/api/blobs/{rest:path}",
    ],
}


def _refusing(reason: str) -> Callable[[], Awaitable[None]]:
    async def refuse() -> None:
        raise ApiError(400, reason, code="unsupported")  # clients would retry a 501

    return refuse


router = APIRouter()
for reason, paths in REFUSALS.items():
    for path in paths:
        router.add_api_route(path, _refusing(reason), methods=["GET", "POST", "DELETE"])
