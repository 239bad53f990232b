import time
from contextlib import asynccontextmanager
from itertools import count

import pytest

from cluster.index import leases
from cluster.index.control_state import ControlCopy
from cluster.pool.store import evictor
from cluster.pool.store.names import Piece, entry_name, with_owner
from cluster.protocol.reports import StoreNews
from cluster.protocol.tenancy import owner_tag
from tests.service.store.test_evictor import store, time_out  # noqa: F401
from tests.support.fake import NAMES, eventually, info, running

NUMBERS = count()


class Cluster:
    """One of two on a store. The other's pods write there too, and report to an index of their own."""

    def __init__(self, store):  # noqa: F811
        self.store, self.backend = store, store.backend

    @asynccontextmanager
    async def evictor(self):
        await self.store.redis.delete(NAMES.key("evictors"))
        async with running(evictor.StoreEvictor(self.store.redis, NAMES, self.backend, 1 << 20).run()):
            await eventually(self.store.state)
            yield

    def write_unreported(self, tenant):
        block_hash = with_owner(owner_tag(tenant), next(NUMBERS).to_bytes(32))
        name = str(Piece(entry_name("0" * 32, 0, block_hash), 0, 1))
        self.backend.put(name, memoryview(bytes(100)))
        return name

    async def write(self, tenant):
        name = self.write_unreported(tenant)
        await self.store.tell(StoreNews([(name, 100)]))
        return name

    async def purge(self, tenant, time_ms=None):
        time_ms = time_ms or int(time.time() * 1000)
        await ControlCopy(self.store.redis, NAMES, "").change(lambda each: each.purges.update({tenant: time_ms}))

        async def has_purged():
            return (await self.store.state()).purged_ms == time_ms

        await eventually(has_purged)

    async def lists(self, entries):
        async def is_listed():
            return (await self.store.state()).entries == entries

        await eventually(is_listed)

    async def loses(self, name):
        await eventually(lambda: self.backend.has([name]) == [False])


@pytest.fixture
def cluster(store, monkeypatch):  # noqa: F811
    monkeypatch.setattr(evictor, "SCAN_EVERY_S", 0)
    monkeypatch.setattr(evictor, "RENEW_S", 0.1)
    return Cluster(store)


async def test_a_purge_deletes_one_tenants_pieces_and_those_that_come_late(cluster):
    async with cluster.evictor():
        kept = [await cluster.write(tenant) for tenant in ("two", None, "one#5")]
        purged = [await cluster.write("one"), await cluster.write("one#4"), cluster.write_unreported("one")]
        await cluster.purge("one", 5)
        assert cluster.backend.has(kept + purged) == [True] * 3 + [False] * 3
        await cluster.loses(await cluster.write("one"))


async def test_what_another_cluster_writes_after_a_purge_stays(cluster):
    async with cluster.evictor():
        await cluster.purge("(default)")
        theirs = cluster.write_unreported(None)
        await cluster.lists(1)
        await cluster.purge("two")
    async with cluster.evictor():
        await cluster.lists(1)
        assert cluster.backend.has([theirs]) == [True]
        await cluster.purge("(default)")
        assert cluster.backend.has([theirs]) == [False]


async def test_a_late_piece_goes_though_its_pod_died_before_reporting_it(cluster):
    redis = cluster.store.redis
    await leases.renew(redis.pipeline(), NAMES, "pods", "a", info("a"), lease_s=600).execute()
    async with cluster.evictor():
        await cluster.purge("one")
        late = cluster.write_unreported("one")
        await cluster.lists(1)
        await redis.delete(NAMES.key("pods", "a"))
        await cluster.loses(late)


async def test_a_late_piece_goes_though_its_first_deletion_failed(cluster):
    delete = cluster.backend.delete

    def fail_once(names):
        if any(map(Piece.parse, names)):
            cluster.backend.delete = delete
            time_out()

    async with cluster.evictor():
        await cluster.purge("one", 5)
        cluster.backend.delete = fail_once
        await cluster.loses(await cluster.write("one"))


async def test_a_store_that_is_put_back_from_before_a_purge_is_swept_again(cluster):
    async with cluster.evictor():
        await cluster.purge("one", 5)
    cluster.store.empty()
    old = cluster.write_unreported("one")
    async with cluster.evictor():
        await cluster.loses(old)
