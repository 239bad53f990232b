"""The router's own refusals, in the format of the API that was called."""

import json
from math import ceil
from typing import Any

from starlette.responses import Response

RETRY_AFTER_S = 2
NO_POD = "No pod can take the request now. `warmpod status` says why."
_TYPES = {
    **dict.fromkeys([400, 405, 409, 415, 426], "invalid_request_error"),
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_RESPONSES_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, retry: bool = True, retry_after_s: float = RETRY_AFTER_S) -> None:
        super().__init__(message)
        self.status = status
        self.for_client = message  # unlike the message, it is not logged, so it may quote the prompt
        self._retry = retry
        self._retry_after_s = retry_after_s

    def response(self, path: str) -> Response:
        headers = {}
        if self.status in (429, 503):
            headers["retry-after"] = str(ceil(self._retry_after_s))
            headers["retry-after-ms"] = str(ceil(1000 * self._retry_after_s))
        if not self._retry:
            headers = {"x-should-retry": "false"}  # the OpenAI and Anthropic clients obey it
        return Response(json.dumps(self._body(path)), self.status, headers, "application/json")

    def event(self, path: str) -> bytes:
        """The last of a stream that cannot go on."""
        body = self._body(path)
        if path.startswith("/v1/responses"):
            body |= {
                "type": "error",
                "code": _RESPONSES_CODES.get(self.status, "server_error"),
                "message": self.for_client,
                "param": None,
                "sequence_number": -1,
            }
        return f"{'event: error' if 'type' in body else ''}\ndata: {json.dumps(body)}\n\n".lstrip().encode()

    def _body(self, path: str) -> dict[str, Any]:
        error = {"message": self.for_client, "type": _TYPES.get(self.status, "api_error")}
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": error}
        return {"error": error | {"param": None, "code": self.status}}
