"""The scheduler hook: a mixin over whichever scheduler class the platform chose."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import zmq
from msgspec import json, msgpack

from cluster.config.classes import LEVELS
from cluster.config.vllm_releases import has_ascend_030
from cluster.engine.chunks import guard_chunks
from cluster.engine.kv_role import keep_chunks_aligned
from cluster.engine.managers import is_mamba
from cluster.engine.pace import Pace
from cluster.engine.reporter import Reporter, Send
from cluster.engine.unwritten import UnwrittenPages
from cluster.protocol.heartbeat import HEARTBEAT_VARIABLE, find_heartbeat
from cluster.protocol.hints import SCHEDULER_HINTS, SchedulerHints
from cluster.protocol.reports import HOOK_ADDRESS_VARIABLE

STATE_COPIES = 2  # that a request's first step may make: of the state that it resumes from, and a checkpoint


def pod_channel(rank: int) -> Send:
    """An ordered channel to the pod's server process. Its queue has no limit, so sending neither blocks nor drops."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
    socket.sndhwm = 0
    socket.linger = 0
    socket.connect(os.environ[HOOK_ADDRESS_VARIABLE].splitlines()[rank])
    return lambda message: socket.send(msgpack.encode(message))


def hooked(scheduler_cls: type, open_channel: Callable[[int], Send]) -> type:
    class Hooked(scheduler_cls):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            heartbeat = find_heartbeat()
            self.warmpod_pace = Pace(heartbeat) if HEARTBEAT_VARIABLE in os.environ else None
            with heartbeat.blaming("hook"):
                if has_ascend_030():
                    keep_chunks_aligned(self)
                self.warmpod_pages = UnwrittenPages(self.kv_cache_manager)
                guard_chunks(self)
                # The ranks of a dense model each have `data_parallel_rank` 0, as if alone (v1/engine/core.py).
                self.warmpod = Reporter(self, open_channel(self.parallel_config.data_parallel_index))

        def add_request(self, request: Any) -> None:
            if request.sampling_params is not None:  # a pooling request has no mode
                # In the other mode, which any client can ask for, vLLM announces blocks again, and unreal states.
                request.kv_cache_report_mode = "incremental"
            request.warmpod_checkpoints = request.warmpod_superseded = ()
            request.warmpod_exported = 0
            request.warmpod_owner = request.warmpod_pin = request.warmpod_movable_tail = None
            if request.request_id in self.requests:  # then it is more input for a running session
                return super().add_request(request)  # type: ignore[no-any-return]
            text = (request.trace_headers or {}).get(SCHEDULER_HINTS)
            scheduler_hints = json.decode(text, type=SchedulerHints) if text else SchedulerHints()
            request.warmpod_tenant = scheduler_hints.tenant
            request.warmpod_level = LEVELS[scheduler_hints.request_class]
            request.warmpod_is_batch = scheduler_hints.request_class == "batch"  # a promotion changes only its level
            self.warmpod.preemption.add(request)
            super().add_request(request)
            if not text or request.request_id not in self.requests:
                return
            if self.warmpod.owners:
                self.warmpod.owners.add(request, scheduler_hints)
            if self.warmpod.steering:
                self.warmpod.steering.add(request, scheduler_hints, time.monotonic())

        def schedule(self, *args: Any, **kwargs: Any) -> Any:
            if self.warmpod_pace:
                self.warmpod_pace.wait()
            self.warmpod.begin_step()
            self.warmpod_pages.prefills.clear()
            steering = self.warmpod.steering
            preemption = self.warmpod.preemption
            with ExitStack() as arranged:
                if steering and steering.busy:
                    arranged.enter_context(steering.step(self.warmpod.prefill_tokens_per_s))
                if preemption.has_several_classes:
                    arranged.enter_context(preemption.step())
                step = super().schedule(*args, **kwargs)
            preemption.end_step(step)
            return step

        def _request_remaining_blocks(self, request: Any) -> int:
            """What further restores must leave free for this request.

            vLLM counts the copies of a restored state only once the restore has ended. It never preempts a request
            that waits with its blocks, so a device that restores had filled by then would stand still for good.
            """
            managers = self.kv_cache_manager.coordinator.single_type_managers
            state_blocks = sum(map(is_mamba, managers))
            blocks: int = super()._request_remaining_blocks(request)
            return blocks + STATE_COPIES * state_blocks

        def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = super().update_from_output(scheduler_output, *args, **kwargs)
            self.warmpod.end_step(scheduler_output, outputs)
            if self.warmpod_pace:
                self.warmpod_pace.note(outputs.values())
            return outputs

        def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> Any:
            done = super().reset_prefix_cache(*args, **kwargs)
            self.warmpod.note_reset()
            return done

    return Hooked
