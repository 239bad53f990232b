"""The router's own refusals, in the format of the API that was called."""

from starlette.responses import JSONResponse

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "invalid_request_error",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self, path: str) -> JSONResponse:
        error = {"message": str(self), "type": _TYPES.get(self.status, "api_error")}
        if path.startswith("/v1/messages"):
            return JSONResponse({"type": "error", "error": error}, self.status)
        return JSONResponse({"error": error | {"param": None, "code": self.status}}, self.status)
