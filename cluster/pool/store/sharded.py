"""A store of several Redis servers, each with a share of the entries.

Entries are placed by rendezvous hashing, so the servers' order does not matter, and adding or removing one moves only
its own share. While a server is down its share goes to the others: a prefix is spread over all of them, so a gap that
could not be filled would end every hit.
"""

import hashlib
import logging
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from redis import exceptions as redis_errors

from cluster.config.store_urls import server_name
from cluster.index.redis_client import ReplicaError
from cluster.pool.store.names import Piece
from cluster.pool.store.servers import Backend, RedisBackend, Server

BUCKETS = 16384
# Of silence from one server. Each is less than callers give the whole store, so one server cannot trip their breakers.
LOOK_UP_S = 0.3
READ_S = 1.5
PING_EVERY_S = 0.5
UNUSABLE = (redis_errors.ConnectionError, redis_errors.TimeoutError, OSError)

log = logging.getLogger(__name__)


class _Shard:
    def __init__(self, url: str) -> None:
        self.name = server_name(url)
        self.for_look_ups = RedisBackend(url, LOOK_UP_S)
        self.for_reads = RedisBackend(url, READ_S)
        self.for_the_rest = RedisBackend(url)
        self._down = threading.Lock()  # held for as long as it is down
        self.is_replica = False  # which counts as down

    @property
    def is_down(self) -> bool:
        return self._down.locked()

    @contextmanager
    def surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except UNUSABLE as error:
            if self._down.acquire(blocking=False):
                self.is_replica = isinstance(error, ReplicaError)
                log.warning("The store's server %s is left out until it answers: %r", self.name, error)
                threading.Thread(target=self._wait_until_up, name="warmpod-store-ping", daemon=True).start()

    def ping(self) -> None:
        if not self.is_down:
            with self.surviving_failure():
                self.for_reads.check_writable()

    def spare_bytes(self) -> int | None:
        if not self.is_down:
            with self.surviving_failure():
                return self.for_reads.spare_bytes().get("")
        return None

    def _wait_until_up(self) -> None:
        while not self._takes_writes():
            time.sleep(PING_EVERY_S)
        self.for_reads.disconnect()  # it may lead to a former primary
        self.is_replica = False
        self._down.release()

    def _takes_writes(self) -> bool:
        try:
            self.for_look_ups.check_writable()
        except (redis_errors.RedisError, OSError) as error:
            self.is_replica = isinstance(error, ReplicaError)
            return False
        return True


class ShardedBackend(Backend):
    """It fails only when no server is left."""

    def __init__(self, urls: list[str]) -> None:
        self._servers = list(map(_Shard, urls))
        self._ranked: dict[int, list[_Shard]] = {}  # by bucket

    def has(self, names: Sequence[str]) -> list[bool]:
        found: dict[str, bool] = {}
        for server, share in self._shares(names).items():
            with server.surviving_failure():
                found.update(zip(share, server.for_look_ups.has(share), strict=True))
        return [found.get(name, False) for name in names]

    def get(self, name: str) -> memoryview | None:
        server = self._home(name)
        with server.surviving_failure():
            return server.for_reads.get(name)
        return None

    def put(self, name: str, data: memoryview) -> None:
        for _ in self._servers:
            server = self._home(name)
            with server.surviving_failure():
                return server.for_the_rest.put(name, data)
        raise ConnectionError("none of its servers takes a write")

    def delete(self, names: Sequence[str]) -> None:
        for server, share in self._shares(names).items():
            with server.surviving_failure():
                server.for_the_rest.delete(share)

    def scan(self) -> dict[str, int]:
        """It also deletes what lies where no reader looks, such as pieces written while their own server was down."""
        sizes: dict[str, int] = {}
        for server in self._servers:
            if not server.is_down:
                with server.surviving_failure():
                    found = server.for_the_rest.scan()
                    strays = {name for name in found if Piece.parse(name) and self._home(name) is not server}
                    server.for_the_rest.delete(list(strays))
                    sizes.update((name, size_bytes) for name, size_bytes in found.items() if name not in strays)
                    continue
                raise ConnectionError(f"{server.name} failed during a scan")  # its share must not pass for empty
        return sizes

    def server_of(self, name: str) -> str:
        return self._likeliest_home(name).name

    def footprint_bytes(self, name: str, size_bytes: int) -> int:
        return self._likeliest_home(name).for_reads.footprint_bytes(name, size_bytes)

    def spare_bytes(self) -> dict[str, int]:
        with ThreadPoolExecutor(len(self._servers)) as threads:
            answers = zip(self._servers, threads.map(_Shard.spare_bytes, self._servers), strict=True)
        return {server.name: spare_bytes for server, spare_bytes in answers if spare_bytes is not None}

    def servers(self) -> dict[str, Server | None]:
        with ThreadPoolExecutor(len(self._servers)) as threads:
            list(threads.map(_Shard.ping, self._servers))
        return {server.name: None if server.is_down else server.for_the_rest for server in self._servers}

    def replicas(self) -> list[str]:
        return sorted(server.name for server in self._servers if server.is_replica)

    def _shares(self, names: Sequence[str]) -> dict[_Shard, list[str]]:
        shares = defaultdict(list)
        for name in names:
            shares[self._home(name)].append(name)
        return shares

    def _home(self, name: str) -> _Shard:
        for server in self._rank(name):
            if not server.is_down:
                return server
        raise ConnectionError("none of its servers answers")

    def _likeliest_home(self, name: str) -> _Shard:
        ranked = self._rank(name)
        return next((server for server in ranked if not server.is_down), ranked[0])

    def _rank(self, name: str) -> list[_Shard]:
        entry = name.rpartition("-")[0]  # its pieces stay together
        bucket = zlib.crc32(entry.encode()) % BUCKETS
        if bucket not in self._ranked:
            self._ranked[bucket] = sorted(
                self._servers, key=lambda server: hashlib.sha256(f"{server.name} {bucket}".encode()).digest()
            )
        return self._ranked[bucket]
