import asyncio
import json

import httpx
import pytest
from starlette.responses import Response, StreamingResponse

from tests.support.fake import eventually, settled
from tests.support.stub_engine import stream_of

WARM = "a warm prefix, and quite a long one too"


async def test_the_clients_bytes_reach_the_pod_and_the_pods_answer_comes_back_unchanged(http, pods):
    async def teapot(request):
        return Response(status_code=418, content=b"\xff not json", headers={"x-engine": "own"})

    pods[0].answer = teapot
    body = b'{ "prompt":"hi",  "unknown": [1e2, "\\u00e9"] }'
    sent = {"x-warmpod-pod": "a", "traceparent": "00-1", "authorization": "Bearer mine", "x-warmpod-hints": "forged"}
    reply = await http.post("/v1/completions", content=body, headers=sent)
    assert (reply.status_code, reply.content, reply.headers["x-engine"]) == (418, b"\xff not json", "own")
    assert reply.headers["x-warmpod-reason"] == "pinned"
    [(headers, received)] = pods[0].received
    assert (
        received == body
        and headers["traceparent"] == "00-1"
        and headers["x-warmpod-token"] == pods[0].token["x-warmpod-token"]
    )
    assert "authorization" not in headers and "forged" not in headers.getlist("x-warmpod-hints")


async def test_each_chunk_is_delivered_before_the_pod_sends_the_next(http, pods):
    delivered = asyncio.Semaphore(0)

    async def lockstep(request):
        async def body():
            for number in range(5):
                yield b"%d" % number
                await delivered.acquire()

        return StreamingResponse(body())

    pods[0].answer = pods[1].answer = lockstep
    chunks = []
    async with http.stream("POST", "/v1/completions", json={"prompt": "x"}) as reply:
        async for chunk in reply.aiter_raw():
            chunks.append(chunk)
            delivered.release()
    assert chunks == [b"0", b"1", b"2", b"3", b"4"]


@pytest.mark.parametrize("mid_stream", [False, True])
async def test_abandoned_requests_end_on_the_pods_and_leave_no_load(http, pods, mid_stream):
    async def silent(request):
        await asyncio.Future()

    pods[0].answer = pods[1].answer = stream_of(b"first", end="hang", media_type=None) if mid_stream else silent
    requests = [asyncio.create_task(http.post("/v1/completions", json={"prompt": f"{n}"})) for n in range(50)]
    await eventually(lambda: sum(len(pod.received) for pod in pods) == 50)
    for request in requests:
        request.cancel()
    assert [pod["in_flight"] for pod in (await settled(http))["pods"]] == [0, 0]
    assert [pod.publisher.shares for pod in pods] == [{}, {}]


async def test_a_stream_that_breaks_does_not_look_complete(http, pods):
    pods[0].answer = pods[1].answer = stream_of(b"first", end="break", media_type=None)
    with pytest.raises(httpx.RemoteProtocolError):
        await http.post("/v1/completions", json={"prompt": "x"})
    assert sum(len(pod.received) for pod in pods) == 1


async def test_a_request_moves_on_when_its_pod_cannot_be_reached(http, pods):
    pods[0].hold(WARM)
    await eventually(lambda: pods[0].publisher.number > 1)
    await settled(http)
    await pods[0].stop()
    reply = await http.post("/v1/completions", json={"prompt": WARM})
    assert (reply.status_code, reply.headers["x-warmpod-pod"], reply.headers["x-warmpod-predicted-tokens"]) == (
        200,
        "b",
        "0",
    )
    await pods[1].stop()
    assert (await http.post("/v1/completions", json={"prompt": WARM})).status_code == 503


@pytest.mark.parametrize("body", [b"", b"{", b"[1]", b'{"prompt": "\xff"}', b'{"no prompt": 1}'])
async def test_what_the_router_cannot_read_is_left_to_the_engine(http, pods, body):
    reply = await http.post("/v1/completions", content=body)
    assert (reply.status_code, reply.headers["x-warmpod-reason"]) == (200, "load")
    assert [received for pod in pods for _, received in pod.received] == [body]


@pytest.mark.parametrize(
    "path", ["/reset_prefix_cache", "/v1/load_lora_adapter", "/collective_rpc", "/invocations", "/warmpod/reset"]
)
async def test_vllms_control_routes_are_not_served(http, pods, path):
    reply = await http.post(path, json={})
    assert reply.status_code == 404 and path in reply.json()["error"]["message"]
    assert [pod.received for pod in pods] == [[], []]


async def test_our_refusals_take_the_format_of_the_api_that_was_called(http):
    body = {"prompt": "x", "skip_reading_prefix_cache": "yes"}
    openai, anthropic = [await http.post(path, json=body) for path in ("/v1/completions", "/v1/messages")]
    assert openai.status_code == anthropic.status_code == openai.json()["error"]["code"] == 400
    assert anthropic.json()["type"] == "error" and "skip_reading_prefix_cache" in json.dumps(anthropic.json()["error"])


async def test_keys(fleet, pods):
    http = await fleet.add_router(pods=2, api_key="user", admin_key="root")
    await settled(http, authorization="Bearer root")

    async def code(method, path, **headers):
        return (
            await http.request(method, path, headers={k.replace("_", "-"): v for k, v in headers.items()})
        ).status_code

    assert await code("GET", "/health") == 200
    assert await code("GET", "/v1/models") == await code("GET", "/v1/models", x_api_key=b"\xff") == 401
    assert await code("GET", "/v1/models", authorization="bearer user") == 200
    assert await code("GET", "/v1/models", x_api_key="user") == 200
    assert await code("GET", "/v1/models", x_api_key="user", x_warmpod_pod="a") == 403
    assert await code("GET", "/v1/models", authorization="Bearer root", x_warmpod_pod="a") == 200
    assert await code("GET", "/v1/models", authorization="Bearer root", x_warmpod_pod="nobody") == 404
    assert await code("GET", "/warmpod/status") == 401
    assert await code("POST", "/warmpod/pods/a/reset", authorization="Bearer user") == 403
