"""The cluster's counters: each pod's and each router's own, and one sum for all that are gone.

Any router may fold a dead pod's counters into that sum, in a transaction that fails if another router came first. It
leaves a receipt. A pod that was only cut off writes all its counts again, and the receipt says what to take back out.
The routers' counters are kept in the same way, so here "pods" includes them.
"""

import asyncio
import time
from dataclasses import dataclass

from cachetools import LRUCache
from msgspec import msgpack
from redis import WatchError
from redis.asyncio.client import Pipeline

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.history import decode_all
from cluster.index.schema import GONE_PODS, RECORDS_KEPT_S, Names, Progress

FOLD_AFTER_S = 600  # without a lease, while Redis answers
TRACES_KEPT_S = 7 * 24 * 3600  # a folded pod's receipt, and the node of its log
MAX_REMEMBERED_RECEIPTS = 1024
ATTEMPTS = 5


@dataclass
class _Stored:
    """What Redis held at one moment."""

    gone: Progress  # its number counts the times that it has changed
    pods: dict[str, Progress]
    receipts: dict[str, Progress]
    unleased: set[str]  # pods with a record but no lease


class Totals:
    """One router's copy. It writes back what an emptied Redis has lost, since dead pods cannot."""

    def __init__(self, redis: leases.Client, names: Names) -> None:
        self.pods: dict[str, Progress] = {}  # those that are not folded
        self.counters = Counters()  # of all pods, dead or alive; they never fall
        self._redis, self._names = redis, names
        self._gone = Progress(0, Counters())
        self._receipts: LRUCache[str, Progress] = LRUCache(MAX_REMEMBERED_RECEIPTS)
        self._unleased_since: dict[str, float] = {}
        self._reading = asyncio.Lock()  # a reading that was overtaken would look like a Redis that lost data

    def postpone_folding(self) -> None:
        self._unleased_since.clear()

    async def read(self) -> None:
        """Most readings have nothing to write, and take one round trip, since each one waits for a busy loop."""
        async with self._reading:
            stored = await self._fetch()
            if self._has_nothing_to_write(stored):
                return self._keep(stored)
            for attempts_left in reversed(range(ATTEMPTS)):
                try:
                    async with self._redis.pipeline() as pipe:
                        return await self._read_and_fold(pipe)
                except WatchError:
                    if not attempts_left:
                        raise

    def _has_nothing_to_write(self, stored: _Stored) -> bool:
        """With the same pods as at the last reading, their receipts were read in the same transaction too."""
        if stored.pods.keys() != self.pods.keys() or stored.receipts or self._due():
            return False
        is_behind = any(stored.pods[pod].number < ours.number for pod, ours in self.pods.items())
        return not is_behind and stored.gone.number >= self._gone.number

    def _due(self) -> set[str]:
        now = time.monotonic()
        return {pod for pod, since in self._unleased_since.items() if now - since >= FOLD_AFTER_S}

    async def _read_and_fold(self, pipe: Pipeline) -> None:
        names, due = self._names, self._due()
        # The hash itself changes with every request. A pod that comes back renews its lease with its first write.
        await pipe.watch(names.folds, *(names.key(kind, pod) for pod in due for kind in ("pods", "routers")))
        stored = await self._fetch()
        dead = sorted(due & stored.unleased)
        nodes = await pipe.hmget(names.nodes, dead) if dead else []
        pipe.multi()

        gone, pods, receipts = self._merge(pipe, stored)
        for pod in pods.keys() & receipts.keys():
            gone = Progress(gone.number + 1, gone.counters - receipts.pop(pod).counters)
            pipe.delete(names.receipt(pod))
        for pod, node in zip(dead, nodes, strict=True):
            pipe.hdel(names.progress, pod)
            pipe.hdel(names.nodes, pod)
            if node:
                pipe.set(names.last_node(pod), node, ex=TRACES_KEPT_S)
            if pod in pods:
                receipt = receipts[pod] = pods.pop(pod)
                gone = Progress(gone.number + 1, gone.counters + receipt.counters)
                pipe.set(names.receipt(pod), msgpack.encode(receipt), ex=TRACES_KEPT_S)
        if gone.number != stored.gone.number:
            pipe.hset(names.progress, GONE_PODS, msgpack.encode(gone))
        if len(pipe):
            pipe.expire(names.progress, RECORDS_KEPT_S)
            pipe.incr(names.folds)
            pipe.expire(names.folds, RECORDS_KEPT_S)
        await pipe.execute()  # with nothing to write, it still shows that no fold came between the reads
        self._keep(_Stored(gone, pods, receipts, stored.unleased.difference(dead)))

    def _keep(self, stored: _Stored) -> None:
        now = time.monotonic()
        self._gone, self.pods = stored.gone, stored.pods
        self._receipts.update(stored.receipts)
        for pod in self.pods:
            self._receipts.pop(pod, None)
        self._unleased_since = {pod: self._unleased_since.get(pod, now) for pod in stored.unleased}
        # Seconds that are added up in another order can round lower, and Prometheus would take that for a reset.
        self.counters |= sum((progress.counters for progress in self.pods.values()), self._gone.counters)

    async def _fetch(self) -> _Stored:
        redis, names, asked = self._redis, self._names, list(self.pods)
        pipe = redis.pipeline().hgetall(names.progress).hkeys(names.nodes)
        pipe.sunion(names.key("pods"), names.key("starting"), names.key("routers"))
        for pod in asked:
            pipe.get(names.receipt(pod))
        progress, with_node, with_lease, *found = await pipe.execute()
        records = {pod.decode(): record for pod, record in progress.items()}
        pods = decode_all(records, Progress)
        gone = pods.pop(GONE_PODS, Progress(0, Counters()))
        if new_pods := list(pods.keys() - self.pods.keys()):
            asked += new_pods
            found += await redis.mget(map(names.receipt, new_pods))
        receipts = {pod: record for pod, record in zip(asked, found, strict=True) if record}
        recorded = records.keys() | {pod.decode() for pod in with_node}
        leased = {pod.decode() for pod in with_lease}
        unleased = recorded - leased - {GONE_PODS}
        return _Stored(gone, pods, decode_all(receipts, Progress), unleased)

    def _merge(self, pipe: Pipeline, stored: _Stored) -> tuple[Progress, dict[str, Progress], dict[str, Progress]]:
        """The sum, the pods and the receipts, by Redis and our own copy. It queues the writes of what Redis lacks."""
        gone, pods, receipts = stored.gone, dict(stored.pods), dict(stored.receipts)
        if stored.gone.number < self._gone.number:
            gone, receipts = self._gone, dict(self._receipts)
            for pod in stored.receipts.keys() - receipts.keys():
                pipe.delete(self._names.receipt(pod))
            for pod, receipt in receipts.items():
                pipe.set(self._names.receipt(pod), msgpack.encode(receipt), ex=TRACES_KEPT_S)
        for pod, ours in self.pods.items():
            if pod in pods:
                if ours.number > pods[pod].number:
                    pods[pod] = ours
            elif pod not in receipts and stored.gone.number <= self._gone.number:  # no router has folded it
                pods[pod] = ours
                pipe.hsetnx(self._names.progress, pod, msgpack.encode(ours))
        return gone, pods, receipts


async def read_receipt(redis: leases.Client, names: Names, pod: str) -> Counters | None:
    """The last counters of a pod that was folded."""
    receipts = decode_all({pod: await redis.get(names.receipt(pod)) or b""}, Progress)
    return receipts[pod].row if receipts else None


async def find_node(redis: leases.Client, names: Names, pod: str) -> str:
    """The address of the node that holds a pod's log, or nothing if it is not known."""
    node: bytes = await redis.hget(names.nodes, pod) or await redis.get(names.last_node(pod)) or b""
    return node.decode()
