"""Bounds the time that a bad store can cost."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from redis import RedisError

T = TypeVar("T")
PAUSE_S = 2.0

log = logging.getLogger(__name__)


class StoreFault(Exception):
    pass


class Guard:
    """Runs calls on threads of its own, since a call on a stalled mount cannot be interrupted, only left behind.

    After a fault it refuses all calls for a moment, so that each waiting request does not pay the deadline in turn.
    """

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "warmpod-store")
        self._paused_until = 0.0

    def start(self, call: Callable[..., T], *args: Any) -> Future[T]:
        if time.monotonic() < self._paused_until:
            raise StoreFault
        return self._threads.submit(call, *args)

    def finish(self, future: Future[T], deadline: float) -> T:
        try:
            return future.result(max(deadline - time.monotonic(), 0))
        except (OSError, RedisError) as error:  # TimeoutError is an OSError
            future.cancel()
            self._paused_until = time.monotonic() + PAUSE_S
            log.warning("The shared store failed: %r", error)
            raise StoreFault from error

    def call(self, deadline: float, call: Callable[..., T], *args: Any) -> T:
        return self.finish(self.start(call, *args), deadline)
