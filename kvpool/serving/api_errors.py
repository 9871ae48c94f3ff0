"""Errors in the form of OpenAI's API."""

from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from hixl.errors import AbortedError, HixlError, QueueFullError, UsageError

_MAX_PROBLEMS = 5
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class ApiError(Exception):
    """`param` is the field of the request that is wrong."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    def body(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        else:
            kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}
        }


EXPECTED_ERRORS = ApiError, HTTPException, ValidationError, HixlError


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case ValidationError():
            problems = error.errors()[:_MAX_PROBLEMS]
            texts = (
                ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"]]))
                for each in problems
            )
            return ApiError(400, "; ".join(texts), next(map(str, problems[0]["loc"]), None))
        case QueueFullError():
            return ApiError(429, str(error))
        case UsageError():
            return ApiError(400, str(error))
        case AbortedError():
            return ApiError(503, "the server is shutting down")
    return ApiError(500, str(error))


async def error_response(_: Any, error: Exception) -> JSONResponse:
    known = as_api_error(error)
    return JSONResponse(known.body(), known.status, _HEADERS.get(known.status))
