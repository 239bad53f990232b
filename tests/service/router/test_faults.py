import asyncio
import json
import signal

import pytest
from redis import Redis
from starlette.responses import JSONResponse, PlainTextResponse, Response

from cluster.index import leases, schema
from cluster.router import pod_watch, retries
from tests.support.fake import NAMES, eventually, running, settled, status
from tests.support.stub_engine import stream_of

ROUTES = ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"]


@pytest.fixture
def _quick_watch(monkeypatch):
    """Only for the tests of silence. To the others, a pause of this process would look like a silent pod."""
    monkeypatch.setattr(pod_watch, "SILENT_S", 0.2)
    monkeypatch.setattr(pod_watch, "TICK_S", 0.05)


def events_of(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


async def ask(http, path="/v1/completions", **body):
    return await http.post(path, json={"prompt": "x", "stream": True} | body)


@pytest.mark.parametrize("failure", ["after its headers", "in half an event", "in a whole answer", "engine dead"])
async def test_a_request_moves_when_its_pod_fails_before_the_first_byte(http, pods, failure):
    async def dead(request):
        request.state.pod.engine.errored = True
        return JSONResponse({"error": "EngineDeadError"}, 500)

    answers = {
        "in a whole answer": stream_of(b"{", end="break", headers={"content-length": "100"}),
        "engine dead": dead,
        "in half an event": stream_of(b"data: {", end="break"),
    }
    pods[0].answer = answers.get(failure) or stream_of(end="break")
    for _ in range(2):
        assert (await ask(http)).json() == {"pod": "b"}
    assert len(pods[0].received) == 1


async def test_retries_stop_when_their_budget_is_spent(fleet, pods, monkeypatch):
    monkeypatch.setattr(retries, "MAX_RETRIES", 3)
    http = await fleet.add_router(pods=2)
    await settled(http)
    pods[0].answer = pods[1].answer = stream_of(end="break")
    assert {(await ask(http)).status_code for _ in range(20)} == {502, 503}
    assert sum(len(pod.received) for pod in pods) <= 20 + 3 + 0.2 * 20


@pytest.mark.parametrize("path", ROUTES)
async def test_a_stream_that_breaks_ends_in_an_error_event_of_its_api(http, pods, path):
    pods[0].answer = pods[1].answer = stream_of(b'data: {"n": 1}\n\ndata: {"n', end="break")
    reply = await ask(http, path)
    first, last = events_of(reply.text)
    assert first == {"n": 1} and "pod failed" in last["error"]["message"] and "[DONE]" not in reply.text
    assert ("event: error" in reply.text) == (last.get("type") == "error") == ("completions" not in path)
    assert sum(len(pod.received) for pod in pods) == 1


@pytest.mark.usefixtures("_quick_watch")
async def test_a_frozen_pod_leaves_the_rotation_its_unstarted_requests_move_and_its_streams_end(http, pods):
    pods[0].answer = stream_of(b'data: {"n": 1}\n\n', end="hang")
    async with http.stream("POST", "/v1/completions", json={"prompt": "x"}, headers={"x-warmpod-pod": "a"}) as started:
        pods[0].thawed.clear()
        pods[0].publishing.cancel()
        moved = await asyncio.gather(*(ask(http, prompt=f"{n}") for n in range(6)))
        assert [reply.json() for reply in moved] == [{"pod": "b"}] * 6
        assert "error" in events_of((await started.aread()).decode())[-1]
    assert "Pod a does not answer, and gets no requests." in (await status(http))["problems"]
    pods[0].answer = pods[1].answer
    pods[0].thawed.set()

    async def is_back():
        return (await ask(http)).headers["x-warmpod-pod"] == "a"

    await eventually(is_back)


@pytest.mark.usefixtures("_quick_watch")
async def test_a_slow_pod_that_lives_is_left_to_answer(http, pods):
    async def slow(request):
        await asyncio.sleep(2 * pod_watch.LOST_TICKS * pod_watch.TICK_S)
        return PlainTextResponse("late")

    pods[0].answer = pods[1].answer = slow
    assert (await ask(http)).text == "late" and sum(len(pod.received) for pod in pods) == 1


async def test_a_pod_that_only_gives_server_errors_is_passed_over_and_its_errors_are_its_own(http, pods):
    async def broken(request):
        return Response(status_code=500, content="the engine's")

    pods[0].answer = broken
    replies = [await ask(http, prompt=f"{n}") for n in range(20)]
    assert [reply.text for reply in replies if reply.status_code != 200] == ["the engine's"] * pod_watch.FAILING_ANSWERS


async def test_a_status_that_tells_of_a_pods_death_no_longer_counts_it_as_ready(http, pods, redis_server):
    """The pod's info is left as a router would have it between two polls."""
    async with leases.connect(redis_server.url) as redis:
        await leases.renew(redis.pipeline(), NAMES, "failures", "pod", schema.Failure("a", "Pod a died")).execute()
    answer = await status(http)
    assert answer["state"] == "degraded" and answer["problems"] == ["1 of 2 pods are ready.", "Pod a died"]
    assert [pod["id"] for pod in answer["pods"]] == ["b"]


async def test_requests_succeed_before_redis_has_started(fleet, redis_server):
    redis_server.send_signal(signal.SIGSTOP)
    pod = await fleet.add_pod("a")
    http = await fleet.add_router(find_pods=lambda: [pod.publisher.info.url])
    await eventually(fleet.routers[0].fleet.mirror.ready_pods)
    assert (await ask(http)).json() == {"pod": "a"} and (await status(http))["state"] == "degraded"
    redis_server.send_signal(signal.SIGCONT)
    assert (await settled(http))["problems"] == []


async def test_redis_keys_level_off_as_pods_are_replaced_under_traffic(fleet, redis_server, monkeypatch):
    monkeypatch.setattr("cluster.index.publisher.LEASE_S", 2)
    monkeypatch.setattr("cluster.index.event_log.ENDED_KEPT_S", 2)
    monkeypatch.setattr("cluster.index.leases.renew.__defaults__", (2,))
    pod, http, redis = await fleet.add_pod("first"), await fleet.add_router(), Redis.from_url(redis_server.url)
    for number in range(20):
        pod, old = await fleet.add_pod(f"pod{number}"), pod
        await eventually(lambda pod=pod: pod.id in fleet.routers[0].fleet.mirror.pods)
        old.publishing.cancel()
        await old.stop()
        assert (await ask(http)).json() == {"pod": pod.id}
    await eventually(lambda: {key.split(b":")[4] for key in redis.keys("*:pods:*")} == {b"pod19"})
    nodes = set(redis.keys(schema.Names("default").node_of("*")))  # a dead pod's log is found for a week
    assert len(nodes) == 21 and all(0 < redis.ttl(key) <= schema.PODS_KEPT_S for key in nodes)
    assert all(0 < redis.ttl(key) <= schema.RECORDS_KEPT_S for key in set(redis.keys("*")) - nodes)


def chunk(text, ids, finish=None, answer="first", **more):
    choice = {"index": 0, "text": text, "token_ids": ids, "finish_reason": finish, "logprobs": {"tokens": list(ids)}}
    return b"data: %s\n\n" % json.dumps({"id": answer, "choices": [choice | more]}).encode()


@pytest.mark.parametrize("shows_ids", [False, True])
async def test_a_resumed_stream_loses_and_repeats_nothing(fleet, pods, shows_ids):
    http = await fleet.add_router(pods=2, resume_streams=True)
    await settled(http)
    pods[0].answer = stream_of(chunk("a", [1], prompt_token_ids=[9]), chunk("", [2]), end="break")
    replayed = chunk("a", [1, 2], answer="second", prompt_token_ids=[9])
    rest, answered = stream_of(replayed, chunk("bc", [3], "stop", "second"), b"data: [DONE]\n\n"), []

    async def resume(request):
        answered.extend(request.state.tracked.answered)
        return await rest(request)

    pods[1].answer = resume
    reply = await ask(http, return_token_ids=shows_ids)
    choices = [event["choices"][0] for event in events_of(reply.text) if event["id"] == "first"]
    assert [(each["text"], each["logprobs"]["tokens"]) for each in choices] == [("a", [1]), ("", [2]), ("bc", [3])]
    assert [each["token_ids"] for each in choices] == ([[1], [2], [3]] if shows_ids else [None] * 3)
    assert [each.get("prompt_token_ids") for each in choices] == [[9] if shows_ids else None, None, None]
    assert answered == [1, 2] and reply.text.endswith("[DONE]\n\n")


async def test_a_stream_that_breaks_after_its_last_token_is_completed_by_the_router(fleet, pods):
    http = await fleet.add_router(pods=2, resume_streams=True)
    await settled(http)
    pods[0].answer = stream_of(chunk("a", [1], "stop", prompt_token_ids=[9, 9]), end="break")
    reply = await ask(http, stream_options={"include_usage": True})
    assert events_of(reply.text)[-1]["usage"]["total_tokens"] == 3 and not pods[1].received


@pytest.mark.parametrize(
    ("resume", "body"),
    [(False, {}), (True, {"n": 2}), (True, {"tools": [{}]}), (True, {"response_format": {"type": "x"}})],
)
async def test_other_streams_are_neither_changed_nor_parsed(fleet, pods, resume, body):
    http = await fleet.add_router(pods=2, resume_streams=resume)
    await settled(http)
    pods[0].answer = stream_of(b"data: {not json\n\n")
    assert (await ask(http, **body)).text == "data: {not json\n\n"
    assert b"return_token_ids" not in pods[0].received[0][1]


@pytest.mark.usefixtures("_quick_watch")
async def test_a_busy_pod_keeps_its_requests_while_its_actor_sees_it_work_and_new_ones_go_elsewhere(fleet):
    async def stand_in():
        while True:
            await leases.extend_pod(fleet.routers[0].redis.pipeline(), NAMES, "a").execute()
            await asyncio.sleep(0.1)

    busy, _ = await fleet.add_pod("a"), await fleet.add_pod("b")
    http = await fleet.add_router(pods=2)
    await settled(http)
    busy.thawed.clear()
    busy.publishing.cancel()
    await fleet.enter_async_context(running(stand_in()))
    waiting = asyncio.create_task(http.post("/v1/completions", json={"prompt": "x"}, headers={"x-warmpod-pod": "a"}))
    watched = fleet.routers[0].watch._watched
    await eventually(lambda: "a" in watched and watched["a"].ticks > 2 * pod_watch.LOST_TICKS)
    assert [(await ask(http, prompt=f"{n}")).json() for n in range(4)] == [{"pod": "b"}] * 4
    assert "Pod a is too busy to answer, so new requests go to others." in (await status(http))["problems"]
    busy.thawed.set()
    assert (await waiting).json() == {"pod": "a"}
