import asyncio
from unittest.mock import patch

import pytest
from msgspec import msgpack
from redis.asyncio.connection import AbstractConnection

from cluster.index import leases, totals
from cluster.index.counters import Counters
from cluster.index.history import decode_all
from cluster.index.publisher import Publisher
from cluster.index.schema import GONE_PODS, Progress
from cluster.index.totals import Totals, find_node
from tests.support.fake import NAMES, info


@pytest.fixture
def redis(redis_server, monkeypatch):
    """The first reading finds that a pod has no lease, and the second folds it."""
    monkeypatch.setattr(totals, "FOLD_AFTER_S", 0)
    return leases.connect(redis_server.url)


async def report(pod, requests):
    pod.counters, pod._until_snapshot = Counters(requests), 0
    await pod._write()


async def cut_off(redis, pod_id):
    await redis.delete(NAMES.key("pods", pod_id))
    await leases.read(redis, NAMES, "pods")


async def dead_pod(redis, pod_id, requests):
    pod = Publisher(redis, NAMES, info(pod_id))
    await report(pod, requests)
    await cut_off(redis, pod_id)
    return pod


async def read_twice(router):
    await router.read()
    await router.read()
    return router.counters.requests


async def stored_requests(redis):
    records = decode_all(await redis.hgetall(NAMES.progress), Progress)
    return {pod.decode(): progress.counters.requests for pod, progress in records.items()}


async def test_dead_pods_are_folded_once_by_routers_that_race(redis):
    routers = [Totals(redis, NAMES) for _ in range(4)]
    await report(Publisher(redis, NAMES, info("alive")), 1000)
    for number in range(1, 21):
        await dead_pod(redis, f"pod{number}", 10)
        assert await asyncio.gather(*map(read_twice, routers)) == [1000 + 10 * number] * 4
    assert await stored_requests(redis) == {"alive": 1000, GONE_PODS: 200}
    assert all(list(router.pods) == ["alive"] for router in routers)
    assert await redis.hkeys(NAMES.nodes) == [b"alive"]
    assert -1 not in [await redis.ttl(key) for key in await redis.keys()]


async def test_a_reading_with_nothing_to_write_takes_one_round_trip(redis):
    router, pod = Totals(redis, NAMES), Publisher(redis, NAMES, info("a"))
    await report(pod, 5)
    await router.read()
    await report(pod, 7)
    send = AbstractConnection.send_packed_command
    with patch.object(AbstractConnection, "send_packed_command", autospec=True, side_effect=send) as sending:
        await router.read()
    assert (router.counters.requests, sending.call_count) == (7, 1)


async def test_a_redis_that_is_behind_does_not_set_a_pods_counters_back(redis):
    router, pod = Totals(redis, NAMES), Publisher(redis, NAMES, info("a"))
    await report(pod, 5)
    earlier = await redis.hget(NAMES.progress, "a")
    await report(pod, 7)
    await router.read()
    await redis.hset(NAMES.progress, "a", earlier)
    await router.read()
    assert router.pods["a"].counters.requests == 7


async def test_a_pod_is_kept_for_a_while_after_its_lease_ends(redis, monkeypatch):
    monkeypatch.setattr(totals, "FOLD_AFTER_S", 600)
    await dead_pod(redis, "a", 5)
    await read_twice(Totals(redis, NAMES))
    assert await stored_requests(redis) == {"a": 5}


async def test_a_pod_that_was_only_cut_off_is_counted_once(redis):
    router, pod = Totals(redis, NAMES), await dead_pod(redis, "a", 5)
    for requests in (7, 11):
        await read_twice(router)
        assert not router.pods
        await report(pod, requests)
        assert await asyncio.gather(read_twice(router), read_twice(Totals(redis, NAMES))) == [requests] * 2
        assert await stored_requests(redis) == {"a": requests, GONE_PODS: 0}
        await cut_off(redis, "a")


async def test_a_pod_that_comes_back_in_the_middle_of_its_folding_keeps_its_record(redis):
    router, pod = Totals(redis, NAMES), await dead_pod(redis, "a", 5)
    await router.read()
    fetch = router._fetch

    async def fetch_and_be_overtaken():
        stored, router._fetch = await fetch(), fetch
        await report(pod, 7)
        return stored

    async def fetch_before_the_transaction():
        router._fetch = fetch_and_be_overtaken
        return await fetch()

    router._fetch = fetch_before_the_transaction
    await router.read()
    assert router.counters.requests == 7 and await stored_requests(redis) == {"a": 7}


@pytest.mark.parametrize("first", [0, 1])
async def test_an_emptied_redis_gets_the_totals_back_also_from_a_router_that_missed_a_fold(redis, first):
    routers = [Totals(redis, NAMES), Totals(redis, NAMES)]
    pod = await dead_pod(redis, "folded", 5)
    await routers[1].read()
    await read_twice(routers[0])
    await dead_pod(redis, "not yet", 20)
    await routers[0].read()
    await redis.flushall()
    for router in (routers[first], routers[1 - first], Totals(redis, NAMES)):
        router.postpone_folding()
        await router.read()
    assert sum((await stored_requests(redis)).values()) == 25
    await report(pod, 6)
    assert [await read_twice(router) for router in (*routers, Totals(redis, NAMES))] == [26] * 3


async def test_folding_never_rounds_a_total_down(redis):
    router = Totals(redis, NAMES)
    for pod, saved_s in {"c": 0.1, "b": 0.2, "a": 0.3}.items():
        await redis.hset(NAMES.progress, pod, msgpack.encode(Progress(1, Counters(saved_s=saved_s))))
    await router.read()
    before_s = router.counters.saved_s
    await router.read()
    assert not router.pods and router.counters.saved_s == before_s == 0.1 + 0.2 + 0.3 > 0.3 + 0.2 + 0.1


async def test_a_pod_that_never_started_leaves_the_list_of_nodes_and_its_log_is_still_found(redis):
    await redis.hset(NAMES.nodes, mapping={"crashed": "node1", "slow": "node2"})
    await leases.renew(redis.pipeline(), NAMES, "starting", "slow", info("slow")).execute()
    await read_twice(Totals(redis, NAMES))
    assert await redis.hkeys(NAMES.nodes) == [b"slow"]
    assert [await find_node(redis, NAMES, pod) for pod in ("crashed", "slow", "unknown")] == ["node1", "node2", ""]
