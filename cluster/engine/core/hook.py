"""The scheduler hook: tells the pod its cache's layout, each change to it, each prompt's hit, and the engine's load."""

import os
import time
from collections.abc import Callable
from typing import Any

import zmq
from msgspec import msgpack
from vllm.distributed.kv_events import KVEventBatch

from cluster.engine.core.inspect import Unpredictable, pool_snapshot, probe_keys, read_layout
from cluster.engine.core.speed import Speedometer
from cluster.engine.keys import short_key
from cluster.engine.messages import HOOK_ADDRESS_VARIABLE, Event, Hello, Prefill, Report
from cluster.index.schema import EngineLoad

Send = Callable[[Hello | Report], None]


def pod_channel() -> Send:
    """An ordered channel to the pod's server process. Its queue has no limit, so sending neither blocks nor drops."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
    socket.sndhwm, socket.linger = 0, 0
    socket.connect(os.environ[HOOK_ADDRESS_VARIABLE])
    return lambda message: socket.send(msgpack.encode(message))


def hooked(scheduler_cls: type, open_channel: Callable[[], Send]) -> type:
    class Hooked(scheduler_cls):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.warmpod = Reporter(self, open_channel())

        def add_request(self, request: Any) -> None:
            # In the other mode, which any client can ask for, vLLM announces blocks again, and states that never were.
            request.kv_cache_report_mode = "incremental"
            super().add_request(request)

        def schedule(self, *args: Any, **kwargs: Any) -> Any:
            self.warmpod.begin_step()
            return super().schedule(*args, **kwargs)

        def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = super().update_from_output(scheduler_output, *args, **kwargs)
            self.warmpod.end_step(scheduler_output, outputs)
            return outputs

        def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> Any:
            done = super().reset_prefix_cache(*args, **kwargs)
            self.warmpod.report_pool()  # an idle engine takes no step, and so would publish nothing
            return done

    return Hooked


class _Tap:
    """Stands in for vLLM's event publisher, and passes everything on to it."""

    def __init__(self, publisher: Any, events: list[Any]) -> None:
        self._publisher, self._events = publisher, events

    def publish(self, batch: Any) -> None:
        self._events += batch.events
        self._publisher.publish(batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._publisher, name)


class Reporter:
    def __init__(self, scheduler: Any, send: Send) -> None:
        self._scheduler, self._send = scheduler, send
        self._events: list[Any] = []
        self._load = EngineLoad()
        self._speed = Speedometer()
        self._pool: Any = None  # set when the cache is followed
        self._sees_load = True
        hello = Hello(None, (), [])
        try:
            layout = read_layout(scheduler)
            hello.probes = probe_keys(layout.scheme)
            self._follow_cache()
            hello.layout = layout
        except Unpredictable as reason:
            hello.problems.append(f"is routed by load: {reason}")
        except (AttributeError, TypeError) as error:
            hello.problems.append(f"is routed by load: this vLLM differs from the supported ones ({error})")
        try:
            self._keep_block_edge_checkpoints()
        except AttributeError as error:
            hello.problems.append(f"may drop the checkpoint at a prompt's last block edge ({error})")
        try:
            self._measure_load()
        except AttributeError as error:
            self._sees_load = False
            hello.problems.append(f"does not report its free blocks ({error})")
        send(hello)
        self._report([])

    def _follow_cache(self) -> None:
        scheduler = self._scheduler
        pool = scheduler.kv_cache_manager.block_pool
        if not pool.enable_kv_cache_events:
            raise Unpredictable("KV cache events are off")
        pool_snapshot(pool)  # tries its private names now, not in the middle of a step
        scheduler.kv_event_publisher = _Tap(scheduler.kv_event_publisher, self._events)
        self._pool = pool

    def _keep_block_edge_checkpoints(self) -> None:
        """A back end that checkpoints inside a pass keeps one state of a prompt: with a fine unit, the one at its end.

        Prompts that share the blocks but not the end need the state at the last block edge. The scheduler ends a
        chunk at both places when it believes that the back end cannot checkpoint (`_mamba_block_aligned_split`).
        """
        if self._scheduler.mamba_partial_cache_hit and self._scheduler.mamba_has_prefill_checkpoint_blocks:
            self._scheduler.mamba_has_prefill_checkpoint_blocks = False

    def begin_step(self) -> None:
        if not self._load.requests and self._scheduler.get_num_unfinished_requests():
            self._report([])
        self._speed.begin_step(time.monotonic())

    def end_step(self, step: Any, outputs: dict[int, Any]) -> None:
        prefilled = self._speed.end_step(
            time.monotonic(), step.total_num_scheduled_tokens, len(step.num_scheduled_tokens)
        )
        prefills = [
            Prefill(
                output.request_id,
                stats.num_prompt_tokens,
                stats.num_local_cached_tokens,
                stats.num_external_cached_tokens,
            )
            for batch in outputs.values()
            for output in batch.outputs
            if (stats := getattr(output, "prefill_stats", None))
        ]
        if (
            self._events
            or prefills
            or prefilled
            or self._scheduler.get_num_unfinished_requests() != self._load.requests
        ):
            self._report(prefills)

    def report_pool(self) -> None:
        self._send(Report(self._resynchronise(), [], self._load))

    def _measure_load(self) -> None:
        scheduler = self._scheduler
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        # A Mamba group takes a few blocks for each request, however long it is.
        blocks_per_token = sum(1 / each.block_size for each in managers if "Mamba" not in type(each).__name__)
        free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        self._load.free_tokens = int(free_blocks / blocks_per_token) if blocks_per_token else None
        self._load.prefilled_tokens = sum(
            request.num_computed_tokens - request.prefill_stats.num_cached_tokens
            for request in scheduler.running
            if request.prefill_stats and not request.num_preemptions
        )

    def _report(self, prefills: list[Prefill]) -> None:
        self._load.requests = self._scheduler.get_num_unfinished_requests()
        self._load.prefill_tokens_per_s, self._load.decode_step_s = self._speed.read()
        if self._sees_load:
            self._measure_load()
        try:
            report = Report([event for raw in self._events if (event := _read_event(raw))], prefills, self._load)
        except (AttributeError, KeyError, TypeError):
            report = Report(self._resynchronise(), prefills, self._load, unreadable_events=1)
        self._events.clear()
        self._send(report)

    def _resynchronise(self) -> list[Event]:
        if self._pool is None:
            return []
        # The snapshot covers the events that still wait in the pool. Only other readers get those.
        if waiting := self._scheduler.kv_cache_manager.take_events():
            self._scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=waiting))
        self._events.clear()
        return pool_snapshot(self._pool)


def _read_event(event: Any) -> Event | None:
    match type(event).__name__:
        case "AllBlocksCleared":
            return Event("clear")
        case "BlockStored" | "BlockRemoved" as name:
            if event.medium != "GPU" or not event.block_hashes:  # the device's medium is GPU on every platform
                return None
            keys = [short_key(block_hash) for block_hash in event.block_hashes]
            return Event("store" if name == "BlockStored" else "remove", int(event.group_idx), keys)
        case name:
            raise KeyError(name)
