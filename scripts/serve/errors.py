"""Refusals, in the error body of whichever protocol was spoken."""

from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse

OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.status, self.field, self.code = status, field, code

    def body(self, request: Request) -> dict[str, Any]:
        if request.scope["path"].startswith("/api/"):
            return {"error": str(self)}
        kind = OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}}


async def respond_to_error(request: Request, error: Any) -> JSONResponse:
    """`error` is an ApiError, or Starlette's HTTPException for an unknown path or method."""
    if not isinstance(error, ApiError):
        error = ApiError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
    return JSONResponse(error.body(request), error.status, HEADERS.get(error.status))
