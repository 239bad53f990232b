"""The router's ASGI app. It builds the parts, and gives inference routes to the gate and the rest to our own."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from random import Random

from redis import RedisError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.admin.cache_commands import CacheCommands
from cluster.admin.changes import Changes
from cluster.admin.endpoints import AdminEndpoints, catch_up
from cluster.admin.explain import Explainer
from cluster.admin.fleet_commands import FleetCommands
from cluster.admin.joining import Joining
from cluster.admin.overview import Overview
from cluster.admin.pod_logs import PodLogs, ReadLog, read_own_log
from cluster.admin.status import Status
from cluster.admin.warming import Warmer
from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.index.accounts import Accounts
from cluster.index.control_state import ControlCopy
from cluster.index.mirror import Mirror
from cluster.index.redis_support import RedisWatch
from cluster.index.schema import REDIS_AWAY, Names
from cluster.index.waking import wait_at_most
from cluster.protocol.pod_client import pod_client
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.ranks import whole_id
from cluster.router.admission import AdmissionQueues
from cluster.router.checks.access import Access
from cluster.router.checks.reader import RequestReader
from cluster.router.checks.uploads import Uploads
from cluster.router.control_sync import ControlSync
from cluster.router.discovery import Discovery, FindPods
from cluster.router.gate import Gate, is_inference_route
from cluster.router.handler import Handler
from cluster.router.inflight import InflightRequests
from cluster.router.live_fleet import LiveFleet
from cluster.router.pod_counts import PodCounts
from cluster.router.pod_watch import PodWatch
from cluster.router.records.carry_over import carry_over
from cluster.router.records.journal import Journal
from cluster.router.records.late_summaries import LateSummaries
from cluster.router.records.ledger import ledger_path
from cluster.router.records.recorder import Recorder
from cluster.router.records.shared_records import SharedRecords
from cluster.router.records.spans import Spans
from cluster.router.records.usage import OpenLedger, Usage, in_this_process
from cluster.router.refusal import Refusal
from cluster.router.response_ids import ResponseIds
from cluster.router.retries import Retries
from cluster.router.router_count import RouterCount
from cluster.router.router_lease import RouterLease
from cluster.router.runtime import Runtime
from cluster.router.sender import Sender
from cluster.router.streams.handoff import StreamPaths
from cluster.router.tenant_limits import TenantLimits
from cluster.router.tokenize.renderer import Renderer
from cluster.router.tokenize.tokenizer_loader import TokenizerLoader
from cluster.routing.plan import Planner

FIRST_LOAD_S = 300.0
TIDY_EVERY_S = 0.25


class RouterApp:
    """Its parts are built when the server starts, since they need the event loop."""

    def __init__(
        self,
        config: Config,
        secret: str,
        runtime: Runtime,
        renderer: Renderer | None = None,
        read_log: ReadLog = read_own_log,
        find_pods: FindPods = list,
        behind_our_proxy: bool = False,
        open_ledger: OpenLedger = in_this_process,
    ) -> None:
        self._config = config
        self._secret = secret
        self._runtime = runtime
        self._read_log = read_log
        self._find_pods = find_pods
        self._behind_our_proxy = behind_our_proxy
        self._call_ledger = open_ledger(ledger_path(config.state_dir, config.name))
        self._renderer = renderer or Renderer(config.placement)
        refusals = dict.fromkeys([Refusal, HTTPException, WarmpodError, RedisError], _refuse)
        self._own_routes = Starlette(exception_handlers=refusals, lifespan=self._lifespan)
        self._lost_pods: asyncio.Queue[PodInfo] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await _refuse_upgrade(scope, receive, send)
        # vLLM redirects a path with a trailing slash, but many clients do not follow that with a POST.
        if scope["type"] == "http" and is_inference_route(path := scope["path"].rstrip("/")):
            return await self._gate({**scope, "path": path}, receive, send)
        await self._own_routes(scope, receive, send)

    def check_health(self) -> None:
        """Raises whatever ended the background work."""
        if self._background.done():
            self._background.result()

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self._build_view()
        self._build_request_path()
        self._build_for_operators()
        await self._control_sync.start()
        await self._routers.read()
        self._background = asyncio.create_task(self._work())
        # Serve sends a new router its share at once, so it first learns the pods that there are.
        await catch_up(lambda: self._mirror.error is None)
        await catch_up(self._should_take_requests, FIRST_LOAD_S)
        yield
        self._background.cancel()
        if self._mirror.error is None:
            await self._changes.note(f"The router {self.lease.router_id} was stopped.", "router_stopped")
        await self._journal.close()
        await self._http.close()
        await self.redis.aclose()

    def _should_take_requests(self) -> bool:
        """Until it has its tokenizers it would route by load, which is better only than no router at all."""
        return self._journal.spans.is_current and (self._tokenizers.tried_all or not self._routers.ready_others)

    def _build_view(self) -> None:
        """What this router knows of the fleet."""
        config = self._config
        assert config.redis
        self.redis = leases.connect(config.redis)
        self.names = Names(config.name)
        self._http = pod_client(self._secret)
        self._control = ControlCopy(self.redis, self.names, self._secret)
        self._access = Access(config, self._secret, self._runtime.launched_at, self._control)
        self._inflight = InflightRequests(router_id=secrets.token_hex(4))
        self._mirror = Mirror(self.redis, self.names, self._inflight.announce)
        self._mirror.on_images = self._renderer.learn_images
        self._mirror.on_lost = self._lost_pods.put_nowait
        self._store_mirror = Mirror(self.redis, self.names.of_store, self._inflight.announce)
        self.watch = PodWatch(self._mirror, self._http, self.redis, self.names)
        self._tokenizers = TokenizerLoader(self._renderer, self._mirror)
        mirrors = self._mirror, self._store_mirror
        self._routers = RouterCount(self.redis, self.names, self._inflight.router_id, config.min_routers)
        self.fleet = LiveFleet(config, *mirrors, self._inflight, self.watch, self._tokenizers.predicts, self._routers)

    def _build_request_path(self) -> None:
        config = self._config
        response_ids = ResponseIds(self._secret, bool(config.stored_responses))
        reader = RequestReader(
            config.limits, self._access, Uploads(config.limits), response_ids, self._renderer, self.fleet.ready_for
        )
        queues = AdmissionQueues(config, self.fleet)
        planner = Planner(self.fleet, config.placement, config.short_first, Random(), split_tokens=config.split_tokens)
        sender = Sender(self._http, self._inflight, self.watch, response_ids)
        retries = Retries(self.fleet.count_healthy)
        recorder = Recorder(config.record) if config.record else None
        streams = StreamPaths(self._behind_our_proxy, config.resume_streams)
        limits = TenantLimits(Accounts(self.redis, self.names, self._inflight.router_id), self._access.policy_of)
        self.handler = Handler(reader, limits, queues, self.fleet, planner, sender, retries, recorder, streams)
        self._usage = Usage(self._call_ledger)
        shared = SharedRecords(self.redis, self.names, self._inflight.router_id)
        late = LateSummaries(self._http, self._mirror)
        self._journal = Journal(
            config.access_log, Spans(self._mirror), self._usage, shared, late, limits, recorder, self.fleet.served_name
        )

    def _build_for_operators(self) -> None:
        config = self._config
        access = self._access
        handler = self.handler
        runtime = self._runtime
        self._counts = PodCounts(config.groups, self._control, runtime)
        woken = self._mirror.watch_infos()
        self._mirror.on_update = woken.set
        self._store_mirror.on_update = woken.set
        self._control_sync = ControlSync(
            self._control, access, self.fleet, handler.queues, self._counts, runtime, config.key_grace_s, woken.set
        )
        self._redis_watch = RedisWatch([config.redis or "", *config.store_urls])
        self.lease = RouterLease(
            self._mirror,
            self._store_mirror,
            self._inflight,
            handler.queues,
            self._renderer,
            self._tokenizers,
            self.watch,
            handler.recorder,
            self._redis_watch,
            self._journal,
            self._control_sync,
            handler.streams,
            woken,
        )
        self._gate = Gate(access, handler, self._journal, self.lease, self._http)
        self._changes = Changes(self.redis, self.names, self._control, self._mirror)
        self._warmer = Warmer(handler, self._changes, runtime, config.pin_share)
        status = Status(config, self.redis, self.names, self.fleet, self.lease, self._counts, self._warmer)
        self._overview = Overview(config, self.redis, self.names, self._mirror, status)
        endpoints = AdminEndpoints(
            access,
            self._http,
            self._mirror,
            self._tokenizers,
            status,
            self._overview,
            Explainer(config, handler.reader, self.fleet, handler.planner),
            PodLogs(config.log_dir, self.redis, self.names, self._mirror, self._read_log),
            CacheCommands(access, handler.reader, self._changes, self._warmer, runtime, bool(config.store)),
            FleetCommands(config, access, self.fleet, self._changes, runtime),
            Joining(config, access, self._secret),
            self._usage,
        )
        self._own_routes.routes.extend(endpoints.routes())

    async def _work(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._mirror.run())
            tasks.create_task(self.watch.run())
            tasks.create_task(self._redis_watch.run())
            tasks.create_task(self._tokenizers.run())
            tasks.create_task(self._routers.run())
            tasks.create_task(self.lease.keep(self.redis, self.names))
            tasks.create_task(self._overview.keep_history())
            tasks.create_task(self._control_sync.run())
            tasks.create_task(self._control_sync.keep_copy())
            tasks.create_task(self._counts.run())
            tasks.create_task(self._warmer.keep_pins())
            tasks.create_task(self._journal.run())
            tasks.create_task(self.handler.limits.accounts.run())
            tasks.create_task(carry_over(self.redis, self._config.name, self._usage))
            tasks.create_task(self._note_lost_pods())
            tasks.create_task(self._tidy())
            tasks.create_task(Discovery(self._mirror, self._http, self._secret, self._find_pods).run())
            if self._config.store:
                tasks.create_task(self._store_mirror.run())

    async def _note_lost_pods(self) -> None:
        while leases.not_cancelled():
            info = await self._lost_pods.get()
            message = f"Pod {whole_id(info)} on {info.node} was lost: its lease ran out."
            await self._changes.note(message, "lost", whole_id(info), info.group)

    async def _tidy(self) -> None:
        new_infos = self._mirror.watch_infos()
        while True:
            await wait_at_most(new_infos, TIDY_EVERY_S)
            new_infos.clear()
            self._inflight.expire()
            self.handler.queues.admit_waiting()  # pods may have come


async def _refuse_upgrade(scope: Scope, receive: Receive, send: Send) -> None:
    """Codex tries a WebSocket on /v1/responses, and falls back to HTTP at once after a 426."""
    path = scope["path"].rstrip("/")
    if is_inference_route(path):
        refusal = Refusal(426, "This cluster serves no WebSockets. Send the request over HTTP.")
    else:
        refusal = Refusal(404, f"Not Found: WebSocket {path}")
    await refusal.response(path)(scope, receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, WarmpodError):
        error = Refusal(409, str(error))
    elif isinstance(error, RedisError):
        error = Refusal(503, f"{REDIS_AWAY}, and the command may not have taken effect: {error}")
    assert isinstance(error, Refusal)
    return error.response(request.url.path)
