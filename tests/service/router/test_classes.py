"""Classes in the router: which one a request gets, the queue, the choice of a pod, and the records."""

import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response

from tests.service.router.test_heavy import Crowd
from tests.support.agreement import read_log
from tests.support.fake import eventually, settled, status
from tests.support.stub_engine import cut, stream_of

ADMIN = {"authorization": "Bearer admin"}
TENANTS = {
    "chat": {"keys": "chat", "class": "interactive"},
    "plain": "plain",
    "jobs": {"keys": ["jobs"], "class": "batch"},
}
SETTINGS = {"tenants": TENANTS, "api_key": "api", "admin_key": "admin"}


def ask(http, key="api", request_class=None, **body):
    headers = {"x-api-key": key} | ({"x-warmpod-class": request_class} if request_class else {})
    return http.post("/v1/completions", json={"prompt": "a"} | body, headers=headers)


def classes_received(pod):
    return [json.loads(headers["x-warmpod-hints"])["scheduler_hints"]["request_class"] for headers, _ in pod.received]


async def test_a_request_gets_the_class_that_it_asks_for_up_to_its_tenants(fleet):
    pod, http = await fleet.add_pod("a"), await fleet.add_router(**SETTINGS)
    await settled(http, **ADMIN)
    cases = [
        ("chat", None, None, "interactive"),
        ("chat", None, "auto", "interactive"),
        ("chat", None, "default", "standard"),
        ("chat", None, "flex", "batch"),
        ("chat", "Batch", "priority", "batch"),
        ("plain", None, None, "standard"),
        ("plain", "interactive", None, "standard"),
        ("plain", None, "priority", "standard"),
        ("plain", None, ["flex"], "standard"),
        ("jobs", "standard", None, "batch"),
        ("api", None, None, "standard"),
        ("api", None, "priority", "interactive"),
        ("api", "batch", None, "batch"),
    ]
    replies = [await ask(http, key, header, service_tier=tier) for key, header, tier, _ in cases]
    assert [reply.headers["x-warmpod-class"] for reply in replies] == classes_received(pod) == [c[-1] for c in cases]
    wrong = await ask(http, request_class="urgent")
    assert wrong.status_code == 400 and "interactive, standard, batch" in wrong.text


async def test_lower_classes_take_all_idle_places_and_hold_no_higher_one_back():
    crowd = Crowd(tenants={"one": "1"})
    await crowd.come(*range(60), tenant="one", request_class="batch")
    assert crowd.inside == list(range(50))
    await crowd.come(*"abc", tenant="one")
    await crowd.come(*"XYZ", tenant="one", request_class="interactive")
    assert crowd.inside[50:] == list("abcXYZ")
    await crowd.leave(*range(6))
    assert len(crowd.inside) == 50
    await crowd.leave(6)
    assert crowd.inside[-1] == 50


async def test_under_an_overload_of_a_higher_class_each_lower_one_keeps_a_few_places():
    crowd = Crowd()
    await crowd.come(*range(100), request_class="interactive")
    await crowd.come(*"abcd")
    await crowd.come(*"WXYZ", request_class="batch")
    assert crowd.inside[50:] == list("abWX")
    await crowd.leave(0, "W")
    assert crowd.inside[-2:] == [50, "Y"]


async def test_a_full_queue_drops_the_lowest_class_first():
    crowd = Crowd(limits={"queue": 3})
    await crowd.come(*range(50), request_class="interactive")
    await crowd.come(*"abcde", request_class="batch")
    await crowd.come(*range(50, 54), request_class="interactive")
    assert set(crowd.refused) == {*"cde", 53}


@pytest.mark.parametrize(("has_priorities", "order"), [(True, [-1, 0, 5]), (False, [5, 0, -1])])
async def test_the_queue_follows_vllms_priorities_only_where_the_pods_do(fleet, has_priorities, order):
    pod, turns = await fleet.add_pod("a", slots=4, has_priorities=has_priorities), asyncio.Semaphore(0)

    async def held(request):
        await turns.acquire()
        return Response()

    pod.answer = held
    http = await fleet.add_router()
    await settled(http)
    requests = [asyncio.create_task(ask(http, priority=9)) for _ in range(5)]
    await eventually(lambda: len(pod.received) == 5)
    for waiting, priority in enumerate([5, 0, -1], 1):
        requests.append(asyncio.create_task(ask(http, priority=priority)))
        await eventually(lambda waiting=waiting: fleet.routers[0].handler.queues.waiting == waiting)
    for received in range(6, 9):
        turns.release()
        await eventually(lambda received=received: len(pod.received) == received)
    assert [json.loads(body[body.index(b"{") :])["priority"] for _, body in pod.received[5:]] == order
    for request in requests:
        request.cancel()


@pytest.mark.parametrize(("flood_class", "chosen"), [("batch", "a"), ("interactive", "b")])
async def test_another_routers_batch_work_does_not_drive_a_chat_from_its_cache(fleet, flood_class, chosen):
    pods = [await fleet.add_pod(name, slots=8) for name in "ab"]
    text = "a chat that is cached on the first pod " * 5
    pods[0].hold(text)
    pods[0].answer = pods[1].answer = stream_of(b"data: 1\n\n", end="hang")
    first, second = [await fleet.add_router(pods=2) for _ in range(2)]
    await settled(second)
    headers = {"x-warmpod-pod": "a", "x-warmpod-class": flood_class}
    flood = [
        asyncio.create_task(first.post("/v1/completions", json={"prompt": "x"}, headers=headers)) for _ in range(10)
    ]
    view = fleet.routers[1].fleet
    await eventually(lambda: view.known_load(view.mirror.pods["a"]).requests == 10)

    async def pod_for(prompt):
        body = {"prompt": prompt, "service_tier": "priority"}
        async with second.stream("POST", "/v1/completions", json=body) as reply:
            return reply.headers["x-warmpod-pod"]

    assert await pod_for("with no hit, a free slot is better") == "b"
    assert await pod_for(text) == chosen
    for request in flood:
        request.cancel()


async def test_the_log_status_and_metrics_tell_tenants_classes_and_models_apart(fleet, tmp_path):
    pods, log = [await fleet.add_pod(name, names=("served", "alias")) for name in "ab"], tmp_path / "access.log"
    outcomes = ["answer", "cut", "answer", "cut", "cut", "invalid"]

    async def answer(request):
        if (outcome := outcomes.pop(0)) == "cut":
            await cut(request)
        if outcome == "invalid":
            return Response(status_code=400)
        async with request.state.pod.generating(prompt_tokens=5):
            return Response()

    pods[0].answer = pods[1].answer = answer
    tenants = TENANTS | {"plain": {"keys": "plain", "tokens_per_minute": 1}}
    http = await fleet.add_router(pods=2, access_log=str(log), **SETTINGS | {"tenants": tenants})
    await settled(http, **ADMIN)
    await ask(http, "plain", model="alias", user="ann")
    await ask(http, "plain", model="what a client made up")
    await ask(http, "chat", service_tier="flex", metadata={"user_id": "bo"})
    await ask(http, "chat")
    await ask(http, "chat")
    await settled(http, **ADMIN)
    assert [(line["class"], line["user"], line["retries"]) for line in read_log(log)[:3]] == [
        ("standard", "ann", 0),
        ("standard", None, 0),
        ("batch", "bo", 1),
    ]
    counts = ("tenant", "class", "model", "requests", "errors", "invalid", "refusals")
    rows = (await status(http, **ADMIN))["service"]
    assert [tuple(row[name] for name in counts) for row in rows] == [
        ("chat", "batch", "served", 1, 0, 0, 0),
        ("chat", "interactive", "served", 2, 1, 1, 0),
        ("plain", "standard", "served", 2, 0, 0, 1),
    ]
    assert [row["ttft_s"]["mean"] is not None for row in rows] == [True, False, True]
    pods[0].answer = pods[1].answer = stream_of()
    families = text_string_to_metric_families((await http.get("/metrics", headers=ADMIN)).text)
    samples = {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}
    assert samples["warmpod_service_refusals_total", "plain", "served", "standard"] == 1
    assert samples["warmpod_service_ttft_seconds_count", "batch", "chat", "served"] == 1


async def test_a_reload_changes_a_tenants_class_and_a_removed_tenant_keeps_its_own(fleet):
    await fleet.add_pod("a", control_number=0)
    first, second = [await fleet.add_router(**SETTINGS) for _ in range(2)]
    await settled(second, **ADMIN)
    tenants = {"chat": {"keys": "chat", "class": "batch"}, "new": {"keys": "new", "class": "interactive"}}
    fleet.runtime.config = type(fleet.runtime.config)(model="fake", **SETTINGS | {"tenants": tenants})
    (await first.post("/warmpod/reload", headers=ADMIN)).raise_for_status()
    replies = [await ask(second, key, "interactive") for key in ("chat", "new", "jobs")]
    assert [reply.headers["x-warmpod-class"] for reply in replies] == ["batch", "interactive", "batch"]
