"""What stands in front of vLLM's API app: it admits only routers, and applies their hints."""

import hmac
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from msgspec import json
from msgspec.structs import replace
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.engine.messages import (
    DRAIN_PATH,
    GAUGES_PATH,
    HINTS_HEADER,
    NO_RESTORE,
    RESET_PATH,
    SECRET_HEADER,
    WISHES,
    Hints,
)
from cluster.engine.server.ledger import Ledger, Visit

_visit: ContextVar[Visit | None] = ContextVar("visit", default=None)


class Front:
    def __init__(self, app: ASGIApp, engine: Any, ledger: Ledger, secret: str, read_reports: Callable[[], None]):
        self._app, self._engine, self._ledger, self._read_reports = app, engine, ledger, read_reports
        self._secret = secret.encode()
        # Every route reaches the engine through this one call, with its parameters final.
        self._add_request = engine.engine_core.add_request_async
        engine.engine_core.add_request_async = self._submit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if not hmac.compare_digest(headers.get(SECRET_HEADER, "").encode(), self._secret):
            return await JSONResponse({"error": "This port is for warmpod's routers."}, 401)(scope, receive, send)
        if scope["path"] in (RESET_PATH, DRAIN_PATH):
            done = await self._engine.reset_prefix_cache() if scope["path"] == RESET_PATH else self.drain()
            self._read_reports()
            return await JSONResponse({"done": done, "update": self._ledger.publisher.wake()})(scope, receive, send)
        if scope["path"] == GAUGES_PATH:
            return await JSONResponse(self._ledger.gauges())(scope, receive, send)
        if HINTS_HEADER not in headers:
            return await self._app(scope, receive, send)
        visit = self._ledger.open(json.decode(headers[HINTS_HEADER], type=Hints))
        token = _visit.set(visit)
        try:
            await self._app(scope, receive, send)
        finally:
            _visit.reset(token)
            self._read_reports()  # an answer can overtake the report of its own prefill
            self._ledger.close(visit)

    def drain(self) -> bool:
        publisher = self._ledger.publisher
        publisher.card = replace(publisher.card, state="draining")
        publisher.wake()
        return True

    async def _submit(self, request: Any) -> None:
        if visit := _visit.get():
            if visit.hints.skip_reading:
                request.params.skip_reading_prefix_cache = True
            ours = {WISHES: json.encode(visit.hints.wishes).decode()} | (
                {} if visit.hints.restore else {NO_RESTORE: ""}
            )
            request.trace_headers = {**(request.trace_headers or {}), **ours}
            reads_cache = not request.params.skip_reading_prefix_cache
            self._ledger.submit(visit, request.external_req_id, request.request_id, reads_cache)
        await self._add_request(request)
