"""The router's ASGI app: vLLM's inference routes go to a pod, and our own are answered here."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from cluster.config import Config
from cluster.engine.messages import DRAIN_PATH, RESET_PATH
from cluster.engine.render.renderer import Renderer
from cluster.gateway.access import require_admin, require_client
from cluster.gateway.errors import Refusal
from cluster.gateway.fleet import TICK_S, Fleet
from cluster.gateway.forward import Forwarder
from cluster.gateway.logs import ReadLog, fetch_log, read_own_log
from cluster.gateway.router import Router
from cluster.gateway.status import Status
from cluster.index.mirror import Pod

# A list of what is allowed, since vLLM also has routes that load adapters, pause the engine or run code.
RENDERED_ROUTES = {
    *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/generative_scoring"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
}
OTHER_ROUTES = {
    *("/v1/models", "/v1/messages/count_tokens", "/tokenize", "/detokenize", "/tokenizer_info"),
    *("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/systemone", "/cohere/v2/chat"),
}
UNLIMITED_TOKENS = 1 << 62
CATCH_UP_S, FIRST_LOAD_S = 2.0, 300.0


class Gateway:
    def __init__(
        self, config: Config, secret: str, renderer: Renderer | None = None, read_log: ReadLog = read_own_log
    ) -> None:
        self._config, self._secret, self._read_log = config, secret, read_log
        self.fleet = Fleet(config, renderer or Renderer())
        self._router, self._status = Router(self.fleet), Status(self.fleet)
        self._own_routes = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/warmpod/status", self._read_status),
                Route("/warmpod/pods/{id}/log", self._log),
                Route("/warmpod/pods/{id}/reset", self._reset, methods=["POST"]),
                Route("/warmpod/pods/{id}/drain", self._drain, methods=["POST"]),
            ],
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

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self._forwarder = Forwarder(self._router, self.fleet.claims, self._secret)
        self._background = asyncio.create_task(self.fleet.run())
        # Serve sends a new router its share at once, so it first learns the pods that there are.
        await _catch_up(lambda: self.fleet.mirror.error is None)
        await _catch_up(lambda: self.fleet.ready, FIRST_LOAD_S)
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
        job = await self._router.read(scope["path"], raw, rendered)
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

    async def _health(self, request: Request) -> Response:
        serving = any(map(self.fleet.has_tried, self.fleet.ready_pods()))
        return JSONResponse({"serving": serving}, 200 if serving else 503)

    async def _read_status(self, request: Request) -> Response:
        require_admin(self._config, request.headers)
        return JSONResponse(await self._status.read())

    async def _log(self, request: Request) -> Response:
        require_admin(self._config, request.headers)
        offset = request.query_params.get("offset", "0")
        if not (offset.isdecimal() and len(offset) < 18):
            raise Refusal(400, "offset must be a number of bytes.")
        part = await fetch_log(self.fleet, self._read_log, request.path_params["id"], int(offset))
        return Response(part, media_type="text/plain", headers={"x-content-type-options": "nosniff"})

    async def _ask_pod(self, request: Request, path: str) -> tuple[Pod, Any]:
        require_admin(self._config, request.headers)
        pod = self.fleet.mirror.pods.get(request.path_params["id"])
        if pod is None:
            raise Refusal(404, f"No pod has the id {request.path_params['id']}.")
        try:
            async with self._forwarder.http.post(pod.card.url + path, raise_for_status=True) as reply:
                return pod, await reply.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Refusal(502, f"Pod {pod.card.id} did not answer.") from error

    async def _reset(self, request: Request) -> Response:
        pod, outcome = await self._ask_pod(request, RESET_PATH)
        if not outcome["done"]:
            raise Refusal(409, f"Pod {pod.card.id} is running or storing requests, which hold cache blocks.")
        await _catch_up(lambda: pod.latest.number >= outcome["update"])
        return JSONResponse({"id": pod.card.id, "reset": True})

    async def _drain(self, request: Request) -> Response:
        pod, _ = await self._ask_pod(request, DRAIN_PATH)
        await _catch_up(lambda: pod.card.state == "draining")
        return JSONResponse({"id": pod.card.id, "state": "draining"})


async def _catch_up(mirrored: Callable[[], bool], timeout_s: float = CATCH_UP_S) -> None:
    """So that the caller's next request sees what this one did."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not mirrored():
                await asyncio.sleep(TICK_S / 10)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    assert isinstance(error, Refusal)
    return error.response(request.url.path)
