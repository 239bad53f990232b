import time

import pytest
from msgspec import msgpack
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import PlainTextResponse

from cluster import __version__
from cluster.cli.table import print_status
from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.schema import PODS_KEPT_S, Failure, Progress
from cluster.protocol.summary import SUMMARY_HEADER, Summary, as_header
from tests.support.fake import NAMES, eventually, settled, status

ENGINE_METRICS = """# HELP process_cpu_seconds_total Not vLLM's.
# TYPE process_cpu_seconds_total counter
process_cpu_seconds_total 1.0
# HELP vllm:num_requests_running Running.
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{model_name="a} \\"b\\" 1"} 2.0
"""


async def test_the_engines_series_are_labelled_by_pod_and_a_silent_engine_is_marked(fleet, pods):
    async def answer(request):
        return PlainTextResponse(ENGINE_METRICS)

    hostile = 'c"\\'
    pods[0].answer = (await fleet.add_pod(hostile)).answer = answer
    await pods[1].stop()
    http = await fleet.add_router(pods=3)
    await settled(http)
    families = list(text_string_to_metric_families((await http.get("/metrics")).text))
    samples = {family.name: [(each.labels, each.value) for each in family.samples] for family in families}
    assert len(samples) == len(families) and "process_cpu_seconds" not in samples
    assert samples["vllm:num_requests_running"] == [
        ({"pod": pod, "model_name": 'a} "b" 1'}, 2) for pod in ("a", hostile)
    ]
    assert [value for _, value in samples["warmpod_pod_scraped"]] == [1, 0, 1]


async def test_every_kind_of_an_engines_series_comes_through_as_the_library_reads_it(http, pods):
    registry = CollectorRegistry()
    Counter("vllm:tokens", "Two\nlines.", ["model"], registry=registry).labels('a "b" \\ {c} 1\n').inc(1e30)
    Gauge("vllm:bare", "No labels.", registry=registry).set(float("inf"))
    Histogram("vllm:wait", "Waits.", ["model"], registry=registry).labels("é").observe(0.3)

    async def answer(request):
        return PlainTextResponse(generate_latest(registry).decode())

    pods[0].answer = pods[1].answer = answer
    wanted = {
        family.name: [
            (each.name, each.labels | {"pod": pod}, each.value)
            for pod in "ab"
            for each in family.samples
            if not each.name.endswith("_created")
        ]
        for family in registry.collect()
    }
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    assert wanted == {
        each.name: [one[:3] for one in each.samples] for each in families if each.name.startswith("vllm:")
    }


async def test_status_names_the_release_and_the_relay_where_there_is_no_proxy(http):
    answer = await status(http)
    assert (answer["version"], answer["stream_path"]) == (__version__, "relay")


async def test_w3c_trace_headers_reach_the_engine(http, pods):
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=1"}
    await http.post("/v1/completions", json={"prompt": "a"}, headers=trace | {"x-warmpod-pod": "a"})
    assert {name: pods[0].received[0][0][name] for name in trace} == trace


async def test_explaining_runs_nothing_and_changes_no_later_choice(http, pods):
    answers = [(await http.post("/warmpod/explain", json={"prompt": "a new prompt"})).json() for _ in range(2)]
    assert answers[0] == answers[1] and answers[0]["computed"] == {"never_seen": 12}
    assert [pod["limiting_group"] for pod in answers[0]["pods"]] == ["full", "full"]
    assert not any(pod.received for pod in pods)


@pytest.mark.parametrize("body", [b"{", b"[]", b"{}"])
async def test_a_body_that_cannot_be_explained_gets_a_400(http, body):
    assert (await http.post("/warmpod/explain", content=body)).status_code == 400


async def test_all_but_health_and_the_empty_shell_need_the_admin_key(fleet, pods):
    http = await fleet.add_router(api_key="user", admin_key="admin")
    paths = ["/metrics", "/warmpod/overview", "/warmpod/pods/a/log", "/dashboard", "/dashboard/main.js"]
    replies = [await http.get(path, headers={"x-api-key": "user"}) for path in paths]
    replies.append(await http.post("/warmpod/explain", json={"prompt": "a"}))
    assert [reply.status_code for reply in replies] == [403, 403, 403, 200, 200, 401]


async def test_a_dead_pod_or_router_stays_in_the_totals_when_its_record_is_summed_up(fleet, http):
    redis = leases.connect(fleet.redis_url)
    for name, at in {"long gone": time.time() - 2 * PODS_KEPT_S, "just gone": time.time()}.items():
        await redis.hset(NAMES.progress, name, msgpack.encode(Progress(1, Counters(requests=5), at=at)))
    assert (await status(http))["totals"]["requests"] == 10
    new_router = await fleet.add_router(pods=2)  # a router tidies as it starts

    async def is_summed_up():
        return not await redis.hexists(NAMES.progress, "long gone")

    await eventually(is_summed_up)
    assert await redis.hexists(NAMES.progress, "just gone")
    assert [(await status(router))["totals"]["requests"] for router in (http, new_router)] == [10, 10]


async def test_status_leaves_out_a_pod_that_has_failed_but_does_not_drop_it_from_the_index(fleet, http):
    router = fleet.routers[0]
    await leases.renew(router.redis.pipeline(), NAMES, "failures", "pod", Failure("a", "Pod a died.")).execute()
    mirrored = router.fleet.mirror.pods["a"]
    answer = await status(http)
    assert [pod["id"] for pod in answer["pods"]] == ["b"]
    assert answer["problems"] == ["1 of 2 pods are ready.", "Pod a died."]
    assert router.fleet.mirror.pods["a"] is mirrored


async def test_the_status_command_tells_tenants_and_classes_apart_once_there_are_several(http, pods, capsys):
    counted = {"requests": 1, "ttft_s": 0.4, "preemptions": 2, "recomputed_tokens": 1500}
    summary = Summary(90, 0, 7, token_gap_s=0.025, counts=counted)

    async def answer(request):
        return PlainTextResponse("", headers={SUMMARY_HEADER: as_header(summary)})

    async def lines_after_a_request(tier):
        await http.post("/v1/completions", json={"prompt": "a", "service_tier": tier})
        print_status(await settled(http))
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    pods[0].answer = pods[1].answer = answer
    assert not any("Class" in line for line in await lines_after_a_request("flex"))
    lines = await lines_after_a_request("priority")
    assert "(default) batch fake 1 0 0 485 ms 29 ms" in lines
    assert "(default) interactive fake 1 0 0 485 ms 29 ms" in lines
    assert "Preemptions: 4, with 3,000 tokens computed again" in lines
