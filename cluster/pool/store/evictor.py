"""The store's evictor. It evicts from the store and lists it for routers, since Redis evicts without a word.

Pods read and write the store themselves, and leave word of it in the evictor's inbox in the index.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import msgpack
from redis import RedisError

from cluster.index import leases
from cluster.index.publisher import Publisher
from cluster.index.redis_client import ReplicaError
from cluster.index.schema import RENEW_S, STORE_LAYOUT, UNREADABLE, EvictorState, Names
from cluster.pool.store.catalog import Catalog
from cluster.pool.store.purger import Purger
from cluster.pool.store.room import StoreFull
from cluster.pool.store.servers import Backend, Server
from cluster.prefix.holdings import DEVICE
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.reports import StoreNews

T = TypeVar("T")
MARKER = "marker-00"  # when it is missing, the store was emptied
SCAN_EVERY_S = 60  # finds what other clusters wrote, what was deleted by hand, and word that was lost
CHECK_TIMEOUT_S = 3
SCAN_TIMEOUT_S = 300
UNLIST_AFTER_S = 5  # of failures; every router would drop the entries, and load them again after a scan
INBOX_WAIT_MS = 500
INBOX_BATCH = 256
FULL_FOR_S = 3  # a server that has no room for this long, though all its known entries are gone, is scanned and named
NAME_PRIMARY = "In `tier`, give the address that follows the primary server, not that of a replica."
READ_ONLY = f"The shared store is read-only, so nothing is saved there or purged. {NAME_PRIMARY}"


class StoreEvictor:
    def __init__(
        self, redis: leases.Client, names: Names, backend: Backend, budget_bytes: int | None, secret: str = ""
    ) -> None:
        """The budget is for each of the store's servers."""
        self._redis = redis
        self._names = names
        self._backend = backend
        self._budget_bytes = budget_bytes and int(budget_bytes)  # the settings' own type cannot be encoded
        self._budgets_bytes: dict[str, int] = {}  # of each server that answers
        self._allowed_bytes: dict[str, int] = {}  # the same, or less where the server's own limit leaves less
        self._full_since: dict[str, float] = {}
        self._down_since: dict[str, float] = {}
        self._failing_since: float | None = None
        info = PodInfo(id=secrets.token_hex(4), model="", group="", device="", node="", url="", layout=STORE_LAYOUT)
        self._publisher = Publisher(redis, names.of_store, info)
        self._catalog = Catalog(self._publisher.holdings[DEVICE], backend.server_of)
        self._problem: str | None = None
        self._checked_at = self._scan_due_at = 0.0
        self._scanned = False
        self._purger = Purger(redis, names, backend, secret)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for work in (self._publisher.run(), self._keep(), self._keep_lease()):
                group.create_task(work)

    async def _keep(self) -> None:
        while leases.not_cancelled():
            batch = await self._read_inbox()
            if await self._purger.follow():
                self._checked_at = self._scan_due_at = 0.0
            late: list[str] = []
            for record in batch.values():
                with suppress(*UNREADABLE):
                    news = msgpack.decode(record, type=StoreNews)
                    news.used = self._with_footprints(news.used)
                    self._catalog.apply(news)
                    late += self._purger.find_late(name for name, _ in news.used)
            try:
                await self._tend_store(late)
                self._failing_since = None
            except ReplicaError:
                self._problem = READ_ONLY  # its entries can still be read, so they stay listed
                self._failing_since = None
                self._checked_at = 0.0
            except (RedisError, OSError) as error:
                self._note_failure(error)
            self._scanned = True
            if batch or self._publisher.holdings[DEVICE].changed:
                await self._publish(list(batch))

    async def _tend_store(self, late: list[str]) -> None:
        if late:
            self._catalog.apply(StoreNews(lost=late))
            await _off_loop(SCAN_TIMEOUT_S, self._backend.delete, late)
        await self._check_store()
        await self._check_room()
        if evicted := self._catalog.evict(self._allowed_bytes):
            await _off_loop(SCAN_TIMEOUT_S, self._backend.delete, evicted)
        self._problem = (
            _describe_replicas(self._backend.replicas())
            or _describe_down(sorted(self._down_since))
            or _describe_full(self._full_since)
        )

    def _note_failure(self, error: Exception) -> None:
        now = time.monotonic()
        self._problem = f"The shared store fails, so prompts are computed instead: {str(error) or 'it is too slow'}"
        self._checked_at = 0.0
        self._failing_since = self._failing_since or now
        if now - self._failing_since >= UNLIST_AFTER_S:
            self._catalog.lose_all()
            self._scan_due_at = 0.0

    async def _read_inbox(self) -> dict[bytes, bytes]:
        """The oldest items, by their ids."""
        try:
            streams = await self._redis.xread({self._names.store_inbox: 0}, count=INBOX_BATCH, block=INBOX_WAIT_MS)
        except (RedisError, OSError):
            self._scan_due_at = 0.0  # the only way left to learn of writes, and so to keep to the budget
            await asyncio.sleep(RENEW_S)
            return {}
        return {item_id: fields.get(b"news", b"") for _, items in streams for item_id, fields in items}

    def _with_footprints(self, pieces: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
        """A size of 0 stays, since it says that nothing was written."""
        return [(name, size_bytes and self._backend.footprint_bytes(name, size_bytes)) for name, size_bytes in pieces]

    async def _check_room(self) -> None:
        self._allowed_bytes = await self._measure_allowed_bytes()
        now = time.monotonic()
        full = [name for name, allowed_bytes in self._allowed_bytes.items() if not allowed_bytes]
        self._full_since = {name: self._full_since.get(name, now) for name in full}
        if full:  # perhaps of pieces whose writer died before it could report them
            self._scan_due_at = min(self._scan_due_at, now + FULL_FOR_S)

    async def _measure_allowed_bytes(self) -> dict[str, int]:
        spare_bytes = await _off_loop(CHECK_TIMEOUT_S, self._backend.spare_bytes)
        allowed_bytes = dict(self._budgets_bytes)
        for name in allowed_bytes.keys() & spare_bytes.keys():
            room_bytes = max(self._catalog.used_bytes[name] + spare_bytes[name], 0)
            allowed_bytes[name] = min(allowed_bytes[name], room_bytes)
        return allowed_bytes

    async def _check_store(self) -> None:
        now = time.monotonic()
        backend = self._backend
        if now - self._checked_at < RENEW_S:
            return
        self._checked_at = now
        servers = await _off_loop(CHECK_TIMEOUT_S, backend.servers)
        live = {name: server for name, server in servers.items() if server}
        if not live:
            replicas = ", ".join(backend.replicas())
            raise ConnectionError(f"it is read-only on {replicas}" if replicas else "none of its servers answers")
        self._down_since = {name: self._down_since.get(name, now) for name in servers.keys() - live.keys()}
        if not self._budgets_bytes or all(now - since >= UNLIST_AFTER_S for since in self._down_since.values()):
            await self._scan_if_due(live)
        await _off_loop(CHECK_TIMEOUT_S, backend.check_writable)

    async def _scan_if_due(self, live: dict[str, Server]) -> None:
        emptied = [
            server for server in live.values() if not any(await _off_loop(CHECK_TIMEOUT_S, server.has, [MARKER]))
        ]
        servers_changed = live.keys() != self._budgets_bytes.keys()
        if not (emptied or servers_changed or time.monotonic() >= self._scan_due_at):
            return
        self._catalog.apply_scan(await _off_loop(SCAN_TIMEOUT_S, self._scan))
        for server in emptied:
            with suppress(StoreFull):
                await _off_loop(CHECK_TIMEOUT_S, server.put, MARKER, memoryview(b"warmpod"))
        if servers_changed:
            self._catalog.recount()
            self._budgets_bytes = {name: await self._budget_of(name, server) for name, server in live.items()}
        self._scan_due_at = time.monotonic() + SCAN_EVERY_S

    def _scan(self) -> dict[str, int]:
        self._backend.spare_bytes()  # it learns each server's allocator, which decides the footprints
        self._purger.sweep()
        return dict(self._with_footprints(self._backend.scan().items()))

    async def _budget_of(self, name: str, server: Server) -> int:
        used_bytes = self._catalog.used_bytes[name]
        return self._budget_bytes or await _off_loop(CHECK_TIMEOUT_S, server.default_budget_bytes, used_bytes)

    async def _publish(self, read_ids: list[bytes]) -> None:
        """Items leave the inbox only once their effect is published: an empty inbox is part of being settled."""
        with suppress(RedisError, OSError):
            await asyncio.wait_for(self._publisher.flush(), leases.TIMEOUT_S)
            pipe = self._redis.pipeline()
            if read_ids:
                pipe.xdel(self._names.store_inbox, *read_ids)
            await self._renew(pipe)

    async def _keep_lease(self) -> None:
        while leases.not_cancelled():
            if self._scanned:
                with suppress(RedisError, OSError):
                    await self._renew(self._redis.pipeline())
            await asyncio.sleep(RENEW_S / 2)

    async def _renew(self, pipe: Any) -> None:
        budget_bytes = sum(self._allowed_bytes.values()) if self._allowed_bytes else self._budget_bytes or 0
        used_bytes = self._catalog.used_bytes.total()
        state = EvictorState(len(self._catalog), used_bytes, budget_bytes, self._problem, self._purger.purged_ms)
        await leases.renew(pipe, self._names, "evictors", self._publisher.info.id, state).execute()


def _describe_replicas(names: list[str]) -> str | None:
    if not names:
        return None
    return f"The shared store is read-only on {', '.join(names)}. Its other servers take that share. {NAME_PRIMARY}"


def _describe_down(names: list[str]) -> str | None:
    if not names:
        return None
    return f"The shared store gets no answer from {', '.join(names)}. Its other servers take that share meanwhile."


def _describe_full(full_since: dict[str, float]) -> str | None:
    names = [name for name, since in full_since.items() if time.monotonic() - since >= FULL_FOR_S]
    if not names:
        return None
    where = f" on {', '.join(sorted(names))}" if any(names) else ""
    return (
        f"The shared store has no room{where}, though its entries are evicted. "
        "Raise the server's maxmemory, or move its other data elsewhere."
    )


async def _off_loop(timeout_s: float, call: Callable[..., T], *args: Any) -> T:
    return await asyncio.wait_for(asyncio.to_thread(call, *args), timeout_s)
