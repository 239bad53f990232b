"""A pod's server process: vLLM's engine and API app, and the pod's side of the index."""

import asyncio
import os
import signal
import socket
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import uvicorn
import zmq
from msgspec import msgpack
from msgspec.structs import replace
from vllm import logger
from vllm.config import KVEventsConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.entrypoints.launchers.app import build_app
from vllm.platforms import current_platform

from cluster.compat.features import OFF_VARIABLE
from cluster.config.vllm_args import add_cache_defaults, parse_flags
from cluster.engine.kv_role import keep_embeds_opt_in
from cluster.engine.rendezvous import keep_rendezvous_private
from cluster.index import leases
from cluster.index.control_state import ControlCopy
from cluster.index.mirror import POLL_S
from cluster.index.publisher import Publisher
from cluster.index.schema import Names
from cluster.pod.control_sync import ControlSync
from cluster.pod.device_turn import wait_for_turn
from cluster.pod.front import Front, handed_ids
from cluster.pod.hand_over import hand_over
from cluster.pod.media import name_media_by_tenant, report_images
from cluster.pod.pool_args import add_pool
from cluster.pod.rank import Rank, RankCore, hook_addresses, open_hooks
from cluster.pod.response_store import STORE_VARIABLE, bound_store
from cluster.pod.self_test import run_self_test
from cluster.pod.self_test_client import SelfTestClient
from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.fallback import choose_features
from cluster.pod.tracker import RequestTracker
from cluster.pod.weights import identify_weights
from cluster.protocol.accepting import accept_in_bulk
from cluster.protocol.handed_ids import add_shortcut, fingerprint, plain_backend
from cluster.protocol.heartbeat import (
    CONFIGURING,
    HEARTBEAT_VARIABLE,
    LOADING,
    TESTING,
    WAITING,
    Heartbeat,
    open_heartbeat,
)
from cluster.protocol.pod_info import Cors, PodInfo, TraceExport
from cluster.protocol.ranks import as_rank, ranks_per_node
from cluster.protocol.reports import HOOK_ADDRESS_VARIABLE, Hello, Report

HELLO_TIMEOUT_MS = 5000
LAST_WORDS_S = 0.1  # for requests to tell their routers how the engine died
KEEP_ALIVE_S = 120  # longer than a router keeps an idle connection, so that it never writes to one being closed


class _DrainingServer(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # SIGTERM drains the pod, where uvicorn would close its port at once


async def run(spec: PodSpec) -> None:
    # As `vllm serve` does. A forked core would count its plugins as loaded, and so never get our hook.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    heartbeat = open_heartbeat(os.environ[HEARTBEAT_VARIABLE])
    heartbeat.phase = CONFIGURING
    args, model_config = parse_flags(spec.info.model, spec.flags)
    if hasattr(logger, "configure_logging_from_args"):  # not in vLLM 0.30
        logger.configure_logging_from_args(args)
    # Only now, since a platform's plugin patches vLLM while the flags are read, and the search imports its modules.
    has_state = model_config.is_hybrid or model_config.is_attention_free
    spreads_experts = model_config.is_moe and (spec.info.ranks > 1 or args.enable_expert_parallel)
    on_cpu = current_platform.is_cpu()
    off, problems = choose_features(
        spec,
        needs_cpu_fixes=on_cpu and has_state,
        needs_cpu_experts=on_cpu and spreads_experts,
        needs_cpu_pipeline=on_cpu and args.pipeline_parallel_size > 1,
        takes_media=model_config.is_multimodal_model,
        has_adapters=bool(args.enable_lora),
    )
    os.environ[OFF_VARIABLE] = ",".join(off)
    os.environ[STORE_VARIABLE] = str(int("stored_responses" not in off))
    keep_embeds_opt_in()  # vLLM has loaded its plugins here before ours could know that this is a pod
    add_cache_defaults(args, model_config, spec.fine_unit and "guards" not in off)
    hardware = "cpu" if current_platform.is_cpu() else current_platform.get_device_name()
    pool_note = add_pool(args, model_config, None if "pool" in off else spec.pool, f"{spec.info.device} {hardware}")
    notes = spec.info.notes + ((pool_note,) if pool_note else ())
    info = replace(spec.info, hardware=hardware, notes=notes, problems=tuple(problems))
    args.kv_events_config = args.kv_events_config or KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    os.environ[HOOK_ADDRESS_VARIABLE] = "\n".join(hook_addresses(spec))
    if spec.node_rank:
        from cluster.engine.headless import run_workers

        run_workers(args)
    if len(spec.info.nodes) <= 1:
        keep_rendezvous_private(os.environ["VLLM_RPC_BASE_PATH"])
    heartbeat.phase = WAITING
    end_turn = wait_for_turn()
    heartbeat.phase = LOADING
    hooks = open_hooks(hook_addresses(spec))
    async with build_async_engine_client(args) as engine:
        tasks = await engine.get_supported_tasks()
        info = replace(info, weights=identify_weights(args, engine.vllm_config))
        app = build_app(args, tasks, engine.model_config)
        await init_app_state(engine, app.state, args, tasks)
        if "stored_responses" not in off and "generate" in tasks:
            bound_store(app, spec.stored_responses)
        if "handed_ids" not in off and (tokenizer := fingerprint(plain_backend(engine.renderer))):
            info = replace(info, tokenizer=tokenizer)
            add_shortcut(engine.renderer, handed_ids)
        if "media_isolation" not in off and engine.renderer.mm_processor:
            name_media_by_tenant(engine.renderer)
            info = replace(info, names_images=True)
            if "images" not in off:
                report_images(engine.renderer)
        heartbeat.phase = TESTING
        redis = leases.connect(spec.redis_url)  # one for all, since only a refused write shows a failover
        front = Front(engine, spec.secret, heartbeat, off, ranks_per_node(info))

        async def start_rank(core: RankCore) -> Rank:
            hello = Hello(None, (), []) if "hook" in off else _await_hello(core.hook)
            own = _ready_info(as_rank(info, core.rank), args, engine, tasks, hello)
            own.can_pin = hello.layout is not None and "owners" not in off
            client = SelfTestClient(engine, app, front, core, heartbeat, replace(spec, info=own), off)
            if note := await run_self_test(client, hello.failed, os.environ["VLLM_RPC_BASE_PATH"]):
                own = replace(own, notes=(*own.notes, note))
            tracker = RequestTracker(Publisher(redis, Names(spec.cluster), own))
            return Rank(core, tracker, _follow(core.hook, tracker))

        ranks = [await start_rank(RankCore(engine, rank, hook)) for rank, hook in enumerate(hooks)]
        end_turn()
        front.attach(app, ranks)
        adapters = None
        if "adapters" not in off:
            from cluster.pod.adapters import LiveAdapters

            adapters = LiveAdapters(engine, app, args.lora_modules or ())
            front.own_salt = adapters.salt
        control = ControlCopy(redis, Names(spec.cluster), spec.secret)
        follower = ControlSync(control, ranks, adapters, has_hook="hook" not in off)
        await follower.catch_up()
        accept_in_bulk()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, front.drain)
        server = _DrainingServer(uvicorn.Config(front, access_log=False, timeout_keep_alive=KEEP_ALIVE_S, ws="none"))
        app.state.server = server  # vLLM's error handlers stop it when the engine is dead
        await _serve(server, spec, engine, ranks, heartbeat, follower)


def _await_hello(hook: zmq.Socket[bytes]) -> Hello:
    if hook.poll(HELLO_TIMEOUT_MS):
        return msgpack.decode(hook.recv(), type=Hello)
    return Hello(None, (), [], failed={"hook": "vLLM did not load the warmpod plugin (is VLLM_PLUGINS set?)"})


def _ready_info(info: PodInfo, args: Namespace, engine: Any, tasks: tuple[str, ...], hello: Hello) -> PodInfo:
    notes, problems = [], hello.problems
    if not engine.vllm_config.cache_config.enable_prefix_caching:
        notes, problems = ["Prefix caching is off for this model, so requests are routed by load."], []
    if "generate" in tasks and not args.enable_auto_tool_choice:
        notes.append("Tool calls are off. To turn them on, add: -- --enable-auto-tool-choice --tool-call-parser NAME")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")  # as vLLM reads it (tracing/otel.py)
    return replace(
        info,
        state="ready",
        pid=os.getpid(),
        names=(*(args.served_model_name or [info.model]), *(adapter.name for adapter in args.lora_modules or ())),
        tasks=tuple(tasks),
        cors=Cors(
            tuple(args.allowed_origins),
            tuple(args.allowed_methods),
            tuple(args.allowed_headers),
            args.allow_credentials,
        ),
        traces=TraceExport(args.otlp_traces_endpoint, protocol) if args.otlp_traces_endpoint else None,
        context_tokens=engine.model_config.max_model_len,
        slots=engine.vllm_config.scheduler_config.max_num_seqs,
        layout=hello.layout,
        pool=hello.pool,
        probes=hello.probes,
        problems=(*info.problems, *problems),
        notes=(*info.notes, *notes),
    )


def _follow(hook: zmq.Socket[bytes], tracker: RequestTracker) -> Callable[[], None]:
    """Applies the hook's reports as they come. Returns a function that applies those that are waiting now."""
    decoder = msgpack.Decoder(Report)

    def read_reports() -> None:
        while hook.poll(0):
            tracker.apply(decoder.decode(hook.recv()))

    asyncio.get_running_loop().add_reader(hook.fileno(), read_reports)
    read_reports()  # the descriptor signals only a change, not what was there before
    return read_reports


async def _serve(
    server: uvicorn.Server, spec: PodSpec, engine: Any, ranks: list[Rank], heartbeat: Heartbeat, follower: ControlSync
) -> None:
    """Serves until the engine dies, or until a drain has ended the last request and handed the cache over."""
    serving = asyncio.create_task(server.serve([socket.socket(fileno=spec.socket_fd)]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    publishers = [rank.publisher for rank in ranks]
    publishing = [asyncio.create_task(publisher.run()) for publisher in publishers]
    background = [*publishing, asyncio.create_task(follower.run())]

    async def pause() -> None:
        heartbeat.turned_at = time.monotonic()
        await asyncio.sleep(POLL_S)
        if engine.errored:
            await asyncio.sleep(LAST_WORDS_S)
            raise engine.dead_error
        for task in (serving, *background):
            if task.done():
                raise task.exception() or RuntimeError("the API server stopped")

    quiet_polls = 0
    while quiet_polls < 4:  # routers learn of a drain at their next poll, and may send requests until then
        quiet = all(publisher.info.state == "draining" and not publisher.shares for publisher in publishers)
        quiet_polls = quiet_polls + 1 if quiet else 0
        await pause()
    handing_over = asyncio.gather(*(hand_over(rank.core, rank.publisher, spec) for rank in ranks))
    while not handing_over.done():
        await pause()
    await handing_over
    await pause()  # for the report that it has begun
    while any(publisher.engine.storing or publisher.shares for publisher in publishers):
        await pause()
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(publisher.flush() for publisher in publishers)), leases.TIMEOUT_S)
    for task in background:
        task.cancel()
    server.should_exit = True
    await serving
