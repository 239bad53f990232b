"""Tells the pod its cache's layout, each change to it, each prompt's hit, and the engine's load."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import msgpack

from cluster.engine.events import EventTap
from cluster.engine.inspect import probe_keys, read_layout
from cluster.engine.kv_role import prepare_for_restores
from cluster.engine.managers import is_mamba
from cluster.engine.owners import BlockOwners
from cluster.engine.preemption import Preemption
from cluster.engine.speed import Speedometer
from cluster.engine.steering import Steering
from cluster.errors import Unsupported
from cluster.pool.peers import Offer
from cluster.protocol.pod_info import EngineLoad, PoolInfo
from cluster.protocol.reports import EndedPrefill, Hello, Report
from cluster.protocol.tenancy import Purges
from cluster.routing.cost import USUAL_PREFILL_TOKENS_PER_S, work_tokens

if TYPE_CHECKING:  # a pod without the pool never loads it
    from cluster.engine.connector.tiers import Tiers

Send = Callable[[Hello | Report], None]
SIGN_OF_LIFE_S = 1.0


class Reporter:
    def __init__(self, scheduler: Any, send: Send) -> None:
        self._scheduler = scheduler
        self._send = send
        self._load = EngineLoad()
        self._speed = Speedometer()
        self._tap: EventTap | None = None
        self._tiers: Tiers | None = None
        self._real_tiers: Tiers | None = None  # set aside during the self-test
        self.steering: Steering | None = None
        self.owners: BlockOwners | None = None
        self._hello = Hello(None, (), [])
        try:
            self._follow_cache()
        except Unsupported as reason:
            self._hello.problems.append(f"is routed by load: {reason}")
        if _is_ours(scheduler.connector):
            try:
                self._open_pool()
            except Unsupported as reason:
                self._hello.problems.append(f"has no pooled cache: {reason}")
        is_due = self.steering.is_due if self.steering else lambda request_id: True
        self.preemption = Preemption(scheduler, self._keeping_cache, is_due)
        self._greet()

    def _greet(self) -> None:
        self._send(self._hello)
        if self._tiers:
            self._tiers.announce()
        self._report([])

    def _follow_cache(self) -> None:
        layout = read_layout(self._scheduler)
        self._hello.probes = probe_keys(layout.scheme)
        self._tap = EventTap(self._scheduler)
        self._hello.layout = layout
        self.steering = Steering(self._scheduler, layout)
        self.owners = BlockOwners(self._scheduler, layout, self.report_contents)
        connector = self._scheduler.connector
        if connector and not _is_ours(connector):  # only its events say what it holds
            self._hello.pool = PoolInfo(None, layout.match_tokens < layout.block_tokens, 0)

    def _open_pool(self) -> None:
        prepare_for_restores(self._scheduler)
        if self._hello.layout is None:
            raise Unsupported("its layout is unknown")
        self._tiers = self._scheduler.connector.open_tiers(self._hello.layout)
        self._hello.pool = self._tiers.info
        self._hello.problems += self._tiers.problems

    @contextmanager
    def _keeping_cache(self, request: Any) -> Iterator[None]:
        """Around a preemption. From vLLM 0.35, an answer's last state is listed only once it has been freed."""
        if self._tiers:
            self._tiers.saver.note_preempting(request)
        yield
        if self._tiers:
            self._tiers.saver.note_preempted(request)
        if self.steering:
            self.steering.placer.release(request)

    def apply_control(self, purge_times_ms: dict[str, int], pins: list[str]) -> None:
        purges = Purges(purge_times_ms)
        if self.owners:
            self.owners.pins.keep_only(pins)
            self.owners.purge(purges)
        if self._tiers:
            self._tiers.purge(purges)
        self._report([])

    def note_reset(self) -> None:
        """An idle engine takes no step, and so would publish nothing."""
        self.report_contents()
        if self.owners and self.owners.pins.states:
            self.owners.pins.keep_only(())
            self._report([])

    def begin_self_test(self) -> None:
        if self._tiers:
            connector = self._scheduler.connector
            scratch_tiers = connector.open_scratch_tiers(self._hello.layout)
            self._real_tiers = self._tiers
            self._tiers = scratch_tiers
            connector.use_tiers(self._tiers)

    def end_self_test(self) -> None:
        """Forgets what the self-test stored and measured. The reports after this second hello are a fresh pod's."""
        if self._real_tiers:
            self._tiers = self._real_tiers
            self._real_tiers = None
            self._scheduler.connector.use_tiers(self._tiers)
        self._load = EngineLoad()
        self._speed = Speedometer()
        self._greet()

    @property
    def prefill_tokens_per_s(self) -> float:
        return self._load.prefill_tokens_per_s or USUAL_PREFILL_TOKENS_PER_S

    def pause(self, seconds: float) -> None:
        """For the self-test, so that two requests reach the scheduler in one step."""
        time.sleep(seconds)

    def begin_step(self) -> None:
        if not self._load.requests and self._scheduler.get_num_unfinished_requests():
            self._report([])
        if self._tiers:
            self._tiers.saver.note_answers()
        self._speed.begin_step(time.monotonic())

    def end_step(self, step: Any, outputs: dict[int, Any]) -> None:
        tokens = step.total_num_scheduled_tokens
        requests = len(step.num_scheduled_tokens)
        prefilled = self._speed.end_step(time.monotonic(), tokens, requests, partial(_work_tokens, step))
        stats_by_request = {
            out.request_id: stats
            for batch in outputs.values()
            for out in batch.outputs
            if (stats := getattr(out, "prefill_stats", None))
        }
        prefills = [
            EndedPrefill(name, stats.num_prompt_tokens, stats.num_local_cached_tokens, stats.num_external_cached_tokens)
            for name, stats in stats_by_request.items()
        ]
        if self._tiers:
            self._tiers.limit_cached_tokens(stats_by_request)
        if (
            prefilled
            or prefills
            or self.preemption.counts
            or time.monotonic() - self._reported_at > SIGN_OF_LIFE_S
            or (self._tap and self._tap.waiting)
            or (self._tiers and self._tiers.has_news(self._load.storing))
            or self._scheduler.get_num_unfinished_requests() != self._load.requests
            or (self.owners and self.owners.pins.changed)
        ):
            self._report(prefills)
        if self.owners:
            self.owners.end_step()

    def report_contents(self) -> None:
        if self._tap:
            self._send(Report(self._tap.snapshot(), [], self._load))

    def hand_over(self, seconds: float) -> None:
        if self._tiers:
            self._tiers.saver.hand_over(seconds)
            self._report([])

    def last_copies(self) -> bytes:
        assert self._tiers
        return msgpack.encode(self._tiers.last_copies())

    def take_over(self, offer: bytes) -> Future[int]:
        assert self._tiers
        taken = self._tiers.take_over(msgpack.decode(offer, type=Offer))
        self._report([])
        return taken

    def _measure_load(self) -> None:
        scheduler = self._scheduler
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        # A Mamba group takes a few blocks for each request, however long it is.
        blocks_per_token = sum(1 / each.block_size for each in managers if not is_mamba(each))
        free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        wanted_tokens = self.steering.wanted_tokens if self.steering else 0
        self._load.free_tokens = int(free_blocks / blocks_per_token) - wanted_tokens if blocks_per_token else None
        pool = scheduler.kv_cache_manager.block_pool
        self._load.held_share = pool.get_usage()
        self._load.cached_share = min(len(pool.cached_block_hash_to_block) / max(pool.num_gpu_blocks - 1, 1), 1)
        self._load.prefilled_tokens = sum(
            request.num_computed_tokens - request.prefill_stats.num_cached_tokens
            for request in scheduler.running
            if request.prefill_stats and not request.num_preemptions
        )

    def _report(self, prefills: list[EndedPrefill]) -> None:
        self._load.requests = self._scheduler.get_num_unfinished_requests()
        self._reported_at = time.monotonic()
        self._load.prefill_tokens_per_s, self._load.decode_step_s = self._speed.read()
        self._measure_load()
        events, unreadable = self._tap.take() if self._tap else ([], 0)
        report = Report(events, prefills, self._load, {"unreadable_events": unreadable} if unreadable else {})
        report.counts |= self.preemption.counts
        self.preemption.counts.clear()
        if self._tiers:
            self._tiers.fill(report)
        if self.owners and self.owners.pins.changed:
            report.pins = self.owners.pins.states
            self.owners.pins.changed = False
        self._send(report)


def _work_tokens(step: Any) -> float:
    running = step.scheduled_cached_reqs
    starts = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
    starts |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
    return sum(work_tokens(start, start + step.num_scheduled_tokens[name]) for name, start in starts.items())


def _is_ours(connector: Any) -> bool:
    return hasattr(connector, "open_tiers")
