"""What a pod keeps for a Redis that takes no writes."""

import asyncio

import pytest

from cluster.index import leases, publisher
from cluster.index.mirror import Mirror
from cluster.index.publisher import Publisher
from cluster.pod.tracker import RequestTracker
from cluster.prefix.holdings import Holdings
from cluster.protocol.hints import Hints
from cluster.protocol.reports import StoreNews
from tests.service.index.test_mirror import hit
from tests.support.fake import NAMES, eventually, info, keys_of, running

KEPT = "a prompt that stays in the cache"


def queued(pod):
    changed_keys = sum(len(keys) for tier in pod.holdings for keys in tier._touched)
    return changed_keys + len(pod.announced) + len(pod.store_news) + len(pod._unsent_images)


@pytest.mark.parametrize("fault", ["away", "maxmemory", "min-replicas-to-write"])
async def test_nothing_piles_up_and_no_snapshot_is_built_until_redis_takes_writes(redis_server, monkeypatch, fault):
    monkeypatch.setattr(publisher, "RENEW_S", 0.04)
    monkeypatch.setattr(publisher, "MAX_UNSENT_NEWS", 10)
    redis = leases.connect(redis_server.url)
    tracker, snapshots = RequestTracker(pod := Publisher(redis, NAMES, info("a"))), []
    async with running(pod.run()):
        await pod.flush()
        snapshot = Holdings.snapshot
        monkeypatch.setattr(Holdings, "snapshot", lambda tier: snapshots.append(tier) or snapshot(tier))
        if fault == "away":
            redis_server.kill()
        else:
            await redis.config_set(fault, 1)
        pod.holdings[0].store(0, keys_of(KEPT))
        for turn in range(10):
            keys = list(range(100 * turn, 100 * turn + 100))
            pod.holdings[0].store(0, keys)
            pod.holdings[0].remove(0, keys)
            pod.store_news += [StoreNews([("piece", 1)])] * 5
            tracker.close(tracker.open(Hints("router", f"ticket {turn}")))
            await eventually(lambda: not queued(pod), 5)
            await asyncio.sleep(0.02)
        assert len(pod._unsent_news) <= 10 and not snapshots
        if fault != "away":
            await redis.config_set(fault, 0)
            router = Mirror(redis, NAMES, lambda ticket: None)
            async with running(router.run()):
                await eventually(lambda: hit(router, KEPT) == len(KEPT))
