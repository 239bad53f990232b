"""What a router keeps of its requests in Redis, so that every router shows the same: the latest, and their sums."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from msgspec import msgpack
from redis import RedisError

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.schema import (
    LEASE_S,
    RECENT_REQUESTS,
    RECORDS_KEPT_S,
    RENEW_S,
    Names,
    Progress,
    RequestRecord,
    RunningRequest,
)
from cluster.index.waking import wait_at_most

WRITE_EVERY_S = 0.05


class SharedRecords:
    def __init__(self, redis: leases.Client, names: Names, router_id: str) -> None:
        self.progress = Progress(0, Counters())  # its number counts the requests
        self._redis = redis
        self._names = names
        self._router_id = router_id
        self._unsent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self._added = asyncio.Event()

    def add(self, record: RequestRecord, counters: Counters) -> None:
        self.progress = Progress(self.progress.number + 1, self.progress.counters + counters)
        self._unsent.append(record)
        self._added.set()

    async def put_running(self, running: list[RunningRequest]) -> None:
        with suppress(RedisError, OSError):  # status reports it
            await self._redis.set(self._names.running(self._router_id), msgpack.encode(running), ex=LEASE_S)

    async def run(self) -> None:
        """An idle router writes its sums too, since Redis may have refused or lost them."""
        while leases.not_cancelled():
            await wait_at_most(self._added, RENEW_S)
            await self.write()
            await asyncio.sleep(WRITE_EVERY_S)

    async def write(self) -> None:
        self._added.clear()
        if not self.progress.number:
            return
        names = self._names
        pipe = self._redis.pipeline()
        self.progress.at = time.time()
        pipe.hset(names.progress, self._router_id, msgpack.encode(self.progress)).expire(names.progress, RECORDS_KEPT_S)
        if self._unsent:
            pipe.lpush(names.recent, *map(msgpack.encode, self._unsent))
            pipe.ltrim(names.recent, 0, RECENT_REQUESTS - 1).expire(names.recent, RECORDS_KEPT_S)
            self._unsent.clear()
        with suppress(RedisError, OSError):  # status reports it
            await pipe.execute()
