"""The last hour of counters, and the last requests. They are in Redis, so that every router gives the same."""

from contextlib import suppress
from typing import Any, TypeVar

from msgspec import msgpack
from redis import ResponseError

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.schema import HISTORY_SAMPLES, RECORDS_KEPT_S, SAMPLE_S, UNREADABLE, Names, Served

T = TypeVar("T")


def decode_all(records: dict[Any, bytes], record_type: type[T]) -> dict[Any, T]:
    """Leaves out what cannot be read: its owner writes it again."""
    decoded = {}
    for member, record in records.items():
        with suppress(*UNREADABLE):
            decoded[member] = msgpack.decode(record, type=record_type)
    return decoded


class History:
    """Times are seconds by Redis's clock."""

    def __init__(self, redis: leases.Client, names: Names) -> None:
        self._redis, self._names = redis, names

    async def now(self) -> float:
        seconds, microseconds = await self._redis.time()
        return float(seconds + microseconds / 1e6)

    async def add_totals(self, totals: Counters) -> None:
        """Every router tries. The id is the period's, so Redis takes the first and refuses the others."""
        slot_ms, key = int(await self.now()) // SAMPLE_S * SAMPLE_S * 1000, self._names.history()
        with suppress(ResponseError):
            await self._redis.xadd(key, {"counters": msgpack.encode(totals)}, f"{slot_ms}-0", maxlen=HISTORY_SAMPLES)
            await self._redis.expire(key, RECORDS_KEPT_S)

    async def since(self, start: float, pod: str = "") -> dict[float, Counters]:
        return _samples(await self._redis.xrange(self._names.history(pod), min=int(start * 1000)))

    async def last_before(self, moment: float, pods: list[str]) -> list[Counters]:
        """Zero for a pod that had not started. The empty name stands for the totals."""
        pipe = self._redis.pipeline(transaction=False)
        for pod in pods:
            pipe.xrevrange(self._names.history(pod), max=int(moment * 1000), count=1)
        return [next(iter(_samples(entries).values()), Counters()) for entries in await pipe.execute()]

    async def recent(self) -> list[Served]:
        return list(decode_all(dict(enumerate(await self._redis.lrange(self._names.recent, 0, -1))), Served).values())


def _samples(entries: list[tuple[bytes, dict[bytes, bytes]]]) -> dict[float, Counters]:
    records = {int(name.partition(b"-")[0]) / 1000: fields.get(b"counters", b"") for name, fields in entries}
    return decode_all(records, Counters)
