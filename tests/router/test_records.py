"""The access log, the recent list and usage, with fake pods."""

import json

import pytest
from msgspec import json as fast_json
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import JSONResponse

from cluster.index import leases
from cluster.protocol.summary import SUMMARY_HEADER, Summary, as_event
from tests.support.fake import eventually, settled, status
from tests.support.stub_engine import stream_of

SUMMARY = Summary(90, 80, 7, queue_s=1, prefill_s=2, decode_s=3, miss="never_seen")
EVENT = b'data: {"text": ": warmpod-summary\\n: {}"}\n\n'
ONE, ADMIN = {"authorization": "Bearer key"}, {"authorization": "Bearer admin"}


@pytest.fixture
async def logged(fleet, tmp_path):
    pod = await fleet.add_pod("a", names=("chat",))
    http = await fleet.add_router(access_log=str(tmp_path / "log"), tenants={"one": "key"}, admin_key="admin")
    await settled(http, **ADMIN)

    async def lines():
        await settled(http, **ADMIN)
        found = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
        assert (await http.get("/warmpod/overview", headers=ADMIN)).json()["recent"] == found[::-1]
        return found

    return pod, http, lines


async def plain(request):
    return JSONResponse({}, headers={SUMMARY_HEADER: fast_json.encode(SUMMARY).decode()})


@pytest.mark.parametrize("answer", [plain, stream_of(EVENT, as_event(SUMMARY) + EVENT)], ids=["plain", "stream"])
async def test_a_line_has_the_pods_figures_and_the_client_sees_none_of_them(logged, answer):
    pod, http, lines = logged
    pod.answer = answer
    reply = await http.post("/v1/completions", json={"prompt": "a secret"}, headers=ONE | {"x-request-id": "mine"})
    assert reply.content in (b"{}", 2 * EVENT) and SUMMARY_HEADER not in reply.headers
    [line] = await lines()
    assert line["request_id"] == "mine" == pod.received[0][0]["x-request-id"]
    wanted = {"tenant": "one", "model": "chat", "pod": "a", "reason": "load", "status": 200, "error": None}
    wanted |= {"prompt_tokens": 90, "cached_tokens": 80, "output_tokens": 7, "prefill_s": 2, "decode_s": 3}
    assert line | wanted == line and line["queue_s"] > 1 and "secret" not in str(line)


async def test_failed_requests_have_lines_too_under_the_clients_own_ids(logged):
    pod, http, lines = logged

    async def refuse(request):
        return JSONResponse({"error": "a secret is too long"}, status_code=400)

    for name, headers, pod.answer in [
        ("keyless", {}, plain),
        ("bad", ONE, refuse),
        ("cut", ONE, stream_of(EVENT, end="break")),
    ]:
        await http.post("/v1/completions", json={"prompt": "a secret"}, headers=headers | {"x-request-id": name})
    found = await lines()
    assert [(line["request_id"], line["tenant"], line["status"], line["pod"]) for line in found] == [
        ("keyless", None, 401, None),
        ("bad", "one", 400, "a"),
        ("cut", "one", 200, "a"),
    ]
    assert all(line["error"] for line in found) and "secret" not in str(found)
    assert (await http.get("/warmpod/overview?request=bad", headers=ADMIN)).json()["recent"] == [found[1]]


async def test_a_client_that_leaves_has_a_line(logged):
    pod, http, lines = logged
    pod.answer = stream_of(EVENT, end="hang")
    async with http.stream("POST", "/v1/completions", json={"prompt": "a"}, headers=ONE) as reply:
        await anext(reply.aiter_raw())
    assert [line["error"] for line in await lines()] == ["The client left."]


async def test_usage_adds_up_over_pods_and_models_and_outlasts_a_pod_and_an_emptied_redis(fleet, pods, http):
    pods[0].publisher.add_usage("one", 'a "b" c', [1, 100, 50, 5])
    pods[1].publisher.add_usage("one", 'a "b" c', [1, 10, 0, 1])
    pods[1].publisher.add_usage("one", "code", [1, 1, 0, 1])
    for pod in pods:
        await pod.publisher.flush()
    before = (await settled(http))["tenants"]
    assert list(before["one"].values())[:4] == [3, 111, 50, 7]
    assert before["one"]["models"]['a "b" c'] == {
        "requests": 2,
        "prompt_tokens": 110,
        "cached_tokens": 50,
        "output_tokens": 6,
    }
    families = {each.name: each.samples for each in text_string_to_metric_families((await http.get("/metrics")).text)}
    assert [(each.labels["model"], each.value) for each in families["warmpod_tenant_output_tokens"]] == [
        ('a "b" c', 6),
        ("code", 1),
    ]
    pods[0].publishing.cancel()
    await leases.connect(fleet.redis_url).flushall()
    await status(http)
    restarted = await fleet.add_router(pods=2)

    async def is_whole():
        return (await status(restarted))["tenants"] == before

    await eventually(is_whole)
