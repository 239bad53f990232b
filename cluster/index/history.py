"""The last hour of counters, and the last requests. They are in Redis, so that every router gives the same."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from itertools import chain
from typing import Any, TypeVar

from msgspec import msgpack

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.schema import (
    HISTORY_SAMPLES,
    RECENT_REQUESTS,
    SAMPLE_S,
    UNREADABLE,
    Names,
    RequestRecord,
    RunningRequest,
)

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

    async def recent(self, most: int, since: float, pod: str = "", only_errors: bool = False) -> list[RequestRecord]:
        """From the newest."""
        found = []
        page_requests = PAGE_REQUESTS if pod or only_errors else min(most, PAGE_REQUESTS)
        async with aclosing(self._records(page_requests, containing=pod)) as records:
            async for each in records:
                if each.at < since:
                    break
                if pod in ("", each.pod) and (each.error or not only_errors):
                    found.append(each)
                if len(found) == most:
                    break
        return found

    async def find_ended(self, id_start: str) -> list[RequestRecord]:
        records = self._records(PAGE_REQUESTS, containing=id_start)
        return [each async for each in records if each.request_id.startswith(id_start)]

    async def find_running(self, id_start: str, routers: list[str]) -> list[RunningRequest]:
        values = await self._redis.mget([self._names.running(router) for router in routers])
        likely = {place: value for place, value in enumerate(values) if value and id_start.encode() in value}
        running = chain.from_iterable(decode_all(likely, list[RunningRequest]).values())
        return [each for each in running if each.request_id.startswith(id_start)]

    async def _records(self, page_requests: int, containing: str) -> AsyncGenerator[RequestRecord, None]:
        """From the newest. Those whose bytes lack the text are passed over without decoding them."""
        wanted = containing.encode()
        seen: set[bytes] = set()  # new requests push a page's last records into the next page
        for start in range(0, RECENT_REQUESTS, page_requests):
            page = await self._redis.lrange(self._names.recent, start, start + page_requests - 1)
            likely = {record: record for record in page if wanted in record and record not in seen}
            seen.update(likely)
            for each in decode_all(likely, RequestRecord).values():
                yield each
            if len(page) < page_requests:
                return


def _samples(entries: list[tuple[bytes, dict[bytes, bytes]]]) -> dict[float, Counters]:
    records = {int(name.partition(b"-")[0]) / 1000: fields.get(b"counters", b"") for name, fields in entries}
    return decode_all(records, Counters)
