"""A pod's life inside vLLM's API server: it tests itself, serves until it is drained, and hands its cache over."""

import asyncio
import os
import signal
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import zmq
from msgspec import msgpack
from msgspec.structs import replace
from redis import RedisError
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.index.control_state import ControlCopy
from cluster.index.event_log import EventKind, add_event
from cluster.index.mirror import POLL_S
from cluster.index.publisher import Publisher
from cluster.index.schema import Names
from cluster.pod.adapters import LiveAdapters
from cluster.pod.control_sync import ControlSync
from cluster.pod.crashes import unless_it_dies
from cluster.pod.describe import describe_rank
from cluster.pod.external.server import FROM_ROUTERS_PORT, ExternalServer, with_own_key
from cluster.pod.flow import Flow
from cluster.pod.front import Front, handed_ids
from cluster.pod.hand_over import hand_over
from cluster.pod.media import name_media_by_tenant, report_images
from cluster.pod.rank import Rank, RankCore
from cluster.pod.response_store import bound_store
from cluster.pod.self_test import run_self_test
from cluster.pod.self_test_client import SelfTestClient
from cluster.pod.spec import PodSpec
from cluster.pod.tracker import RequestTracker
from cluster.pod.weights import identify_weights, mark_answers
from cluster.protocol.handed_ids import add_shortcut, fingerprint, plain_backend
from cluster.protocol.heartbeat import TESTING, Heartbeat
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.ranks import as_rank, ranks_per_node
from cluster.protocol.reports import Hello, Report
from cluster.protocol.tenancy import DEFAULT_TENANT, cache_tenant

HELLO_TIMEOUT_MS = 5000
LAST_WORDS_S = 0.1  # for requests to tell their routers how the engine died
QUIET_POLLS = 4  # routers learn of a drain at their next poll, and may send requests until then


@dataclass
class Launch:
    """What was prepared before the engine was built. It reaches the API app as `args.warmpod`."""

    spec: PodSpec
    heartbeat: Heartbeat
    hooks: list[zmq.Socket[bytes]]  # by rank
    end_turn: Callable[[], None]  # lets the next pod load onto a shared device
    external: ExternalServer | None = None


class PodMiddleware:
    """Given to vLLM's `--middleware`, last, so that it is outermost. The port opens once its lifespan has begun."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._external: ExternalServer | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._or_exit(self._live(scope, receive, send))
        if self._external and FROM_ROUTERS_PORT not in scope:
            return await self._front.serve_direct(self._app, self._pod.usual_tenant, scope, receive, send)
        await self._front(scope, receive, send)

    async def _or_exit(self, work: Awaitable[None]) -> None:
        """A failed pod must go at once. uvicorn would take an error in a lifespan for a lack of one, and serve."""
        try:
            await work
        except Exception:
            traceback.print_exc()
            if self._external:
                self._external.fail()
            os._exit(1)

    async def _live(self, scope: Scope, receive: Receive, send: Send) -> None:
        api = scope["app"]
        if not hasattr(api.state.args, "warmpod"):
            raise WarmpodError("vLLM did not load warmpod's plugin. Install warmpod beside vLLM with pip or uv.")
        self._external = api.state.args.warmpod.external
        pod = self._pod = _Pod(api)
        # vLLM answers an unexpected error outside all middleware, where the front would not see that answer.
        app: ASGIApp = ServerErrorMiddleware(self._app, api.exception_handlers[Exception])
        if self._external:
            self._external.follow(pod.engine)
            app = with_own_key(app, api.state.args)
        self._front = await pod.start(app)
        serving = asyncio.create_task(self._or_exit(pod.serve()))
        await self._app(scope, receive, send)
        if not serving.done():
            raise pod.engine.dead_error if pod.engine.errored else WarmpodError("vLLM stopped its API server")


class _Pod:
    def __init__(self, api: Any) -> None:
        self._api = api
        self._args = api.state.args
        self._server = api.state.server
        self.engine = api.state.engine_client
        self._launch: Launch = self._args.warmpod
        self._spec = self._launch.spec
        self._heartbeat = self._launch.heartbeat
        self._names = Names(self._spec.cluster)
        self._redis = leases.connect(self._spec.redis_url)  # one for all, since only a refused write shows a failover
        self._control = ControlCopy(self._redis, self._names, self._spec.secret)
        self._background: list[asyncio.Task[None]] = []

    @property
    def usual_tenant(self) -> str | None:
        """That of the cluster's API key, as a router salts it."""
        control = self._control.current
        tenant = "" if control.keyring and control.keyring.tenants else None
        return cache_tenant(tenant, control.purges.get(DEFAULT_TENANT, 0))

    async def start(self, app: ASGIApp) -> Front:
        engine = self.engine
        spec = self._spec
        tasks = await unless_it_dies(engine, engine.get_supported_tasks())
        info = self._extend_api(replace(spec.info, tasks=tuple(tasks)))
        flow = Flow(engine, 1, self._heartbeat, ranks_per_node(info))
        self._front = Front(engine, spec.secret, flow, resumes=spec.has_hook)
        self._heartbeat.phase = TESTING
        cores = [RankCore(engine, rank, hook) for rank, hook in enumerate(self._launch.hooks)]
        self._ranks = [await self._start_rank(core, as_rank(info, core.rank)) for core in cores]
        self._launch.end_turn()
        self._front.attach(app, self._ranks)
        adapters = None
        if self._args.enable_lora:
            adapters = LiveAdapters(engine, self._api, self._args.lora_modules or ())
            self._front.own_salt = adapters.salt
        self._control_sync = ControlSync(self._control, self._ranks, adapters, spec.has_hook)
        await unless_it_dies(engine, self._control_sync.catch_up())
        # This takes the place of vLLM's handler, which would stop the engine at once.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._front.drain)
        return self._front

    async def serve(self) -> None:
        """Raises if the engine dies. Otherwise it returns once a drain has ended, and the server then stops."""
        while not self._server.started:
            await asyncio.sleep(0.01)
        publishers = [rank.publisher for rank in self._ranks]
        self._background = [asyncio.create_task(publisher.run()) for publisher in publishers]
        self._background.append(asyncio.create_task(self._control_sync.run()))
        if external := self._launch.external:
            self._background.append(asyncio.create_task(external.serve_routers(self._api)))
            await self._note("ready", f"joined on {self._spec.info.node}")
        await self._wait_until_drained(publishers)
        await self._hand_over(publishers)
        if external:
            await self._note("drained", "was drained")
            await self._leave(publishers)
        for task in self._background:
            task.cancel()
        self._server.should_exit = True

    async def _wait_until_drained(self, publishers: list[Publisher]) -> None:
        quiet_polls = 0
        while quiet_polls < QUIET_POLLS:
            is_quiet = all(publisher.info.state == "draining" and not publisher.shares for publisher in publishers)
            quiet_polls = quiet_polls + 1 if is_quiet else 0
            await self._pause()

    async def _note(self, kind: EventKind, news: str) -> None:
        """For an external pod. Another's supervisor does this."""
        info = self._spec.info
        with suppress(RedisError, OSError):
            await add_event(self._redis, self._names, kind, f"Pod {info.id} {news}.", info.id, info.group)

    async def _leave(self, publishers: list[Publisher]) -> None:
        for publisher in publishers:
            publisher.info = replace(publisher.info, state="gone")
        await _flush(publishers)

    def _extend_api(self, info: PodInfo) -> PodInfo:
        renderer = self.engine.renderer
        if weights := identify_weights(self.engine.vllm_config):
            mark_answers(self._api, weights)
            info = replace(info, weights=weights)
        if self._spec.stored_responses and "generate" in info.tasks:
            bound_store(self._api, self._spec.stored_responses)
        if self._spec.has_hook and (tokenizer := fingerprint(plain_backend(renderer))):
            add_shortcut(renderer, handed_ids)
            info = replace(info, tokenizer=tokenizer)
        if self.engine.model_config.is_multimodal_model and renderer.mm_processor:
            name_media_by_tenant(renderer)
            report_images(renderer)
        return info

    async def _start_rank(self, core: RankCore, info: PodInfo) -> Rank:
        hello = self._await_hello(core.hook) if self._spec.has_hook else Hello(None, (), [])
        info = describe_rank(info, self._args, self.engine, hello)
        client = SelfTestClient(
            self.engine, self._api, self._front, core, replace(self._spec, info=info), self._heartbeat
        )
        if note := await run_self_test(client):
            info = replace(info, notes=(*info.notes, note))
        tracker = RequestTracker(Publisher(self._redis, self._names, info))
        return Rank(core, tracker, _follow(core.hook, tracker))

    def _await_hello(self, hook: zmq.Socket[bytes]) -> Hello:
        with self._heartbeat.blaming("hook"):
            if not hook.poll(HELLO_TIMEOUT_MS):
                raise WarmpodError("vLLM built its scheduler without the hook")
        return msgpack.decode(hook.recv(), type=Hello)

    async def _hand_over(self, publishers: list[Publisher]) -> None:
        handing_over = asyncio.gather(*(hand_over(rank.core, rank.publisher, self._spec) for rank in self._ranks))
        while not handing_over.done():
            await self._pause()
        await handing_over
        await self._pause()  # for the report that it has begun
        while any(publisher.engine.storing or publisher.shares for publisher in publishers):
            await self._pause()
        await _flush(publishers)

    async def _pause(self) -> None:
        """Beats the heartbeat, and raises if the engine or a task has died meanwhile."""
        self._heartbeat.turned_at = time.monotonic()
        await asyncio.sleep(POLL_S)
        if self.engine.errored:
            await asyncio.sleep(LAST_WORDS_S)
            raise self.engine.dead_error
        for task in self._background:
            if task.done():
                task.result()


async def _flush(publishers: list[Publisher]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(publisher.flush() for publisher in publishers)), leases.TIMEOUT_S)


def _follow(hook: zmq.Socket[bytes], tracker: RequestTracker) -> Callable[[], None]:
    """Applies the hook's reports as they come. Returns a function that applies those that are waiting now."""
    decoder = msgpack.Decoder(Report)

    def read_reports() -> None:
        while hook.poll(0):
            tracker.apply(decoder.decode(hook.recv()))

    asyncio.get_running_loop().add_reader(hook.fileno(), read_reports)
    read_reports()  # the descriptor signals only a change, not what was there before
    return read_reports
