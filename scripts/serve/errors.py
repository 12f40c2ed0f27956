"""Refusals, in the error body of whichever protocol was spoken."""

import logging
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse

from ..engine.events import NotFiniteError
from ..engine.schemas import SchemaError

OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}

logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.status, self.field, self.code = status, field, code

    def body(self, request: Request) -> dict[str, Any]:
        if request.scope["path"].startswith("/api/"):
            return {"error": str(self)}
        kind = OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}}


def model_failure(error: Exception) -> ApiError:
    """Logs `error`. Its text could quote another request, so a client is told only its kind."""
    if isinstance(error, SchemaError):  # it proved too complex only once it was being followed
        return ApiError(400, str(error))
    if isinstance(error, NotFiniteError):
        logger.error(error)
        return ApiError(500, str(error))
    logger.error("the model failed", exc_info=error)
    return ApiError(500, f"the model failed with {type(error).__name__}; see the server's log")


async def respond_to_error(request: Request, error: Any) -> JSONResponse:
    """`error` is an ApiError, or Starlette's HTTPException for an unknown path or method."""
    if not isinstance(error, ApiError):
        error = ApiError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
    return JSONResponse(error.body(request), error.status, HEADERS.get(error.status))
