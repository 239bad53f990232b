"""Lets as much work through as a model's pods have slots for. The rest waits, within bounds, by class and by tenant.

A request takes as many places as it weighs. The places of lower classes do not count against it, since a pod preempts
those requests for it.
"""

import asyncio
from bisect import insort
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from math import ceil, inf
from operator import attrgetter

from cluster.config.classes import BATCH, LEVELS, RequestClass
from cluster.config.settings import Config
from cluster.router.live_fleet import LiveFleet
from cluster.router.refusal import Refusal

HEADROOM = 1.25  # so that a slot never stands empty while the next request is on its way
TENANTS_SHARE = 0.9  # no tenant takes the last slots, but for batch work, which is in no hurry
REQUESTS_SHARE = 0.75  # nor does one request, as on a pod
CLASS_SHARE = 0.05  # of the slots: each class gets this many places, whatever the higher ones hold
BATCH_PATIENCE = 10  # batch work may wait this many times `queue_s`
WINDOW_WAITERS = 8  # of one batch job at each router, so that it is there when a place comes free
WAITING_BYTES = 512 << 20
ADMITTED_BYTES = 1 << 30  # of the bodies that are kept, since their requests may yet move to another pod


@dataclass(eq=False)
class QueuedRequest:
    tenant: str | None
    weight: int
    body_bytes: int
    request_class: RequestClass = "standard"
    priority: int = 0  # the lowest goes first
    admitted: asyncio.Future[bool] = field(default_factory=asyncio.Future)
    places: int = 0  # once it is inside


class _ClassQueue:
    def __init__(self, is_batch: bool) -> None:
        self.is_batch = is_batch
        self.inside: Counter[str | None] = Counter()  # places, by tenant
        self.admitted_bytes = 0
        self.queues: dict[str | None, list[QueuedRequest]] = {}
        self.waiting_bytes = 0
        self._waiting_weight: Counter[str | None] = Counter()
        self._heavy_places = 0  # of the requests that take several

    def enqueue(self, request: QueuedRequest) -> None:
        insort(self.queues.setdefault(request.tenant, []), request, key=attrgetter("priority"))
        self._waiting_weight[request.tenant] += request.weight
        self.waiting_bytes += request.body_bytes

    def next(self, share: float, has_tenants: bool) -> QueuedRequest | None:
        """Of the tenant that has the fewest places, unless another's priority is better.

        Heavy requests together never take the headroom, so plain ones pass them. They keep their own order.
        """
        tenants_most = max(int(share * TENANTS_SHARE), 1) if has_tenants and share and not self.is_batch else inf
        heavy_waits = False
        for tenant in sorted(self.queues, key=lambda tenant: (self.queues[tenant][0].priority, self.inside[tenant])):
            if self.inside[tenant] >= tenants_most:
                continue
            for request in self.queues[tenant]:
                places = _places(request, share)
                if places == 1:
                    return request
                heavy_waits = heavy_waits or self._heavy_places + places > min(share, tenants_most)
                if heavy_waits:
                    continue
                if self.inside[tenant] + places > tenants_most:
                    break  # its tenant's later requests wait too, or it would never find room
                return request
        return None

    def admit(self, request: QueuedRequest, share: float) -> None:
        self.admitted_bytes += request.body_bytes
        request.places = _places(request, share)
        self.count(request, request.places)
        self.answer(request, True)

    def drop_one(self, arriving_tenant: str | None) -> None:
        """The last request of the tenant that has the most waiting."""
        tenant = max(self.queues, key=lambda each: (self._waiting_weight[each], each == arriving_tenant))
        self.answer(self.queues[tenant][-1], False)

    def count(self, request: QueuedRequest, places: int) -> None:
        self.inside[request.tenant] += places
        if request.places > 1:
            self._heavy_places += places

    def answer(self, request: QueuedRequest, admitted: bool) -> None:
        queue = self.queues.pop(request.tenant)
        queue.remove(request)
        if queue:
            self.queues[request.tenant] = queue  # now behind the tenants that it ties with
        self._waiting_weight[request.tenant] -= request.weight
        self.waiting_bytes -= request.body_bytes
        request.admitted.set_result(admitted)


class AdmissionQueue:
    def __init__(self, config: Config, slots: Callable[[], float]) -> None:
        """`slots` gives this router's share of them."""
        self._limits = config.limits
        self._slots = slots
        self.has_tenants = bool(config.tenants)
        self._by_class = {name: _ClassQueue(level == BATCH) for name, level in LEVELS.items()}  # from the highest

    @property
    def waiting(self) -> int:
        return sum(len(queue) for each in self._by_class.values() for queue in each.queues.values())

    def batch_window(self, tenant: str | None) -> int:
        """How many batch requests of that tenant would keep this router's places full, with a few waiting."""
        own_places = self._by_class["batch"].inside[tenant]
        free_places = ceil(self._slots() * HEADROOM) - sum(each.inside.total() for each in self._by_class.values())
        return max(own_places + free_places, 1) + min(WINDOW_WAITERS, self._limits.queue // 4)

    @asynccontextmanager
    async def admission(self, request: QueuedRequest) -> AsyncIterator[Callable[[], None]]:
        """Yields a function to call once the request's body has been freed."""
        queue = self._by_class[request.request_class]
        try:
            self._enqueue(request)
            if not request.admitted.done():
                patience = BATCH_PATIENCE if queue.is_batch else 1
                await asyncio.wait([request.admitted], timeout=patience * self._limits.queue_s)
            if not request.places:
                raise Refusal(429, "The cluster is at its capacity. Try again shortly.")
            yield partial(self._uncount_body, request)
        finally:
            if not request.admitted.done():
                queue.answer(request, False)
            if request.places:
                queue.count(request, -request.places)
                self._uncount_body(request)

    def admit_waiting(self) -> None:
        """With no pod, all go on to be told so."""
        if not any(queue.queues for queue in self._by_class.values()):
            return
        share = self._slots()
        free_places = ceil(share * HEADROOM) if share else inf
        free_bytes = ADMITTED_BYTES
        for queue in self._by_class.values():
            most_places = max(free_places, ceil(share * CLASS_SHARE))
            while queue.inside.total() < most_places and queue.admitted_bytes < max(free_bytes, 1):
                if not (request := queue.next(share, self.has_tenants)):
                    break
                queue.admit(request, share)
            free_places -= queue.inside.total()
            free_bytes -= queue.admitted_bytes

    def _uncount_body(self, request: QueuedRequest) -> None:
        self._by_class[request.request_class].admitted_bytes -= request.body_bytes
        request.body_bytes = 0
        self.admit_waiting()

    def _enqueue(self, request: QueuedRequest) -> None:
        """A full queue drops a request of the lowest class."""
        queues = self._by_class.values()
        self._by_class[request.request_class].enqueue(request)
        self.admit_waiting()
        while self.waiting > self._limits.queue or sum(queue.waiting_bytes for queue in queues) > WAITING_BYTES:
            next(queue for queue in reversed(queues) if queue.queues).drop_one(request.tenant)


class AdmissionQueues:
    """One for each model."""

    def __init__(self, config: Config, fleet: LiveFleet) -> None:
        self._model_of = fleet.model_of
        self._by_model = {model: AdmissionQueue(config, partial(fleet.own_slots, model)) for model in fleet.models}

    @property
    def waiting(self) -> int:
        return sum(queue.waiting for queue in self._by_model.values())

    def share_among_tenants(self, has_tenants: bool) -> None:
        for queue in self._by_model.values():
            queue.has_tenants = has_tenants

    def of(self, name: str | None) -> AdmissionQueue:
        """By a request's `model`."""
        return self._by_model[self._model_of(name)]

    def admit_waiting(self) -> None:
        for queue in self._by_model.values():
            queue.admit_waiting()


def _places(request: QueuedRequest, share: float) -> int:
    return max(min(request.weight, int(share * REQUESTS_SHARE)), 1)
