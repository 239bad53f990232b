"""A pod's side of the index: its lease, a numbered stream of updates, and a recent snapshot."""

import asyncio
import logging
import time

from cachetools import FIFOCache
from msgspec import msgpack
from msgspec.structs import replace
from redis import RedisError
from redis.asyncio.client import Pipeline

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.schema import (
    LEASE_S,
    PODS_KEPT_S,
    RECORDS_KEPT_S,
    RENEW_S,
    Names,
    Progress,
    Update,
    encode_update,
)
from cluster.index.waking import wait_at_most
from cluster.prefix.holdings import TIERS, Holdings
from cluster.protocol.images import HeldImage
from cluster.protocol.pod_info import EngineLoad, PodInfo, RouterLoad
from cluster.protocol.reports import StoreNews

SNAPSHOT_EVERY = 2000  # updates plus changed keys, or the size of the last snapshot if that is more
INBOX_ITEMS = 10_000  # while the evictor is away; it scans the store for what it missed
INBOX_KEPT_S = 60
MAX_UNSENT_NEWS = 1000  # while Redis is away
SNAPSHOT_IMAGES = 1024

log = logging.getLogger(__name__)


class Publisher:
    """Change the public attributes, then call `wake`. Nothing that the pod serves ever waits for Redis."""

    def __init__(self, redis: leases.Client, names: Names, info: PodInfo) -> None:
        self.info = info
        self.holdings = [Holdings(info.layout, tier) for tier in TIERS] if info.layout else []
        self.engine = EngineLoad()
        self.shares: dict[str, RouterLoad] = {}
        self.counters = Counters()  # of its engine and its pool
        self.served = Counters()  # of its requests
        self.announced: list[str] = []
        self.store_news: list[StoreNews] = []
        self.number = 0
        self._unsent_news: list[StoreNews] = []
        self._unsent_images: dict[str, HeldImage] = {}
        self._latest_images: FIFOCache[str, HeldImage] = FIFOCache(SNAPSHOT_IMAGES)
        self._written = 0
        self._wrote = asyncio.Condition()
        self._redis = redis
        self._names = names
        self._changed = asyncio.Event()
        self._renewed_info = info
        self._renewed_at = 0.0
        self._snapshot_number = 0
        self._until_snapshot = 0

    def wake(self) -> int:
        """Returns the number of the update that will carry the change."""
        self._changed.set()
        return self.number + 1

    def add_images(self, images: dict[str, HeldImage]) -> None:
        self._unsent_images |= images
        self._latest_images.update(images)
        self.wake()

    async def flush(self) -> None:
        """Returns once the present state is in Redis."""
        number = self.wake()
        async with self._wrote:
            await self._wrote.wait_for(lambda: self._written >= number)

    async def run(self) -> None:
        away = False
        while leases.not_cancelled():
            try:
                if away:
                    await self._start_over()
                await self._write()
                away = False
                self._written = self.number
                async with self._wrote:
                    self._wrote.notify_all()
            except (RedisError, OSError) as error:
                if not away:
                    log.warning("Cannot write to the index, and will send a snapshot when it is back: %s", error)
                away = True
                self._until_snapshot = 0
                self._drop_unsent()
                await asyncio.sleep(RENEW_S / 4)
            if self._until_snapshot > 0:
                await wait_at_most(self._changed, RENEW_S)

    async def _start_over(self) -> None:
        """Deletes the stream, which may be what Redis objects to.

        A Redis at `maxmemory` takes a deletion alone, but not with a write. So no snapshot is built in vain.
        """
        names = self._names
        pod = self.info.id
        pipe = self._redis.pipeline().delete(names.updates(pod))
        await pipe.set(names.node_of(pod), self.info.node, ex=PODS_KEPT_S).execute()

    def _drop_unsent(self) -> None:
        """A snapshot takes the place of the changes, and routers let their tickets expire."""
        for tier in self.holdings:
            tier.forget_changes()
        self.announced.clear()
        # The evictor's scan will find what was written or lost, but not which entries were used.
        news = [*self._unsent_news, *self.store_news][-MAX_UNSENT_NEWS:]
        self._unsent_news = list(map(_without_writes, news))
        self.store_news.clear()
        self._unsent_images.clear()  # the snapshot has the latest

    async def _write(self) -> None:
        snapshot_due = self._until_snapshot <= 0
        pipe = self._redis.pipeline().exists(self._names.snapshot(self.info.id))
        if snapshot_due or self._changed.is_set() or self.shares:  # routers that wait on us want a sign of life
            self._queue_update(pipe, snapshot_due)
            self._queue_news(pipe)
        entries = [tier.entries() for tier in self.holdings]
        progress = Progress(self.number, self.counters, entries, self.served, time.time())
        pipe.hset(self._names.progress, self.info.id, msgpack.encode(progress))
        if snapshot_due or self.info is not self._renewed_info or time.monotonic() - self._renewed_at >= RENEW_S / 2:
            self._queue_lease(pipe)
        had_snapshot, *_ = await pipe.execute()
        self._unsent_news.clear()
        if not had_snapshot and not snapshot_due:
            self._until_snapshot = 0  # Redis was emptied, or the lease ran out

    def _queue_update(self, pipe: Pipeline, with_snapshot: bool) -> None:
        """A write that fails uses its number up, so that routers see the gap."""
        names = self._names
        pod = self.info.id
        update = self._next_update()
        pipe.xadd(names.updates(pod), {"update": encode_update(update)}, id=f"{update.number}-0")
        self._until_snapshot -= 1 + sum(len(change.added) + len(change.removed) for change in update.changes)
        if not with_snapshot:
            return
        changes = [change for tier in self.holdings for change in tier.snapshot()]
        snapshot = replace(update, changes=changes, images=dict(self._latest_images))
        pipe.set(names.snapshot(pod), encode_update(snapshot))
        # The updates since the snapshot before stay, so that a router that lags a little needs no reload.
        kept_updates = update.number - self._snapshot_number + 1  # trimming by id would need Redis 6.2
        pipe.xtrim(names.updates(pod), maxlen=kept_updates, approximate=False)
        self._snapshot_number = update.number
        self._until_snapshot = max(SNAPSHOT_EVERY, sum(len(change.added) for change in changes))

    def _queue_news(self, pipe: Pipeline) -> None:
        self._unsent_news += self.store_news
        self.store_news.clear()
        add_store_news(pipe, self._names, self._unsent_news)

    def _queue_lease(self, pipe: Pipeline) -> None:
        names = self._names
        pod = self.info.id
        self._renewed_info = self.info
        self._renewed_at = time.monotonic()
        leases.renew(pipe, names, "pods", pod, self.info)
        pipe.expire(names.snapshot(pod), LEASE_S)
        pipe.expire(names.updates(pod), LEASE_S)
        pipe.expire(names.progress, RECORDS_KEPT_S)
        pipe.set(names.node_of(pod), self.info.node, ex=PODS_KEPT_S)

    def _next_update(self) -> Update:
        self._changed.clear()
        self.number += 1
        announced = self.announced
        self.announced = []
        changes = [change for tier in self.holdings for change in tier.take_changes()]
        update = Update(self.number, changes, announced, self.engine, self.shares, time.time())
        update.has_new_info = self.info != self._renewed_info
        update.images = self._unsent_images
        self._unsent_images = {}
        return update


def add_store_news(pipe: Pipeline, names: Names, items: list[StoreNews]) -> None:
    """To the evictor's inbox."""
    for news in items:
        pipe.xadd(names.store_inbox, {"news": msgpack.encode(news)}, maxlen=INBOX_ITEMS)
    if items:
        pipe.expire(names.store_inbox, INBOX_KEPT_S)


def _without_writes(news: StoreNews) -> StoreNews:
    if not news.lost and not any(size_bytes for _, size_bytes in news.used):
        return news
    return StoreNews([(name, 0) for name, _ in news.used], superseded=news.superseded)
