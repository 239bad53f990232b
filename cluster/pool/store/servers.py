"""One place that holds pieces: a Redis or Valkey server, or a folder."""

import os
import secrets
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from redis import exceptions as redis_errors

from cluster.index.redis_client import blocking_client
from cluster.pool.buffers import new_buffer
from cluster.pool.store import room
from cluster.pool.store.large_values import get_value, set_value
from cluster.protocol.reports import PARTIAL_SUFFIX, write_whole

TIMEOUT_S = 5
ABANDONED_AFTER_S = 600
DELETE_BATCH = 10_000


class Backend(ABC):
    """Any thread may call it. Any call may raise `OSError` or `RedisError`, or hang."""

    @abstractmethod
    def has(self, names: Sequence[str]) -> list[bool]: ...

    @abstractmethod
    def get(self, name: str) -> memoryview | None: ...

    @abstractmethod
    def put(self, name: str, data: memoryview) -> None:
        """A reader sees all of it or none. Raises `StoreFull` if the write must wait for the evictor."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    def scan(self) -> dict[str, int]:
        """Every name with its size in bytes, oldest first where that is known."""

    @abstractmethod
    def servers(self) -> "dict[str, Server | None]":
        """By name, with `None` for one that the others stand in for."""

    @abstractmethod
    def server_of(self, name: str) -> str: ...

    def footprint_bytes(self, name: str, size_bytes: int) -> int:
        """What a piece of this size takes from the budget."""
        return size_bytes

    def spare_bytes(self) -> dict[str, int]:
        """For each server with a limit of its own: how much more it should take, or if negative, give up."""
        return {}

    def check_writable(self) -> None:
        """Raises `ReplicaError` if the whole store is a replica."""
        self.delete(["absent-00"])

    def replicas(self) -> list[str]:
        """The servers that are left out because they refuse writes."""
        return []


class Server(Backend):
    @abstractmethod
    def default_budget_bytes(self, used_bytes: int) -> int: ...

    def servers(self) -> "dict[str, Server | None]":
        return {"": self}

    def server_of(self, name: str) -> str:
        return ""


class RedisBackend(Server):
    PREFIX = "warmpod:store:"
    _HAS = "local found = {} for i, key in ipairs(KEYS) do found[i] = redis.call('EXISTS', key) end return found"

    def __init__(self, url: str, timeout_s: float = TIMEOUT_S) -> None:
        # One retry, since the connections of a server that was restarted are dead.
        self._redis = blocking_client(url, timeout_s, retries=1)
        self._allocator = "jemalloc"  # the costlier, until the server has said

    def has(self, names: Sequence[str]) -> list[bool]:
        return list(map(bool, self._redis.eval(self._HAS, len(names), *(self.PREFIX + name for name in names))))

    def get(self, name: str) -> memoryview | None:
        return get_value(self._redis, self.PREFIX + name)

    def put(self, name: str, data: memoryview) -> None:
        reservation = f"{room.bytes_to_reserve(len(data))}:{secrets.token_hex(8)}"
        try:
            answer = self._redis.eval(room.RESERVE, 2, room.RESERVATIONS_KEY, room.WANTED_KEY, reservation)
            if answer == room.TOO_LARGE:
                raise redis_errors.DataError(f"its maxmemory is too small for a piece of {len(data):,} bytes")
            if answer == room.REFUSED:
                raise room.StoreFull
            set_value(self._redis, self.PREFIX + name, data, then=("ZREM", room.RESERVATIONS_KEY, reservation))
        except redis_errors.OutOfMemoryError as error:  # others than pods may write to it
            raise room.StoreFull from error

    def delete(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), DELETE_BATCH):
            self._redis.unlink(*(self.PREFIX + name for name in names[start : start + DELETE_BATCH]))

    def disconnect(self) -> None:
        """The next call looks the server's address up again."""
        self._redis.connection_pool.disconnect(inuse_connections=False)

    def scan(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        keys = self._redis.scan_iter(match=f"{self.PREFIX}*", count=1000)
        while batch := list(islice(keys, 1000)):
            pipe = self._redis.pipeline(transaction=False)
            for key in batch:
                pipe.strlen(key)
            names = (key.decode(errors="replace").removeprefix(self.PREFIX) for key in batch)
            sizes.update(zip(names, pipe.execute(), strict=True))
        return sizes

    def default_budget_bytes(self, used_bytes: int) -> int:
        memory = self._redis.info("memory")
        return int(memory.get("maxmemory", 0) * room.REDIS_FILL or memory.get("total_system_memory", 1 << 32) // 4)

    def footprint_bytes(self, name: str, size_bytes: int) -> int:
        return room.stored_bytes(size_bytes, self._allocator)

    def spare_bytes(self) -> dict[str, int]:
        """Redis's own count includes its clients' buffers, others' keys, and writes that nobody has reported yet."""
        try:
            memory, wanted = self._redis.pipeline(transaction=False).info("memory").get(room.WANTED_KEY).execute()
        except redis_errors.ResponseError:  # INFO may be forbidden or renamed
            return {}
        self._allocator = memory.get("mem_allocator", self._allocator)
        if not memory.get("maxmemory"):
            return {}
        return {"": int(memory["maxmemory"] * room.REDIS_FILL) - memory["used_memory"] - int(wanted or 0)}


class FolderBackend(Server):
    """It keeps to a subfolder, so that nothing else in the operator's folder is ever counted or deleted."""

    def __init__(self, folder: Path) -> None:
        self._root = folder / "warmpod-store"

    def _path(self, name: str) -> str:
        return f"{self._root}/{name.rpartition('-')[0][-2:]}/{name}"

    def has(self, names: Sequence[str]) -> list[bool]:
        return [os.access(self._path(name), os.F_OK) for name in names]

    def get(self, name: str) -> memoryview | None:
        try:
            with open(self._path(name), "rb") as file:
                piece = new_buffer(os.fstat(file.fileno()).st_size)
                return piece[: file.readinto(piece)]
        except FileNotFoundError:
            return None

    def put(self, name: str, data: memoryview) -> None:
        path = Path(self._path(name))
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)  # prompts can be recovered from their cache
        path.parent.mkdir(exist_ok=True)
        write_whole(path, data)

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            Path(self._path(name)).unlink(missing_ok=True)

    def scan(self) -> dict[str, int]:
        return {name: size for _, name, size in sorted(self._files())}

    def _files(self) -> Iterator[tuple[float, str, int]]:
        for path in self._root.glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix != PARTIAL_SUFFIX:
                    yield status.st_mtime, path.name, status.st_size
                elif time.time() - status.st_mtime > ABANDONED_AFTER_S:
                    path.unlink()  # its writer was killed

    def default_budget_bytes(self, used_bytes: int) -> int:
        return (shutil.disk_usage(self._root).free + used_bytes) // 2
