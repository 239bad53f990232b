"""The router's ASGI app. It builds the parts, and gives inference routes to the handler and the rest to our own."""

import asyncio
import secrets
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from random import Random

import aiohttp
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from cluster.config.settings import Config
from cluster.index import leases
from cluster.index.mirror import Mirror
from cluster.index.redis_support import RedisWatch
from cluster.index.schema import Names
from cluster.protocol.pod_api import SECRET_HEADER
from cluster.router.admin.endpoints import AdminEndpoints, catch_up
from cluster.router.admin.explain import Explainer
from cluster.router.admin.models import list_models
from cluster.router.admin.overview import Overview
from cluster.router.admin.pod_logs import PodLogs, ReadLog, read_own_log
from cluster.router.admin.status import Status
from cluster.router.admission import AdmissionQueues
from cluster.router.checks.access import Access
from cluster.router.checks.reader import RequestReader
from cluster.router.checks.routes import OTHER_ROUTES, RENDERED_ROUTES
from cluster.router.checks.uploads import Uploads
from cluster.router.discovery import FindPods, find_without_redis
from cluster.router.handler import Handler
from cluster.router.inflight import InflightRequests
from cluster.router.live_fleet import LiveFleet
from cluster.router.pod_watch import PodWatch
from cluster.router.recorder import Recorder
from cluster.router.refusal import Refusal
from cluster.router.response_ids import STORED_PATH, ResponseIds
from cluster.router.retries import Retries
from cluster.router.router_lease import TICK_S, RouterLease
from cluster.router.sender import Sender
from cluster.router.tokenize.renderer import Renderer
from cluster.router.tokenize.tokenizer_loader import TokenizerLoader
from cluster.routing.plan import Planner

FIRST_LOAD_S = 300.0


class RouterApp:
    """Its parts are built when the server starts, since they need the event loop."""

    def __init__(
        self,
        config: Config,
        secret: str,
        renderer: Renderer | None = None,
        read_log: ReadLog = read_own_log,
        find_pods: FindPods | None = None,
    ) -> None:
        self._config, self._secret, self._read_log, self._find_pods = config, secret, read_log, find_pods
        self._renderer = renderer or Renderer(config.placement)
        self._access = Access(config)
        refusals = dict.fromkeys([Refusal, HTTPException], _refuse)
        self._own_routes = Starlette(exception_handlers=refusals, lifespan=self._lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["type"] == "http" else ""
        if not (path in RENDERED_ROUTES or path in OTHER_ROUTES or STORED_PATH.fullmatch(path)):
            return await self._own_routes(scope, receive, send)
        client = Request(scope, receive)
        try:
            if path == "/v1/models" and self._must_merge_models(client):
                self._access.require_client(client.headers)
                listing = await list_models(self._http, [pod.info for pod in self.fleet.ready_pods()])
                return await JSONResponse(listing)(scope, receive, send)
            await self.handler.handle(client, send)
        except Refusal as refusal:
            self.lease.refused[refusal.status] += 1
            traceback.clear_frames(refusal.__traceback__)  # they hold the body, in a cycle through a task or future
            await refusal.response(path)(scope, receive, send)
        except ClientDisconnect:
            pass

    def check_health(self) -> None:
        """Raises whatever ended the background work."""
        if self._background.done():
            self._background.result()

    def _must_merge_models(self, client: Request) -> bool:
        if client.method != "GET" or client.headers.get("x-warmpod-pod"):
            return False
        return len({pod.info.names for pod in self.fleet.ready_pods()}) > 1

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self._build()
        self._background = asyncio.create_task(self._work())
        # Serve sends a new router its share at once, so it first learns the pods that there are.
        await catch_up(lambda: self._mirror.error is None)
        await catch_up(lambda: self._tokenizers.tried_all, FIRST_LOAD_S)
        yield
        self._background.cancel()
        await self._http.close()
        await self.redis.aclose()

    def _build(self) -> None:
        config, renderer, access = self._config, self._renderer, self._access
        assert config.redis
        self.redis, self.names = leases.connect(config.redis), Names(config.name)
        self._http = _session_to_pods(self._secret)

        # What this router knows of the fleet.
        self._inflight = InflightRequests(router_id=secrets.token_hex(4))
        self._mirror = Mirror(self.redis, self.names, self._inflight.announce)
        self._mirror.on_images = renderer.learn_images
        self._store_mirror = Mirror(self.redis, self.names.of_store, self._inflight.announce)
        self.watch = PodWatch(self._mirror, self._http)
        self._tokenizers = TokenizerLoader(renderer, self._mirror)
        mirrors = self._mirror, self._store_mirror
        self.fleet = LiveFleet(config, *mirrors, self._inflight, self.watch, self._tokenizers.predicts)

        # The path of a request.
        response_ids = ResponseIds(self._secret, bool(config.stored_responses))
        reader = RequestReader(
            config.limits, access, Uploads(config.limits), response_ids, renderer, self.fleet.ready_for
        )
        queues = AdmissionQueues(config, self.fleet)
        planner = Planner(self.fleet, config.placement, config.short_first, Random(), split_tokens=config.split_tokens)
        sender = Sender(self._http, self._inflight, self.watch, response_ids)
        retries = Retries(self.fleet.count_healthy)
        recorder = Recorder(config.record) if config.record else None
        self.handler = Handler(reader, queues, self.fleet, planner, sender, retries, recorder, config.resume_streams)

        # What operators see.
        self._redis_watch = RedisWatch([config.redis, *config.store_urls])
        self.lease = RouterLease(
            *mirrors, self._inflight, queues, renderer, self._tokenizers, self.watch, recorder, self._redis_watch
        )
        status = Status(config, self.redis, self.names, self.fleet, self.lease)
        self._overview = Overview(config, self.redis, self.names, self._mirror, status)
        explainer = Explainer(config, reader, self.fleet, planner)
        logs = PodLogs(config.log_dir, self.redis, self.names, self._mirror, self._read_log)
        endpoints = AdminEndpoints(
            access, self._http, self._mirror, self._tokenizers, status, self._overview, explainer, logs
        )
        self._own_routes.routes.extend(endpoints.routes())

    async def _work(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._mirror.run())
            tasks.create_task(self.watch.run())
            tasks.create_task(self._redis_watch.run())
            tasks.create_task(self._tokenizers.run())
            tasks.create_task(self.lease.keep(self.redis, self.names))
            tasks.create_task(self._overview.keep_history())
            tasks.create_task(self._tidy())
            if self._find_pods:
                tasks.create_task(find_without_redis(self._mirror, self._http, self._find_pods))
            if self._config.store:
                tasks.create_task(self._store_mirror.run())

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._inflight.expire()
            self.handler.queues.admit_waiting()  # pods may have come


def _session_to_pods(secret: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={SECRET_HEADER: secret},
        timeout=aiohttp.ClientTimeout(sock_connect=5),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("accept-encoding", "content-type", "user-agent"),
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    assert isinstance(error, Refusal)
    return error.response(request.url.path)
