"""Applies the router's hints to a scheduler: the order of prefills, and their checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.request import RequestStatus

from cluster.config.classes import STANDARD
from cluster.config.patching import replace_name
from cluster.engine.placer import Placer
from cluster.prefix.layout import Layout
from cluster.protocol.hints import SchedulerHints
from cluster.routing.order import Order, Prefill
from cluster.routing.placement import own_checkpoints

RUNNABLE = (RequestStatus.WAITING, RequestStatus.RUNNING, RequestStatus.PREEMPTED)


class Steering:
    def __init__(self, scheduler: Any, layout: Layout) -> None:
        self._scheduler = scheduler
        self._layout = layout
        self._order = Order[str](layout)
        self._by_priority = scheduler.policy.value != "fcfs"
        self._top_level = STANDARD  # of all requests so far
        self._requests: dict[str, Any] = {}
        self._resting: set[str] = set()  # the prefills that this step leaves out
        self._turn: set[str] | None = None  # with fewer than two prefills there are no turns
        self._served = False
        self._restored = scheduler.finished_recving_kv_req_ids
        self._queues = [scheduler.waiting]
        if hasattr(scheduler, "async_kv_waiting"):  # from vLLM 0.35, for requests that expect a restore
            self._queues.append(scheduler.async_kv_waiting)
        self.placer = Placer(scheduler.kv_cache_manager, layout, self._may_be_preempted)
        # A scheduler's subclass can choose neither where a chunk ends nor which block is evicted first.
        # This is the last call that sets a chunk's length, for running and waiting requests alike.
        in_036 = "_clip_prefill_chunk_end"
        last_clip = in_036 if hasattr(scheduler, in_036) else "_reserve_prefill_lookahead"
        self._clip = replace_name(scheduler, last_clip, self._chunk_tokens)
        self._free = replace_name(scheduler, "_free_blocks", self._end)

    @property
    def busy(self) -> bool:
        return bool(self._order.prefills)

    @property
    def wanted_tokens(self) -> int:
        return self._order.wanted_tokens

    def add(self, request: Any, scheduler_hints: SchedulerHints, now_s: float) -> None:
        self._requests[request.request_id] = request
        request.warmpod_placing = scheduler_hints.placing
        request.warmpod_reused_tokens = scheduler_hints.reused_tokens
        edge, tail = own_checkpoints(self._layout, request.num_prompt_tokens)
        match = self._layout.match_tokens
        unbroken = self._unbroken_spans(request)
        asked = {at for at in scheduler_hints.checkpoints if 0 < at < tail and at % match == 0}
        request.warmpod_checkpoints = sorted(at for at in asked if not any(at in span for span in unbroken))
        request.warmpod_superseded = [at for at in scheduler_hints.superseded if 0 < at < tail]
        is_later_turn = scheduler_hints.placing and scheduler_hints.hit_tokens
        needs_its_tail = scheduler_hints.for_decode_pod or scheduler_hints.pin or unbroken or tail == edge
        if is_later_turn and not needs_its_tail:
            request.warmpod_movable_tail = tail
        self.placer.reorder(request, request.warmpod_checkpoints, last=True)
        self._top_level = min(self._top_level, request.warmpod_level)
        prefill = Prefill(request.block_hashes, request.num_prompt_tokens, now_s, min(scheduler_hints.hit_tokens, tail))
        prefill.checkpoints = request.warmpod_checkpoints
        prefill.placing = request.warmpod_placing and not unbroken
        if self._by_priority:  # within a class, an operator's priorities win
            prefill.reads = prefill.short_first = False
        else:
            params = request.sampling_params or request.pooling_params
            prefill.reads = not params.skip_reading_prefix_cache
            prefill.tenant = scheduler_hints.tenant
            prefill.short_first = scheduler_hints.short_first
            prefill.cold = scheduler_hints.cold
        prefill.level = request.warmpod_level
        prefill.reads_peers = bool(scheduler_hints.sources)
        self._order.add(request.request_id, prefill)
        if prefill.leader:
            self._fix_tail(prefill.leader)

    def is_due(self, name: str) -> bool:
        """Whether a request that waits would start in this step, if it had a slot."""
        return self._turn is None or name in self._turn or name not in self._order.prefills

    def _may_be_preempted(self, request: Any) -> bool:
        return bool(request.warmpod_level > self._top_level)

    def _fix_tail(self, leader: Prefill) -> None:
        """Its follower, and the router, may count on that checkpoint."""
        name = next(name for name, prefill in self._order.prefills.items() if prefill is leader)
        self._requests[name].warmpod_movable_tail = None

    @contextmanager
    def step(self, tokens_per_s: float) -> Iterator[None]:
        """Followers stay out of the queue while the scheduler reads it."""
        scheduler = self._scheduler
        prefills = self._order.prefills
        for name, prefill in list(prefills.items()):
            request = self._requests[name]
            prefill.done_tokens = request.num_computed_tokens or None
            prefill.level = request.warmpod_level
            prefill.ready = request.status in RUNNABLE or name in self._restored
            if request.num_computed_tokens >= prefill.tokens:
                self._order.remove(name)
        if len(prefills) < 2:
            self._resting = set()
            self._turn = None
            yield
            return
        ordered, turn = self._order.arrange(scheduler.max_num_scheduled_tokens, tokens_per_s)
        self._turn = turn
        waiting = {each.request_id: queue for queue in self._queues for each in queue if each.request_id in prefills}
        # Those whose turn it was may lack blocks or a slot. Then every other step is open to all.
        last_turn_was_wasted = bool(self._resting) and not self._served
        self._served = False
        running = {name for name in prefills if self._requests[name].status == RequestStatus.RUNNING}
        self._resting = set() if last_turn_was_wasted else (running | (waiting.keys() & ordered)) - turn
        for queue in self._queues:
            queue.remove_requests([self._requests[name] for name in waiting if waiting[name] is queue])
        for name in ordered:
            if name in waiting:
                waiting.pop(name).add_request(self._requests[name])
        followers = [(self._requests[name], queue) for name, queue in waiting.items()]
        in_turn = [self._requests[name] for name in turn]
        before = sum(request.num_computed_tokens for request in in_turn)
        try:
            yield
        finally:
            self._served = sum(request.num_computed_tokens for request in in_turn) > before
            for follower, queue in followers:
                queue.add_request(follower)

    def _unbroken_spans(self, request: Any) -> list[range]:
        """Where no chunk may end: inside an image, for a model whose attention looks both ways there."""
        if not self._scheduler.scheduler_config.disable_chunked_mm_input:
            return []
        spans = [item.mm_position for item in request.mm_features or ()]
        return [range(span.offset + 1, span.offset + span.length) for span in spans]

    def _chunk_tokens(self, request: Any, start: int, tokens: int) -> int:
        if start < request.num_prompt_tokens:
            name = request.request_id
            waits = name in self._resting or self._order.turns_cold(name, start)
            tokens = 0 if waits else self.placer.clip(request, start, tokens)
        return self._clip(request, start, tokens)  # type: ignore[no-any-return]

    def _end(self, request: Any) -> None:
        is_placing = self._requests.pop(request.request_id, None) and request.warmpod_placing
        single_use = self.placer.single_use_blocks(request) if is_placing else []
        self._free(request)
        self.placer.release(request)
        if is_placing:
            # vLLM frees a checkpoint once the request is past it, and so would evict it long before its attention.
            own = own_checkpoints(self._layout, request.num_prompt_tokens)
            self.placer.reorder(request, [*own, *request.warmpod_checkpoints], last=True)
            self.placer.reorder(request, request.warmpod_superseded, last=False)
            self.placer.requeue(single_use, last=False)
        self._order.remove(request.request_id)
