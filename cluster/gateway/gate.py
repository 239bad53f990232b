"""Lets as many requests through as a model's pods have slots for. The others wait, within bounds, by tenant."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from math import ceil

from cluster.config import Config
from cluster.gateway.errors import Refusal

HEADROOM = 1.25  # so that a slot never stands empty while the next request is on its way
TENANTS_SHARE = 0.9  # no tenant takes the last slots
WAITING_BYTES = 512 << 20
Waiter = tuple[asyncio.Future[bool], int]  # with its body's size


class Gate:
    def __init__(self, config: Config, slots: Callable[[], int]) -> None:
        self._config, self._slots = config, slots
        self._inside: Counter[str | None] = Counter()
        self._queues: dict[str | None, deque[Waiter]] = {}
        self._waiting_bytes = 0

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    async def enter(self, tenant: str | None, body_bytes: int) -> None:
        """After it returns, call `leave`."""
        limits, waiter = self._config.limits, (asyncio.get_running_loop().create_future(), body_bytes)
        self._queues.setdefault(tenant, deque()).append(waiter)
        self._waiting_bytes += body_bytes
        self.open()
        while self.waiting > limits.queue or self._waiting_bytes > WAITING_BYTES:
            longest = max(self._queues, key=lambda each: (len(self._queues[each]), each == tenant))
            self._answer(longest, self._queues[longest][-1], False)
        if not waiter[0].done():
            try:
                await asyncio.wait([waiter[0]], timeout=limits.queue_s)
            except asyncio.CancelledError:
                if waiter[0].done() and waiter[0].result():
                    self.leave(tenant)
                raise
            finally:
                if not waiter[0].done():
                    self._answer(tenant, waiter, False)
        if not waiter[0].result():
            raise Refusal(429, "The cluster is at its capacity. Try again shortly.")

    def leave(self, tenant: str | None) -> None:
        self._inside[tenant] -= 1
        self.open()

    def open(self) -> None:
        """A free place goes to the tenant that has the fewest. With no pod, all go on to be told so."""
        share = self._slots() / self._config.routers
        most = ceil(share * HEADROOM)
        most_of_one = max(int(share * TENANTS_SHARE), 1) if self._config.tenants else most
        while self._queues:
            tenant = min(self._queues, key=self._inside.__getitem__)
            if share and (self._inside.total() >= most or self._inside[tenant] >= most_of_one):
                return
            self._inside[tenant] += 1
            self._answer(tenant, self._queues[tenant][0], True)

    def _answer(self, tenant: str | None, waiter: Waiter, admitted: bool) -> None:
        queue = self._queues.pop(tenant)
        queue.remove(waiter)
        if queue:
            self._queues[tenant] = queue  # now behind the tenants that it ties with
        self._waiting_bytes -= waiter[1]
        waiter[0].set_result(admitted)
