"""The router's own routes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from cluster.admin import dashboard
from cluster.admin.cache_commands import CacheCommands
from cluster.admin.explain import Explainer
from cluster.admin.fleet_commands import FleetCommands
from cluster.admin.joining import Joining
from cluster.admin.metrics import metrics
from cluster.admin.overview import HOUR_S, Choice, Overview
from cluster.admin.pod_logs import PodLogs
from cluster.admin.status import Status
from cluster.config.vllm_releases import release_of
from cluster.errors import WarmpodError
from cluster.index.mirror import Mirror, MirroredPod
from cluster.pod.supervisor.log_files import OFFSET_HEADER
from cluster.protocol.pod_api import DRAIN_PATH, RESET_PATH
from cluster.protocol.ranks import whole_id
from cluster.protocol.tenancy import tenant_name
from cluster.router.checks.access import Access
from cluster.router.records.ledger import parse_days
from cluster.router.records.usage import Usage
from cluster.router.refusal import NO_POD, Refusal
from cluster.router.tokenize.tokenizer_loader import TokenizerLoader

CATCH_UP_S = 2.0
POLL_S = 0.005
POD_S = 60.0


@dataclass
class AdminEndpoints:
    access: Access
    http: aiohttp.ClientSession
    mirror: Mirror
    tokenizers: TokenizerLoader
    status: Status
    overview: Overview
    explainer: Explainer
    logs: PodLogs
    cache: CacheCommands
    fleet: FleetCommands
    joining: Joining
    usage: Usage

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/health", self._health),
            Route("/ping", self._health, methods=["GET", "POST"]),
            Route("/version", self._version),
            *dashboard.routes(),
            self._for_viewer("/metrics", self._metrics),
            self._for_viewer("/warmpod/status", self._read_status),
            self._for_viewer("/warmpod/overview", self._overview),
            Route("/warmpod/usage", self._usage),
            self._command("/warmpod/explain", self.explainer.explain),
            self._command("/warmpod/warm", self.cache.warm),
            self._command("/warmpod/pins/{id}/unpin", self.cache.unpin),
            self._command("/warmpod/purge", self.cache.purge),
            self._command("/warmpod/scale", self.fleet.scale),
            self._command("/warmpod/join", self.joining.join),
            self._command("/warmpod/reload", self.fleet.reload),
            self._command("/warmpod/pods/{id}/cordon", self.fleet.cordon),
            self._command("/warmpod/pods/{id}/uncordon", self.fleet.uncordon),
            self._for_admin("GET", "/warmpod/pods/{id}/log", self._log),
            self._for_admin("POST", "/warmpod/pods/{id}/reset", self._reset),
            self._for_admin("POST", "/warmpod/pods/{id}/drain", self._drain),
        ]

    def _for_admin(self, method: str, path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> Route:
        async def checked(request: Request) -> Response:
            self.access.require_admin(request.headers)
            return await endpoint(request)

        return Route(path, checked, methods=[method])

    def _for_viewer(self, path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> Route:
        async def checked(request: Request) -> Response:
            self.access.require_viewer(request.headers)
            return await endpoint(request)

        return Route(path, checked, methods=["GET"])

    def _command(self, path: str, command: Callable[[Request], Awaitable[dict[str, Any]]]) -> Route:
        async def as_json(request: Request) -> Response:
            return JSONResponse(await command(request))

        return self._for_admin("POST", path, as_json)

    async def _health(self, request: Request) -> Response:
        serving = self.tokenizers.tried_any
        return JSONResponse({"serving": serving}, 200 if serving else 503)

    async def _version(self, request: Request) -> Response:
        """That of the pods' oldest vLLM, since a client may meet any pod. Every key can read it."""
        self._whose_figures(request)
        versions = [info.vllm_version for info in self.mirror.ready_infos()]
        if not versions:
            raise Refusal(503, NO_POD)
        return JSONResponse({"version": min(versions, key=lambda version: release_of(version) or (0, 0))})

    async def _read_status(self, request: Request) -> Response:
        return JSONResponse(await self.status.read())

    async def _overview(self, request: Request) -> Response:
        query = request.query_params
        choice = Choice(min(_number(request, "window"), HOUR_S), query.get("pod", ""), query.get("request", ""))
        choice.only_errors = bool(_number(request, "errors"))
        return JSONResponse(await self.overview.read(choice))

    async def _usage(self, request: Request) -> Response:
        tenant = self._whose_figures(request)
        try:
            days = parse_days(request.query_params.get("from"), request.query_params.get("to"))
        except WarmpodError as error:
            raise Refusal(400, str(error)) from error
        try:
            return JSONResponse(await self.usage.rows(days, tenant))
        except WarmpodError as error:
            raise Refusal(503, str(error)) from error

    def _whose_figures(self, request: Request) -> str | None:
        """It requires any valid key. None stands for all tenants."""
        try:
            self.access.require_viewer(request.headers)
        except Refusal:
            return tenant_name(self.access.require_client(request.headers))
        return None

    async def _metrics(self, request: Request) -> Response:
        status = await self.status.read()
        infos = [pod.info for pod in self.mirror.pods.values()]
        text = await metrics(self.http, infos, status, self.status.totals.counters)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _log(self, request: Request) -> Response:
        self.joining.require_supervisor(request.path_params["id"], "Its log is where its own supervisor keeps it.")
        part = await self.logs.fetch(request.path_params["id"], _number(request, "offset"))
        headers = {"x-content-type-options": "nosniff", OFFSET_HEADER: str(part.offset)}
        return Response(part.data, media_type="text/plain", headers=headers)

    def _find(self, pod_id: str) -> list[MirroredPod]:
        if ranks := self.mirror.find(pod_id):
            return ranks
        raise Refusal(404, f"No pod has the id {pod_id}.")

    async def _ask_pod(self, pod: MirroredPod, path: str) -> Any:
        try:
            async with (
                asyncio.timeout(POD_S),
                self.http.post(pod.info.url + path, raise_for_status=True) as reply,
            ):
                return await reply.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Refusal(502, f"Pod {pod.info.id} did not answer.") from error

    async def _reset(self, request: Request) -> Response:
        if "tenant" in request.query_params:
            raise Refusal(400, "A reset clears every tenant's blocks. For one tenant, use /warmpod/purge?tenant=NAME.")
        pod_id = request.path_params["id"]
        for rank in self._find(pod_id):
            await self._reset_rank(rank)
        return JSONResponse({"id": pod_id, "reset": True})

    async def _reset_rank(self, pod: MirroredPod) -> None:
        outcome = await self._ask_pod(pod, RESET_PATH)
        if not outcome["done"]:
            raise Refusal(409, f"Pod {pod.info.id} is running or storing requests, which hold cache blocks.")
        await catch_up(lambda: pod.latest.number >= outcome["update"])

    async def _drain(self, request: Request) -> Response:
        """Any rank drains its whole pod."""
        pod_id = request.path_params["id"]
        self.joining.require_supervisor(pod_id, "Stop it with SIGTERM: it then drains, and hands its cache over.")
        asked, *_ = self._find(pod_id)
        ranks = self._find(whole_id(asked.info))
        await self._ask_pod(asked, DRAIN_PATH)
        await catch_up(lambda: all(rank.info.state == "draining" for rank in ranks))
        return JSONResponse({"id": pod_id, "state": "draining"})


async def catch_up(mirrored: Callable[[], bool], timeout_s: float = CATCH_UP_S) -> None:
    """So that the caller's next request sees what this one did."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not mirrored():
                await asyncio.sleep(POLL_S)


def _number(request: Request, name: str) -> int:
    text = request.query_params.get(name, "0")
    if not (text.isdecimal() and len(text) < 16):
        raise Refusal(400, f"{name} must be a whole number.")
    return int(text)
