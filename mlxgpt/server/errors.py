"""Failures in the shape that OpenAI's clients expect."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from mlxgpt.errors import InputError, MlxgptError
from mlxgpt.infer.worker import Busy


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, f"{error.detail}. The API is under /v1.")
        if isinstance(error, Busy):
            return cls(429, str(error), code="rate_limit_exceeded")
        if isinstance(error, MlxgptError):
            return cls(400 if isinstance(error, InputError) else 500, str(error))
        logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
        return cls(500, "The server failed; its log has the details.")

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))
