"""One error body that OpenAI's clients and SGLang's both understand."""

import json
from typing import Any

from starlette.responses import Response

from engine.errors import RequestError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "deadline_exceeded",
    409: "superseded",
    500: "server_error",
    503: "service_unavailable",
}
# OpenAI's clients retry 408 and 409 unless told not to, and by then a frame is staler still.
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"X-Should-Retry": "false"},
    409: {"X-Should-Retry": "false"},
    503: {"Retry-After": "1"},
}


def describe(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    fields = {"message": error.cause, "type": kind, "param": error.field, "code": error.status}
    return {"error": fields | {"retryable": error.status == 503}, "object": "error", **fields}


def error_response(error: RequestError) -> Response:
    return Response(json.dumps(describe(error)), error.status, _HEADERS.get(error.status), "application/json")
