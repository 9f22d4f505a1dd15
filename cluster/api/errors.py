"""Every failure in OpenAI's shape."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from omnistage.cluster.api.replies import Failure
from omnistage.stages.errors import InputError, OverloadedError, StageError, UnavailableError, quoted

log = logging.getLogger(__name__)
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_UNION_MEMBER = re.compile(r"^(str|bytes|constrained-\w+)$|^(list|literal|function-\w+|tagged-union)\[")


class ApiError(HTTPException):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(status, message)
        self.param = param
        self.code = code

    def body(self) -> Failure:
        kind = _TYPES.get(self.status_code, "server_error" if self.status_code >= 500 else "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = dict(self.headers or {})
        if self.status_code in (429, 503):
            headers.setdefault("Retry-After", "1")
        if self.status_code == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return JSONResponse(self.body(), self.status_code, headers)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            converted = ApiError(error.detail, status=error.status_code)
            converted.headers = error.headers
            return converted
        case RequestValidationError():
            return _invalid(error.errors())
        case InputError():
            return ApiError(str(error), error.param, code=error.code)
        case OverloadedError():
            return ApiError(str(error), status=429, code=error.code)
        case StageError():
            return ApiError(str(error), status=503 if isinstance(error, UnavailableError) else 500, code=error.code)
    log.error("a request failed", exc_info=error)
    return ApiError("the server failed; its log has the cause", status=500)


def validated[Model: BaseModel](model: type[Model], value: Any, *where: str) -> Model:
    """For what does not come as a request's body."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _invalid([each | {"loc": ("body", *where, *each["loc"])} for each in error.errors()]) from None


def _invalid(complaints: Sequence[Any]) -> ApiError:
    # Of a union's complaints, the deepest comes from the member that the client meant.
    complaint = max(complaints, key=lambda each: (len(each["loc"]), each["type"] == "extra_forbidden"))
    path = [str(part)[:80] for part in complaint["loc"][1:]]
    # Pydantic also lists the union members that it went through.
    path = [part for at, part in enumerate(path) if not _UNION_MEMBER.search(part) and path[at - 1 : at] != [part]]
    param = ".".join(path) or None
    if complaint["type"] == "extra_forbidden":
        return ApiError(f"{param} is not supported", param)
    if complaint["type"] == "missing":
        return ApiError(f"{param or 'a body'} is required", param)
    message = complaint["msg"].removeprefix("Value error, ")[:300]
    return ApiError(f"{param or 'the body'}: {message}, found {quoted(complaint['input'])}", param)
