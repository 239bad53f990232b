"""Deletes from the store what this cluster's purges cover.

A name does not say who wrote its piece, and another cluster goes on writing under the names that a purge covers. So
each server is swept once for a purge. After that, only the pieces that this cluster's own pods report are deleted.
"""

import hmac
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from redis import RedisError

from cluster.index import leases
from cluster.index.control_state import ControlCopy
from cluster.index.schema import Names
from cluster.pool.store.names import Piece, is_purged
from cluster.pool.store.room import StoreFull
from cluster.pool.store.servers import Backend, Server
from cluster.protocol.tenancy import Purges

LATE_WRITES_S = 600  # for this long after a purge, a report that is lost may have named a piece that it covers
PODS_POLL_S = 1


class Purger:
    def __init__(self, redis: leases.Client, names: Names, backend: Backend, secret: str) -> None:
        self.purged_ms = 0  # every server has been swept for the purges up to this time
        self._redis = redis
        self._names = names
        self._backend = backend
        self._control = ControlCopy(redis, names, secret)
        self._purges = Purges({})
        # Each server holds the time of the last purge that it was swept for, so a new evictor does not sweep again.
        cluster_digest = hmac.digest(secret.encode(), names.key("store", "inbox").encode(), "sha256")
        self._marker = f"purged-{cluster_digest.hex()[:16]}"
        self._late: set[str] = set()  # kept until a scan, since their deletion may fail
        self._sweep_again_after_ms: int | None = None
        self._pods: set[str] = set()
        self._pods_due_at = 0.0
        self._index_was_away = False

    async def follow(self) -> bool:
        """Returns whether a sweep has become due."""
        latest_ms = self._purges.latest_ms
        number = self._control.current.number
        try:
            await self._control.read()
            if self._control.current.number != number:
                self._purges = Purges(self._control.current.purges)
            reports_were_lost = await self._reports_were_lost()
        except (RedisError, OSError):
            self._index_was_away = True
            reports_were_lost = False  # until the index is back
        if reports_were_lost:
            self._sweep_again_after_ms = self._sweep_again_after_ms or _late_writes_since_ms()
        return reports_were_lost or self._purges.latest_ms > latest_ms

    async def _reports_were_lost(self) -> bool:
        """A pod can end between a write and its report, and keeps only its last reports while the index is away."""
        if self._purges.latest_ms <= _late_writes_since_ms():
            self._pods = set()
            self._index_was_away = False
            return False
        if time.monotonic() < self._pods_due_at:
            return False
        pods = set(await leases.read(self._redis, self._names, "pods"))
        was_lost = self._index_was_away or bool(self._pods - pods)
        self._pods = pods
        self._pods_due_at = time.monotonic() + PODS_POLL_S
        self._index_was_away = False
        return was_lost

    def find_late(self, reported: Iterable[str]) -> list[str]:
        """Those of our pods' pieces that requests from before a purge have written. The caller deletes them."""
        late = _covered(reported, self._purges)
        self._late.update(late)
        return late

    def sweep(self) -> None:
        """It blocks. A server that is down is swept by the first call after it is back."""
        times_ms = self._control.current.purges
        late = list(self._late)
        if not times_ms:
            return
        servers = self._backend.servers().values()
        for server in filter(None, servers):
            server.delete(late)
            self._sweep(server, times_ms)
        self._sweep_again_after_ms = None
        if all(servers):
            self._late.difference_update(late)
            self.purged_ms = max(times_ms.values())

    def _sweep(self, server: Server, times_ms: Mapping[str, int]) -> None:
        marker = bytes(server.get(self._marker) or b"")
        swept_ms = int(marker) if marker.isdigit() else 0
        if self._sweep_again_after_ms:
            swept_ms = min(swept_ms, self._sweep_again_after_ms)
        due = Purges({tenant: time_ms for tenant, time_ms in times_ms.items() if time_ms > swept_ms})
        if due.latest_ms:
            server.delete(_covered(server.scan(), due))
            with suppress(StoreFull):  # it is then swept again, but meanwhile no other cluster can write either
                server.put(self._marker, memoryview(b"%d" % due.latest_ms))


def _covered(names: Iterable[str], purges: Purges) -> list[str]:
    if not purges.latest_ms:
        return []
    return [name for name in names if (piece := Piece.parse(name)) and is_purged(piece.entry, purges)]


def _late_writes_since_ms() -> int:
    return int((time.time() - LATE_WRITES_S) * 1000)
