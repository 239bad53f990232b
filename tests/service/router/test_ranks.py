"""Pods with several data-parallel ranks."""

import httpx
from msgspec import msgpack
from msgspec.structs import replace
from starlette.responses import JSONResponse, PlainTextResponse

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.schema import Failure
from cluster.pool.peers import Offer, Source
from cluster.protocol import pod_api
from cluster.protocol.pod_info import EngineLoad, PodInfo
from cluster.protocol.ranks import rank_infos
from cluster.routing.scale import pods_needed
from tests.service.router.test_split import LONG, add_role, hints_of, legs
from tests.support.fake import NAMES, eventually, settled, status

METRICS = '# TYPE vllm:running gauge\nvllm:running{engine="0"} 3.0\nvllm:running{engine="1"} 4.0\n'


async def answer_with_rank(request):
    if request.url.path == "/metrics":
        return PlainTextResponse(METRICS)
    sequence = await request.state.pod.engine.submit()
    return JSONResponse({"path": request.url.path, "rank": sequence.data_parallel_rank})


async def add_ranked(fleet, pod_id, ranks=2, published=None, **changes):
    pod = await fleet.add_pod(pod_id, published, ranks=ranks, **changes)
    pod.answer = answer_with_rank
    for publisher in pod.publishers[:published]:
        await publisher.flush()
    pod.http = await fleet.enter_async_context(httpx.AsyncClient(headers=pod.token, trust_env=False))
    return pod


async def hold(pod, rank, text):
    pod.hold(text, rank)
    await pod.publishers[rank].flush()


async def start(fleet, pods=1, **settings):
    http = await fleet.add_router(pods=pods, **settings)
    await settled(http)
    return http


async def test_a_request_reaches_the_rank_that_holds_its_prefix_whatever_the_client_says(fleet):
    pod = await add_ranked(fleet, "a", ranks=11)
    for rank in (0, 1, 10):
        await hold(pod, rank, f"{rank:02} is this prefix")
    http = await start(fleet)
    rows = (await status(http))["pods"]
    assert [(row["id"], row["pod"], row["rank"]) for row in rows] == [(f"a-r{n}", "a", n) for n in range(11)]
    for rank in (10, 0, 1):
        body = {"prompt": f"{rank:02} is this prefix, and more"}
        reply = await http.post("/v1/completions", json=body, headers={"x-data-parallel-rank": "5"})
        assert reply.json() == {"path": "/v1/completions", "rank": rank}
        assert (reply.headers["x-warmpod-pod"], reply.headers["x-warmpod-predicted-tokens"]) == (f"a-r{rank}", "16")
    assert (await pod.http.get(f"{pod.info.url}/ranks/11/health")).json() == {"error": "This pod has no rank 11."}


async def test_a_pod_counts_once_and_only_with_all_its_ranks(fleet):
    await add_ranked(fleet, "whole")
    await add_ranked(fleet, "half", published=1)
    http = await fleet.add_router(pods=2)
    await eventually(lambda: len(fleet.routers[0].fleet.mirror.ready_pods()) == 3)
    assert "1 of 2 pods are ready." in (await status(http))["problems"]
    assert fleet.routers[0].fleet.count_healthy(None, ()) == 2


async def test_a_retry_goes_to_another_pod_and_so_does_the_next_request(fleet):
    dying, other = await add_ranked(fleet, "a", ranks=4), await fleet.add_pod("b")
    for rank in range(4):
        await hold(dying, rank, LONG)
    http = await start(fleet, pods=2)
    dying.engine.errored = True
    for _ in range(2):
        assert await legs(http) == (None, other.id)
    assert len(dying.engine.requests) == 1


async def test_a_request_is_given_to_one_rank_of_the_only_pod(fleet):
    dying = await add_ranked(fleet, "a")
    http = await start(fleet)
    dying.engine.errored = True
    assert (await http.post("/v1/completions", json={"prompt": LONG})).status_code == 503
    assert len(dying.engine.requests) == 1


async def test_a_status_that_tells_of_a_pods_death_lists_none_of_its_ranks(fleet):
    await add_ranked(fleet, "a")
    http = await start(fleet)
    router = fleet.routers[0]
    await leases.renew(router.redis.pipeline(), NAMES, "failures", "pod", Failure("a", "Pod a died")).execute()
    answer = await status(http)
    assert answer["pods"] == [] and "Pod a died" in answer["problems"]


async def test_a_reset_reaches_the_ranks_that_it_names_and_a_drain_reaches_all(fleet):
    pod = await add_ranked(fleet, "a")
    http = await start(fleet)
    for name, ranks in [("a-r1", [1]), ("a", [0, 1])]:
        pod.engine.calls.clear()
        assert (await http.post(f"/warmpod/pods/{name}/reset")).json() == {"id": name, "reset": True}
        assert sorted(pod.engine.calls) == [("reset_prefix_cache", rank) for rank in ranks]
    assert (await http.post("/warmpod/pods/a-r2/drain")).status_code == 404
    await http.post("/warmpod/pods/a-r1/drain")
    assert [row["state"] for row in (await status(http))["pods"]] == ["draining", "draining"]


async def test_a_prefill_pods_offers_reach_the_rank_that_will_answer(fleet):
    prefill = await add_role(fleet, "p", "prefill")
    pool = replace(prefill.publisher.info.pool, peer_address="d:1")
    decode = await add_ranked(fleet, "d", role="decode", pool=pool)
    await hold(decode, 1, LONG[:200])
    http = await start(fleet, pods=2, split_tokens=100)
    assert await legs(http) == ("p", "d-r1")
    offer = msgpack.encode(Offer(Source("", [], 0), []))
    await decode.http.post(hints_of(prefill).decode_url + pod_api.TAKE_OVER_PATH, content=offer)
    assert decode.engine.calls == [("take_over", 1)]


async def test_vllms_metrics_are_given_once_and_each_rank_has_its_own_of_ours(fleet):
    await add_ranked(fleet, "a")
    lines = (await (await start(fleet)).get("/metrics")).text.splitlines()
    expected = ['vllm:running{pod="a",engine="0"} 3.0', 'vllm:running{pod="a",engine="1"} 4.0']
    assert [line for line in lines if line.startswith("vllm:")] == expected
    assert {'warmpod_pods{state="ready"} 1.0', 'warmpod_pod_in_flight{pod="a-r1"} 0.0'} <= set(lines)


async def test_each_rank_gives_its_own_info_to_a_router_that_has_no_redis(fleet):
    pod = await add_ranked(fleet, "a", published=0)
    for each in rank_infos(pod.info):
        assert msgpack.decode((await pod.http.get(each.url + pod_api.INFO_PATH)).content, type=PodInfo) == each


async def test_the_autoscaler_counts_demand_in_pods(fleet):
    pod = await add_ranked(fleet, "a", ranks=4, published=0)
    for publisher, share in zip(pod.publishers, (1, 1, 0.5, 0.5), strict=True):
        publisher.engine = EngineLoad(held_share=share)
    pod.publishers[0].counters = Counters(hbm_hit_tokens=30, hbm_query_tokens=30)
    pod.publishers[3].counters = Counters(hbm_query_tokens=90)
    gauges = (await pod.http.get(pod.info.url + pod_api.GAUGES_PATH)).json()
    assert (gauges["fullness"], gauges["hbm_hit_rate"]) == (0.75, 0.25)
    assert pods_needed([(gauges["queued_s"], gauges["fullness"])], queue_s=2) == 1
