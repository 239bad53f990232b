"""The router's ASGI app: vLLM's inference routes go to a pod, and our own are answered here."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from cluster.config import Config
from cluster.engine.render.renderer import Renderer
from cluster.gateway.access import require_admin, require_client
from cluster.gateway.admin import Admin, catch_up
from cluster.gateway.errors import Refusal
from cluster.gateway.fleet import Fleet
from cluster.gateway.forward import Forwarder
from cluster.gateway.job import read_job
from cluster.gateway.logs import ReadLog, read_own_log
from cluster.gateway.router import Router
from cluster.gateway.routes import OTHER_ROUTES, RENDERED_ROUTES

UNLIMITED_TOKENS = 1 << 62
FIRST_LOAD_S = 300.0


class Gateway:
    def __init__(
        self, config: Config, secret: str, renderer: Renderer | None = None, read_log: ReadLog = read_own_log
    ) -> None:
        self._config, self._secret = config, secret
        self.fleet = Fleet(config, renderer or Renderer(config.placement))
        self._router = Router(self.fleet)
        self._admin = Admin(self.fleet, self._router, read_log)
        self._own_routes = Starlette(
            routes=self._admin.routes(),
            exception_handlers={Refusal: _refuse, HTTPException: _refuse},
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not (scope["path"] in RENDERED_ROUTES or scope["path"] in OTHER_ROUTES):
            return await self._own_routes(scope, receive, send)
        try:
            await self._infer(Request(scope, receive), send)
        except Refusal as refusal:
            await refusal.response(scope["path"])(scope, receive, send)
        except ClientDisconnect:
            pass

    def check_health(self) -> None:
        """Raises whatever ended the background work."""
        if self._background.done():
            self._background.result()

    async def _work(self) -> None:
        async with asyncio.TaskGroup() as group:
            for work in (self.fleet.run(), self._admin.overview.keep_history()):
                group.create_task(work)

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self._forwarder = Forwarder(self._router, self.fleet.claims, self._secret)
        self._admin.http = self._forwarder.http
        self._background = asyncio.create_task(self._work())
        # Serve sends a new router its share at once, so it first learns the pods that there are.
        await catch_up(lambda: self.fleet.mirror.error is None)
        await catch_up(lambda: self.fleet.ready, FIRST_LOAD_S)
        yield
        self._background.cancel()
        await self._forwarder.http.close()
        await self.fleet.redis.aclose()

    async def _infer(self, request: Request, send: Send) -> None:
        pinned = request.headers.get("x-warmpod-pod")
        if request.method != "OPTIONS":  # a browser's preflight carries no key
            (require_admin if pinned else require_client)(self._config, request.headers)
        raw = await request.body()
        answering = asyncio.create_task(self._answer(request, raw, pinned, send))
        leaving = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        with suppress(asyncio.CancelledError):
            await answering

    async def _answer(self, request: Request, raw: bytes, pinned: str | None, send: Send) -> None:
        scope = request.scope
        rendered = scope["path"] in RENDERED_ROUTES and scope["method"] == "POST"
        job = await read_job(self.fleet, scope["path"], raw, rendered)
        if not rendered:  # these answers depend on the pod's context, so they come from one with the largest
            job.prompt_tokens, job.answer_limit = 0, UNLIMITED_TOKENS
        several = len({pod.card.names for pod in self.fleet.ready_pods()}) > 1
        if several and not pinned and (scope["method"], scope["path"]) == ("GET", "/v1/models"):
            return await (await self._list_models())(scope, request.receive, send)
        await self._forwarder.forward(scope, raw, job, pinned, send)

    async def _list_models(self) -> Response:
        cards = sorted((pod.card for pod in self.fleet.ready_pods()), key=lambda card: card.context_tokens)
        models: dict[str, Any] = {}
        for card in {card.names: card for card in cards}.values():
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._forwarder.http.get(f"{card.url}/v1/models", raise_for_status=True) as reply:
                    models |= {model["id"]: model for model in (await reply.json())["data"]}
        return JSONResponse({"object": "list", "data": list(models.values())})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    assert isinstance(error, Refusal)
    return error.response(request.url.path)
