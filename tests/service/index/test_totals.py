import asyncio
import time
from unittest.mock import patch

import pytest
from msgspec import msgpack
from redis.asyncio.connection import AbstractConnection

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.history import decode_all
from cluster.index.publisher import Publisher
from cluster.index.schema import DAY_S, GONE_PODS, PODS_KEPT_S, Progress
from cluster.index.totals import Totals
from tests.support.fake import NAMES, info

LONG_AGO_S = PODS_KEPT_S + 2 * DAY_S


@pytest.fixture
def redis(redis_server):
    return leases.connect(redis_server.url)


def days_later(days):
    return patch("time.time", return_value=time.time() + days * DAY_S)


async def report(pod, requests):
    pod.counters, pod._until_snapshot = Counters(requests), 0
    await pod._write()


async def new_pod(redis, pod_id, requests):
    pod = Publisher(redis, NAMES, info(pod_id))
    await report(pod, requests)
    return pod


async def tidied_requests(router):
    await router.read()
    await router.tidy()
    return router.counters.requests


async def stored_requests(redis):
    records = decode_all(await redis.hgetall(NAMES.progress), Progress)
    return {pod.decode(): progress.counters.requests for pod, progress in records.items()}


async def test_dead_pods_are_summed_up_once_by_routers_that_race(redis):
    routers = [Totals(redis, NAMES) for _ in range(4)]
    alive = await new_pod(redis, "alive", 1000)
    for day in range(1, 31):
        with days_later(day):
            await report(alive, 1000)
            if day <= 20:
                await new_pod(redis, f"pod{day}", 10)
            with_a_new_one = [*routers, Totals(redis, NAMES)]
            assert await asyncio.gather(*map(tidied_requests, with_a_new_one)) == [1000 + 10 * min(day, 20)] * 5
    assert await stored_requests(redis) == {"alive": 1000, GONE_PODS: 200}
    assert all(list(router.records) == ["alive"] for router in routers)
    assert -1 not in [await redis.ttl(key) for key in await redis.keys()]


async def test_an_idle_pod_keeps_its_record(redis):
    router, pod = Totals(redis, NAMES), await new_pod(redis, "a", 5)
    with days_later(10):
        pod._renewed_at = 0
        await pod._write()
        await tidied_requests(router)
    assert pod.number == 1 and await stored_requests(redis) == {"a": 5}


async def test_a_reading_takes_one_round_trip_and_writes_nothing(redis):
    router, pod = Totals(redis, NAMES), await new_pod(redis, "a", 5)
    await router.read()
    await report(pod, 7)
    send = AbstractConnection.send_packed_command
    with days_later(10), patch.object(AbstractConnection, "send_packed_command", autospec=True) as sending:
        sending.side_effect = send
        await router.read()
    assert (router.counters.requests, sending.call_count) == (7, 1)
    assert await stored_requests(redis) == {"a": 7}


async def test_a_redis_that_is_behind_does_not_set_a_pods_counters_back(redis):
    router, pod = Totals(redis, NAMES), await new_pod(redis, "a", 5)
    earlier = await redis.hget(NAMES.progress, "a")
    await report(pod, 7)
    await router.read()
    await redis.hset(NAMES.progress, "a", earlier)
    await router.read()
    assert router.records["a"].counters.requests == router.counters.requests == 7


async def test_a_pod_that_was_only_cut_off_is_counted_once(redis):
    router, pod = Totals(redis, NAMES), await new_pod(redis, "a", 5)
    for days, requests in ((6, 7), (12, 11)):
        with days_later(days):
            await tidied_requests(router)
            await report(pod, requests)
            assert [await tidied_requests(each) for each in (router, Totals(redis, NAMES))] == [requests] * 2
            assert await stored_requests(redis) == {"a": requests}


@pytest.mark.parametrize("first", [0, 1])
async def test_an_emptied_redis_gets_the_totals_back_also_from_a_router_that_missed_a_summing_up(redis, first):
    routers = [Totals(redis, NAMES), Totals(redis, NAMES)]
    with days_later(-10):
        await new_pod(redis, "old", 5)
    await routers[1].read()
    cut_off = await new_pod(redis, "cut off", 20)
    await tidied_requests(routers[0])
    await redis.flushall()
    for router in (routers[first], routers[1 - first], Totals(redis, NAMES)):
        await tidied_requests(router)
    assert await stored_requests(redis) == {GONE_PODS: 5, "cut off": 20}
    await report(cut_off, 21)
    assert [await tidied_requests(router) for router in (*routers, Totals(redis, NAMES))] == [26] * 3


async def test_a_record_that_comes_back_after_it_was_summed_up_is_not_counted_again(redis):
    with days_later(-10):
        await new_pod(redis, "old", 5)
    record = await redis.hget(NAMES.progress, "old")
    await tidied_requests(Totals(redis, NAMES))
    await redis.hset(NAMES.progress, "old", record)
    assert await tidied_requests(Totals(redis, NAMES)) == 5
    assert await stored_requests(redis) == {GONE_PODS: 5}


async def test_a_new_router_counts_a_record_once_that_it_reads_before_the_sum_which_holds_it(redis):
    old = Progress(1, Counters(5), at=time.time() - LONG_AGO_S)
    gone = Progress(0, Counters(5), at=old.at + 1)
    await redis.hset(NAMES.progress, mapping={"old": msgpack.encode(old), GONE_PODS: msgpack.encode(gone)})
    assert await tidied_requests(Totals(redis, NAMES)) == 5


async def test_summing_up_never_rounds_a_total_down(redis):
    router = Totals(redis, NAMES)
    for pod, (saved_s, ago_s) in {"c": (0.1, 0), "b": (0.2, LONG_AGO_S), "a": (0.3, LONG_AGO_S)}.items():
        record = Progress(1, Counters(saved_s=saved_s), at=time.time() - ago_s)
        await redis.hset(NAMES.progress, pod, msgpack.encode(record))
        await router.read()
    before_s = router.counters.saved_s
    await router.tidy()
    assert list(router.records) == ["c"]
    assert router.counters.saved_s == before_s == 0.1 + 0.2 + 0.3 > 0.2 + 0.3 + 0.1
