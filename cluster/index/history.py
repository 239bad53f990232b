"""The last hour of counters, and the last requests. They are in Redis, so that every router gives the same."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import msgpack

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.schema import HISTORY_SAMPLES, RECENT_REQUESTS, SAMPLE_S, UNREADABLE, Names, RequestRecord

T = TypeVar("T")
PAGE_REQUESTS = 500


def decode_all(records: dict[Any, bytes], record_type: type[T]) -> dict[Any, T]:
    """Leaves out what cannot be read: its owner writes it again."""
    decoded = {}
    for member, record in records.items():
        with suppress(*UNREADABLE):
            decoded[member] = msgpack.decode(record, type=record_type)
    return decoded


class History:
    """Times are seconds by Redis's clock. Counters go by a pod's id, or by one of `TOTALS` and `USAGE`."""

    def __init__(self, redis: leases.Client, names: Names) -> None:
        self._redis = redis
        self._names = names

    async def now(self) -> float:
        seconds, microseconds = await self._redis.time()
        return float(seconds + microseconds / 1e6)

    async def add(self, counters: Mapping[str, Counters]) -> None:
        """Every router tries. The id is the period's, so Redis takes the first, and all samples are of one moment."""
        slot_ms = int(await self.now()) // SAMPLE_S * SAMPLE_S * 1000
        pipe = self._redis.pipeline()
        for name, each in counters.items():
            key = self._names.history(name)
            pipe.xadd(key, {"counters": msgpack.encode(each)}, f"{slot_ms}-0", maxlen=HISTORY_SAMPLES)
            pipe.expire(key, HISTORY_SAMPLES * SAMPLE_S)
        await pipe.execute(raise_on_error=False)

    async def since(self, start: float, name: str) -> dict[float, Counters]:
        return _samples(await self._redis.xrange(self._names.history(name), min=int(start * 1000)))

    async def first_moment(self, start: float, name: str) -> float | None:
        """That of the first sample from `start` on."""
        entries = await self._redis.xrange(self._names.history(name), min=int(start * 1000), count=1)
        return next(iter(_samples(entries)), None)

    async def first_from(self, start: float, name: str) -> Counters | None:
        entries = await self._redis.xrange(self._names.history(name), min=int(start * 1000), count=1)
        return next(iter(_samples(entries).values()), None)

    async def last_before(self, moment: float, names: list[str]) -> list[Counters]:
        """Zero for a pod that had not started."""
        pipe = self._redis.pipeline(transaction=False)
        for name in names:
            pipe.xrevrange(self._names.history(name), max=int(moment * 1000), count=1)
        return [next(iter(_samples(entries).values()), Counters()) for entries in await pipe.execute()]

    async def recent(self, most: int, since: float, pod: str = "", request_id: str = "") -> list[RequestRecord]:
        """From the newest."""
        found: list[RequestRecord] = []
        wanted = (request_id or pod).encode()  # most records can be passed over without decoding them
        page_requests = PAGE_REQUESTS if wanted else most
        for start in range(0, RECENT_REQUESTS, page_requests):
            page = await self._redis.lrange(self._names.recent, start, start + page_requests - 1)
            likely = {place: record for place, record in enumerate(page) if wanted in record}
            for each in decode_all(likely, RequestRecord).values():
                if each.at < since:
                    return found[:most]
                if pod in ("", each.pod) and request_id in ("", each.request_id) and each not in found:
                    found.append(each)
            if len(found) >= most or len(page) < page_requests:
                break
        return found[:most]


def _samples(entries: list[tuple[bytes, dict[bytes, bytes]]]) -> dict[float, Counters]:
    records = {int(name.partition(b"-")[0]) / 1000: fields.get(b"counters", b"") for name, fields in entries}
    return decode_all(records, Counters)
