"""The cluster's counters. Each pod and each router writes its own running sums, and the totals are the sum of those.

To write a running sum twice does no harm, and the later of two records always wins. So counts stay exact through a
retry, an emptied Redis and a failover, which increments would not. Records that nobody has written for a week are
replaced by their sum.
"""

import time

from msgspec import msgpack

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.history import decode_all
from cluster.index.schema import DAY_S, GONE_PODS, PODS_KEPT_S, RECORDS_KEPT_S, Names, Progress

NOTHING = Progress(0, Counters())


class Totals:
    """One router's copy."""

    def __init__(self, redis: leases.Client, names: Names) -> None:
        self.records: dict[str, Progress] = {}  # by the id of a pod or a router, dead or alive
        self.counters = Counters()  # they never fall
        self._redis = redis
        self._names = names
        self._gone = NOTHING  # the sum of all records that were last written before its `at`
        self._stored: dict[bytes, bytes] = {}  # what Redis held at the last reading

    async def read(self) -> None:
        """It takes one round trip, since each one waits for a busy loop. Only records that have changed are decoded."""
        stored = await self._redis.hgetall(self._names.progress)
        changed = {name.decode(): record for name, record in stored.items() if record != self._stored.get(name)}
        self._stored = stored
        records = decode_all(changed, Progress)
        self._take_sum(records.pop(GONE_PODS, NOTHING))
        for name, record in records.items():
            self._take(name, record)

    async def tidy(self) -> None:
        """Sums old records up, and writes back what Redis has lost, since dead pods cannot. Call it after `read`."""
        cutoff = (time.time() - PODS_KEPT_S) // DAY_S * DAY_S  # the same for routers that race, and so is their sum
        if old := [record.counters for record in self.records.values() if record.at < cutoff]:
            self._take_sum(Progress(0, sum(old, self._gone.counters), at=cutoff))
        key = self._names.progress
        pipe = self._redis.pipeline()
        if self._gone is not NOTHING and self._stored.get(GONE_PODS.encode()) != msgpack.encode(self._gone):
            pipe.hset(key, GONE_PODS, msgpack.encode(self._gone))
        for name, record in self.records.items():
            if name.encode() not in self._stored:
                pipe.hsetnx(key, name, msgpack.encode(record))
        for field in self._stored.keys() - {name.encode() for name in (*self.records, GONE_PODS)}:
            pipe.hdel(key, field)
        if len(pipe):
            await pipe.expire(key, RECORDS_KEPT_S).execute()

    def _take(self, name: str, record: Progress) -> None:
        known = self.records.get(name, NOTHING)
        if record.at >= self._gone.at and (record.number, record.at) > (known.number, known.at):
            self.records[name] = record
            if record.counters != known.counters:
                self.counters += record.counters - known.counters

    def _take_sum(self, gone: Progress) -> None:
        if gone.at <= self._gone.at:
            return
        self._gone = gone
        self.records = {name: record for name, record in self.records.items() if record.at >= gone.at}
        # Seconds that are added up in another order can round lower, and Prometheus would take that for a reset.
        self.counters |= sum((record.counters for record in self.records.values()), gone.counters)
