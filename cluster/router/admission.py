"""Lets as much work through as a model's pods have slots for. The rest waits, within bounds, by tenant.

A request takes as many places as it weighs.
"""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from math import ceil

from cluster.config.settings import Config
from cluster.router.live_fleet import LiveFleet
from cluster.router.refusal import Refusal

HEADROOM = 1.25  # so that a slot never stands empty while the next request is on its way
TENANTS_SHARE = 0.9  # no tenant takes the last slots
REQUESTS_SHARE = 0.75  # nor does one request, as on a pod
WAITING_BYTES = 512 << 20
ADMITTED_BYTES = 1 << 30  # of the bodies that are kept, since their requests may yet move to another pod


@dataclass(eq=False)
class _QueuedRequest:
    tenant: str | None
    weight: int
    body_bytes: int
    admitted: asyncio.Future[bool]
    places: int = 0  # once it is inside


class AdmissionQueue:
    def __init__(self, config: Config, slots: Callable[[], float]) -> None:
        """`slots` gives this router's share of them."""
        self._config = config
        self._slots = slots
        self.has_tenants = bool(config.tenants)
        self._inside: Counter[str | None] = Counter()  # places, by tenant
        self._heavy_places = 0  # of the requests that take several
        self._queues: dict[str | None, deque[_QueuedRequest]] = {}
        self._waiting_weight: Counter[str | None] = Counter()
        self._waiting_bytes = 0
        self._admitted_bytes = 0

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    @asynccontextmanager
    async def admission(self, tenant: str | None, weight: int, body_bytes: int) -> AsyncIterator[Callable[[], None]]:
        """Yields a function to call once the request's body has been freed."""
        request = _QueuedRequest(tenant, weight, body_bytes, asyncio.get_running_loop().create_future())
        try:
            self._enqueue(request)
            if not request.admitted.done():
                await asyncio.wait([request.admitted], timeout=self._config.limits.queue_s)
            if not request.places:
                raise Refusal(429, "The cluster is at its capacity. Try again shortly.")
            yield partial(self._uncount_body, request)
        finally:
            if not request.admitted.done():
                self._answer(request, False)
            if request.places:
                self._count(request, -request.places)
                self._uncount_body(request)

    def _uncount_body(self, request: _QueuedRequest) -> None:
        self._admitted_bytes -= request.body_bytes
        request.body_bytes = 0
        if self._queues:
            self.admit_waiting()

    def admit_waiting(self) -> None:
        """Free places go to the tenant that has the fewest. With no pod, all go on to be told so."""
        share = self._slots()
        while self._queues and not (share and self._inside.total() >= ceil(share * HEADROOM)):
            request = self._next(share)
            if request is None or self._admitted_bytes >= ADMITTED_BYTES:
                return
            self._admitted_bytes += request.body_bytes
            request.places = _places(request, share)
            self._count(request, request.places)
            self._answer(request, True)

    def _next(self, share: float) -> _QueuedRequest | None:
        """Heavy requests together never take the headroom, so plain ones pass them. They keep their own order."""
        tenants_most = max(int(share * TENANTS_SHARE), 1) if self.has_tenants and share else float("inf")
        heavy_waits = False
        for tenant in sorted(self._queues, key=self._inside.__getitem__):
            if self._inside[tenant] >= tenants_most:
                return None
            for request in self._queues[tenant]:
                places = _places(request, share)
                if places == 1:
                    return request
                heavy_waits = heavy_waits or self._heavy_places + places > min(share, tenants_most)
                if heavy_waits:
                    continue
                if self._inside[tenant] + places > tenants_most:
                    break  # its tenant's later requests wait too, or it would never find room
                return request
        return None

    def _enqueue(self, request: _QueuedRequest) -> None:
        """A full queue drops the newest request of the tenant that has the most waiting."""
        self._queues.setdefault(request.tenant, deque()).append(request)
        self._waiting_weight[request.tenant] += request.weight
        self._waiting_bytes += request.body_bytes
        self.admit_waiting()
        while self.waiting > self._config.limits.queue or self._waiting_bytes > WAITING_BYTES:
            tenant = max(self._queues, key=lambda each: (self._waiting_weight[each], each == request.tenant))
            self._answer(self._queues[tenant][-1], False)

    def _count(self, request: _QueuedRequest, places: int) -> None:
        self._inside[request.tenant] += places
        if request.places > 1:
            self._heavy_places += places

    def _answer(self, request: _QueuedRequest, admitted: bool) -> None:
        queue = self._queues.pop(request.tenant)
        queue.remove(request)
        if queue:
            self._queues[request.tenant] = queue  # now behind the tenants that it ties with
        self._waiting_weight[request.tenant] -= request.weight
        self._waiting_bytes -= request.body_bytes
        request.admitted.set_result(admitted)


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
            if queue.waiting:
                queue.admit_waiting()


def _places(request: _QueuedRequest, share: float) -> int:
    return max(min(request.weight, int(share * REQUESTS_SHARE)), 1)
