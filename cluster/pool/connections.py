"""What the clients of the store and of other pods have in common: a circuit breaker, and a list of idle connections."""

import logging
import threading
import time
from math import inf
from typing import Generic, Protocol, TypeVar

PAUSE_S = 2.0

log = logging.getLogger(__name__)


class Breaker:
    """After a fault, calls are refused for a moment, so that each waiting request does not pay the deadline in turn."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._paused_until = 0.0

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def trip(self, error: Exception) -> None:
        if not self.paused:
            log.warning("%s failed: %s: %s", self._name, type(error).__name__, error)
        self._paused_until = time.monotonic() + PAUSE_S


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)


class IdleConnections(Generic[C]):
    """Any thread may call it."""

    def __init__(self) -> None:
        self._idle: list[tuple[str, C, float]] = []
        self._lock = threading.Lock()

    def keep(self, address: str, connection: C, until: float) -> None:
        """`until` is on `time.monotonic`'s clock. After that, the connection is closed instead of being used."""
        with self._lock:
            self._idle.append((address, connection, until))

    def take(self, address: str) -> C | None:
        """The connection to this address that was kept last."""
        with self._lock:
            self._close_expired(time.monotonic())
            for place in reversed(range(len(self._idle))):
                kept_address, connection, _ = self._idle[place]
                if kept_address == address:
                    del self._idle[place]
                    return connection
        return None

    def close(self) -> None:
        with self._lock:
            self._close_expired(inf)

    def _close_expired(self, now: float) -> None:
        for _, connection, until in self._idle:
            if until < now:
                connection.close()
        self._idle = [(address, connection, until) for address, connection, until in self._idle if until >= now]
