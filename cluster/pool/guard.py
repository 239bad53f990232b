"""Bounds the time that a bad store can cost."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from redis import RedisError

from cluster.pool.connections import Breaker

T = TypeVar("T")
MIN_S = 0.5  # that the store gets for a call, however much of the deadline was spent before it was asked
MAX_QUEUE_S = 5.0  # past its deadline; then a call that has not begun is dropped, and the store is not blamed
QUEUE_CHECK_S = 0.05


class StoreFault(Exception):
    pass


@dataclass
class _Times:
    queued_at: float
    started_at: float | None = None


class Guard:
    """Runs calls on threads of its own, since a call on a stalled mount cannot be interrupted, only left behind.

    A call's clock stands still while it waits for a thread, as long as the calls ahead of it are being answered.
    """

    def __init__(self, threads: int, name: str = "The shared store", min_s: float = MIN_S) -> None:
        self._threads = ThreadPoolExecutor(threads, "warmpod-store")
        self._min_s = min_s
        self._breaker = Breaker(name)
        self._times: WeakKeyDictionary[Future[Any], _Times] = WeakKeyDictionary()
        self._last_started_at = 0.0

    @property
    def paused(self) -> bool:
        return self._breaker.paused

    def start(self, call: Callable[..., T], *args: Any) -> Future[T]:
        if self.paused:
            raise StoreFault
        times = _Times(time.monotonic())

        def run() -> T:
            times.started_at = self._last_started_at = time.monotonic()
            return call(*args)

        future = self._threads.submit(run)
        self._times[future] = times
        return future

    def finish(self, future: Future[T], deadline: float) -> T:
        times = self._times[future]
        allowed_s = max(deadline - times.queued_at, self._min_s)
        try:
            started_at = self._wait_for_thread(future, times, allowed_s, deadline + MAX_QUEUE_S)
            return future.result(max(started_at + allowed_s - time.monotonic(), 0))
        except (OSError, RedisError) as error:  # TimeoutError is an OSError
            future.cancel()
            self._breaker.trip(error)
            raise StoreFault from error

    def call(self, deadline: float, call: Callable[..., T], *args: Any) -> T:
        if time.monotonic() > deadline + MAX_QUEUE_S:
            raise StoreFault
        return self.finish(self.start(call, *args), deadline)

    def _wait_for_thread(self, future: Future[Any], times: _Times, allowed_s: float, dropped_at: float) -> float:
        """Returns when the call began."""
        while times.started_at is None:
            now = time.monotonic()
            if (self.paused or now > dropped_at) and future.cancel():
                raise StoreFault
            if now > max(times.queued_at, self._last_started_at) + allowed_s:
                raise TimeoutError("no earlier call has been answered")
            wait([future], QUEUE_CHECK_S)
        return times.started_at
