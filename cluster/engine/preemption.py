"""Gives a scheduler's slots and memory to the highest class that lacks them.

While a request of a higher class waits or prefills, no lower one starts. If it finds no slot or no memory, lower ones
are preempted. They wait at the head of their class, and go on from the cache.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from vllm.v1.request import RequestStatus

from cluster.config.classes import INTERACTIVE
from cluster.config.patching import replace_name, replaced

# Once a class's oldest request has been kept waiting for this long, it ranks as interactive until it ends.
STARVED_S = 10.0
FREEING_STEPS = 4  # a preempted request's blocks are free only once the steps in flight, and their copies, have ended
LEVEL_PRIORITIES = 1 << 64  # vLLM takes a priority of 64 bits from a client
QUEUES = ("skipped_waiting", "kv_holding_waiting", "async_kv_waiting", "waiting")  # each release has some of them
Waiting = list[tuple[Any, Any]]  # requests, each with its queue

level_of = attrgetter("warmpod_level")


class Preemption:
    """A request has its class in `warmpod_level`, and its tenant in `warmpod_tenant`."""

    def __init__(self, scheduler: Any, around: Callable[[Any], Any], is_due: Callable[[str], bool]) -> None:
        """`around` gives a context for each preemption. `is_due` says whether it is a waiting prefill's turn."""
        self.counts: Counter[str] = Counter()  # by the field of `Counters`
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._around = around
        self._is_due = is_due
        self._queues = [getattr(scheduler, name) for name in QUEUES if hasattr(scheduler, name)]
        self._slots = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        self._by_level: dict[int, dict[str, Any]] = {}  # the unfinished requests, from the oldest
        self._preempted: dict[Any, int] = {}  # with the tokens that each had computed
        self._starved_s: dict[int, float] = {}  # by level, for its oldest request
        self._promoted: dict[int, Any] = {}  # by the level that each came from
        self._stepped_at: float | None = None
        self._needed_blocks = 0  # by the last allocation that was tried
        self._lacking_blocks: dict[int, int] = {}  # by level, in the last step
        self._freeing_steps = 0
        self._preempt = replace_name(scheduler, "_preempt_request", self._preempt_keeping_cache)
        self._free = replace_name(scheduler, "_free_blocks", self._end)

    @property
    def has_several_classes(self) -> bool:
        return len(self._by_level) > 1

    def add(self, request: Any) -> None:
        """Call it before the scheduler has the request. With vLLM's priorities, the class then comes before them."""
        request.priority += request.warmpod_level * LEVEL_PRIORITIES
        self._by_level.setdefault(request.warmpod_level, {})[request.request_id] = request

    @contextmanager
    def step(self) -> Iterator[None]:
        """For a step with several classes. Those that may not start stay out of the queues while they are read."""
        self._promote_starved()
        running = self._scheduler.running
        running.sort(key=level_of)  # vLLM gives its budget to the first, and takes memory from the last
        waiting = self._waiting()
        starting = [request for request, _ in waiting] + [request for request in running if request.is_prefill_chunk]
        level = min(map(level_of, starting), default=INTERACTIVE)
        self._make_room([request for request, _ in waiting if request.warmpod_level == level], level)
        lower = sorted(
            (pair for pair in self._waiting() if level_of(pair[0]) > level), key=lambda pair: level_of(pair[0])
        )
        for queue in self._queues:
            queue.remove_requests({request for request, own_queue in lower if own_queue is queue})
        may_start = self._may_start([request for request in starting if request.warmpod_level == level], level)
        _enqueue([pair for pair in lower if may_start(pair[0])])
        held_back = [pair for pair in lower if not may_start(pair[0])]
        try:
            with self._noting_lack():
                yield
        finally:
            _enqueue(held_back)

    def end_step(self, step: Any) -> None:
        """Call it once each step is planned."""
        if not self.has_several_classes:
            self._stepped_at = None
            self._lacking_blocks = {}
        for request in [each for each in self._preempted if each.request_id in step.num_scheduled_tokens]:
            start = request.num_computed_tokens - step.num_scheduled_tokens[request.request_id]
            self.counts["recomputed_tokens"] += max(self._preempted.pop(request) - start, 0)

    def _waiting(self) -> Waiting:
        waiting = [(request, queue) for queue in self._queues for request in queue]
        return [pair for pair in waiting if pair[0].status != RequestStatus.WAITING_FOR_STREAMING_REQ]

    def _free_slots(self) -> int:
        return int(self._slots - len(self._scheduler.running) - self._scheduler.num_waiting_for_streaming_input)

    def _make_room(self, waiting: list[Any], level: int) -> None:
        wanted_slots = sum(self._is_due(request.request_id) for request in waiting)
        self._freeing_steps = max(self._freeing_steps - 1, 0)
        lacking_blocks = 0 if self._freeing_steps else self._lacking_blocks.get(level, 0)
        while (wanted_slots > self._free_slots() or lacking_blocks > 0) and (victim := self._victim(level)):
            tables = self._manager.get_blocks(victim.request_id).blocks
            lacking_blocks -= sum(block.ref_cnt == 1 and not block.is_null for table in tables for block in table)
            self._freeing_steps = FREEING_STEPS
            self._scheduler.running.remove(victim)
            self._scheduler._preempt_request(
                victim, time.monotonic(), drop_stale_output=self._scheduler.requires_kv_delivery
            )

    def _victim(self, level: int) -> Any:
        """The newest of the lowest class, from the tenant that runs the most. Those that would lose work come last."""
        running = self._scheduler.running
        if not running or running[-1].warmpod_level <= level:
            return None
        lowest = [request for request in running if request.warmpod_level == running[-1].warmpod_level]
        by_tenant = Counter(request.warmpod_tenant for request in lowest)

        def fitness(request: Any) -> tuple[bool, int]:
            params = request.sampling_params or request.pooling_params
            resumes = not (request.is_prefill_chunk or params.skip_reading_prefix_cache)
            return resumes, by_tenant[request.warmpod_tenant]

        return max(reversed(lowest), key=fitness)

    def _may_start(self, starting: list[Any], level: int) -> Callable[[Any], bool]:
        """Which requests of lower classes may start, while these of the highest are starting."""
        if level in self._lacking_blocks:
            # A restored request holds its blocks while it waits, and can be preempted only once it runs.
            return lambda request: request.num_computed_tokens > 0 or _is_restoring(request)
        leaves_device_idle = all(map(_is_restoring, starting)) and self._free_slots() > len(starting)
        # The workers must see one step without a preempted request.
        return lambda request: leaves_device_idle and request.request_id not in self._scheduler.reset_preempted_req_ids

    @contextmanager
    def _noting_lack(self) -> Iterator[None]:
        """vLLM only says that it cannot allocate a request's blocks, and not how many it lacks."""
        manager = self._manager
        pool = manager.block_pool
        self._lacking_blocks = {}

        def count_needed(*args: Any, **options: Any) -> int:
            self._needed_blocks = int(vllms_count(*args, **options))
            return self._needed_blocks

        def allocate(request: Any, *args: Any, **options: Any) -> Any:
            self._needed_blocks = 0
            blocks = vllms_allocate(request, *args, **options)
            # A number above the whole pool's says that the request must wait one step for another's checkpoint.
            if blocks is None and 0 < self._needed_blocks <= pool.num_gpu_blocks:
                kept_blocks = options.get("reserved_blocks", 0) + manager.watermark_blocks
                lacking_blocks = self._needed_blocks + kept_blocks - pool.get_num_free_blocks()
                if request.status != RequestStatus.RUNNING:  # for a running one, vLLM preempts by itself
                    self._lacking_blocks[request.warmpod_level] = lacking_blocks
            return blocks

        with (
            replaced(manager.coordinator, "get_num_blocks_to_allocate", count_needed) as vllms_count,
            replaced(manager, "allocate_slots", allocate) as vllms_allocate,
        ):
            yield

    def _promote_starved(self) -> None:
        now = time.monotonic()
        step_s = now - (self._stepped_at or now)
        self._stepped_at = now
        for level in sorted(self._by_level)[1:]:
            oldest = next(iter(self._by_level[level].values()))
            is_answering = oldest.status == RequestStatus.RUNNING and not oldest.is_prefill_chunk
            if is_answering or level in self._promoted:
                continue
            self._starved_s[level] = self._starved_s.get(level, 0) + step_s
            if self._starved_s[level] >= STARVED_S:
                self._promote(oldest)

    def _promote(self, request: Any) -> None:
        queues = [queue for each, queue in self._waiting() if each is request]
        for queue in queues:  # with vLLM's priorities it is a heap
            queue.remove_requests({request})
        self._forget(request)
        self._promoted[request.warmpod_level] = request
        request.warmpod_level = INTERACTIVE
        request.priority = -LEVEL_PRIORITIES
        self.add(request)
        for queue in queues:
            queue.prepend_request(request)

    def _preempt_keeping_cache(self, request: Any, *args: Any, **options: Any) -> None:
        """vLLM's own preemptions come this way too."""
        self.counts["preemptions"] += 1
        self._preempted[request] = request.num_computed_tokens
        with self._around(request):
            self._preempt(request, *args, **options)

    def _end(self, request: Any) -> None:
        self._free(request)
        self._forget(request)
        self._preempted.pop(request, None)
        self._promoted = {level: each for level, each in self._promoted.items() if each is not request}

    def _forget(self, request: Any) -> None:
        level = request.warmpod_level
        requests = self._by_level[level]
        if next(iter(requests)) == request.request_id:
            self._starved_s.pop(level, None)
        del requests[request.request_id]
        if not requests:
            del self._by_level[level]


def _is_restoring(request: Any) -> bool:
    return bool(request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)


def _enqueue(waiting: Waiting) -> None:
    for request, queue in waiting:
        queue.add_request(request)
