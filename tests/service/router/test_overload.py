import asyncio
import threading
from collections import Counter

import pytest
from starlette.responses import Response

from tests.support.fake import ByteRenderer, eventually, settled, status
from tests.support.stub_engine import stream_of

ADMIN = {"authorization": "Bearer admin"}
TENANTS = {"tenants": {"flood": "f", "quiet": ["q"]}, "admin_key": "admin"}


async def held_pod(fleet, slots):
    pod = await fleet.add_pod("a", slots=slots)
    pod.turns = asyncio.Semaphore(0)

    async def held(request):
        await pod.turns.acquire()
        return Response()

    pod.answer = held
    return pod


def send(http, count, key="", path="/v1/completions"):
    return [
        asyncio.create_task(http.post(path, json={"prompt": key}, headers={"x-api-key": key})) for _ in range(count)
    ]


async def test_past_the_slots_and_the_queue_a_request_gets_429_with_retry_after(fleet):
    pod, http = await held_pod(fleet, slots=8), await fleet.add_router(limits={"queue": 5})
    await settled(http)
    requests = send(http, 20, path="/v1/messages")
    await eventually(lambda: sum(each.done() for each in requests) == 5)
    refused = next(each.result() for each in requests if each.done())
    assert (refused.headers["retry-after"], refused.json()["error"]["type"]) == ("2", "rate_limit_error")
    assert len(pod.received) == 10 and (await status(http))["routers"][0]["waiting"] == 5
    assert 'status="429"} 5.0' in await _metrics(http, pod)
    for _ in range(15):
        pod.turns.release()
    assert Counter(reply.status_code for reply in await asyncio.gather(*requests)) == {200: 15, 429: 5}


async def _metrics(http, pod):
    held, pod.answer = pod.answer, stream_of()
    text = (await http.get("/metrics")).text
    pod.answer = held
    return text


async def test_a_wait_is_bounded_and_abandoned_waiters_leave_no_trace(fleet):
    pod, http = await held_pod(fleet, slots=4), await fleet.add_router(limits={"queue_s": 1})
    await settled(http)
    running = send(http, 5)
    await eventually(lambda: len(pod.received) == 5)
    assert (await send(http, 1)[0]).status_code == 429
    queue, queued = fleet.routers[0].handler.queues.of(None), send(http, 200)
    await eventually(lambda: queue.waiting > 20)
    for request in queued + running:
        request.cancel()
    await settled(http)
    assert queue.waiting == 0
    before, again = len(pod.received), send(http, 5)
    await eventually(lambda: len(pod.received) == before + len(again))


async def test_one_tenants_flood_does_not_starve_another(fleet):
    pod, http = await held_pod(fleet, slots=10), await fleet.add_router(limits={"queue": 20}, **TENANTS)
    await settled(http, **ADMIN)
    flood = send(http, 60, "f")
    await eventually(lambda: sum(each.done() for each in flood) == 60 - 9 - 20)
    quiet = send(http, 6, "q")  # four find room at once, and two take the flood's places in the queue
    await eventually(lambda: sum(each.done() for each in flood) == 60 - 9 - 18)
    for _ in range(2):
        pod.turns.release()
    await eventually(lambda: len(pod.received) == 15)
    assert [b'"q"' in body for _, body in pod.received] == [False] * 9 + [True] * 6
    for _ in range(40):
        pod.turns.release()
    assert {reply.status_code for reply in await asyncio.gather(*quiet)} == {200}
    await asyncio.gather(*flood)


@pytest.mark.parametrize(
    ("body", "code", "limit"),
    [
        (b" " * ((1 << 20) + 1), 413, "1.0MiB"),
        (b'{"a":' * 129 + b"1" + b"}" * 129, 400, "128 levels"),
        (b"[" * 100_000, 400, "128 levels"),
        (b'{"prompt": [%s"a"]}' % (b'"a",' * 4096), 400, "4096"),
        (b'{"prompt": ["a", "b"], "n": "3e3"}', 400, "4096"),
    ],
    ids=["size", "nesting", "far too deep", "batch", "choices"],
)
async def test_what_is_over_a_limit_is_refused_by_name(fleet, pods, body, code, limit):
    async def in_chunks():
        yield body

    http = await fleet.add_router(pods=2, limits={"body": "1MiB"})
    await settled(http)
    for content in (body, in_chunks()):
        reply = await http.post("/v1/completions", content=content)
        assert reply.status_code == code and limit in reply.json()["error"]["message"]
    assert [pod.received for pod in pods] == [[], []]


async def test_what_real_clients_send_is_within_the_limits(fleet):
    await fleet.add_pod("a", context_tokens=1 << 20)
    http = await fleet.add_router()
    await settled(http)
    schema = {"type": "string"}
    for _ in range(40):
        schema = {"type": "object", "properties": {"inner": schema}}
    bodies = {
        "/v1/completions": {"prompt": list(range(200_000))},
        "/v1/embeddings": {"input": ["a"] * 2048},
        "/v1/responses": {"input": [{"role": "user", "content": "a"}] * 5000},
        "/v1/chat/completions": {"tools": [schema], "image": "a" * (20 << 20)},
    }
    assert [(await http.post(path, json=body)).status_code for path, body in bodies.items()] == [200] * 4


async def test_health_answers_and_streams_flow_while_a_long_prompt_is_rendered(http, pods, monkeypatch):
    begun, release, calls = threading.Event(), threading.Event(), ByteRenderer.calls
    pods[0].answer = pods[1].answer = stream_of(*[b"data: 1\n\n"] * 3)

    async def slow_calls(*arguments):
        begun.set()
        release.wait()
        return await calls(*arguments)

    async with http.stream("POST", "/v1/completions", json={"prompt": "a"}) as streaming:
        monkeypatch.setattr(ByteRenderer, "calls", slow_calls)
        [long] = send(http, 1)
        await eventually(begun.is_set)
        assert (await http.get("/health")).status_code == 200 and len(await streaming.aread()) == 27
    assert not long.done()
    release.set()
    assert (await long).status_code == 200
