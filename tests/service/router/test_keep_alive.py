"""Streams that wait, when the pods have vLLM's `--sse-keep-alive-interval`."""

import asyncio
import json
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
from starlette.responses import JSONResponse, StreamingResponse

from cluster.protocol.stream_handoff import CARRIED_ROUTES, KEEP_ALIVE_EVENT
from tests.service.router.test_faults import chunk
from tests.service.router.test_split import LONG, add_role, prefilled
from tests.support.carrying import add_holding_pod, proxy_before
from tests.support.fake import eventually, settled
from tests.support.stub_engine import cut_connections, stream_of

INTERVAL_S = 0.05
STREAM = {"prompt": "Once upon a time", "stream": True}
FIRST, SECOND, DONE = b'data: {"n": 1}\n\n', b'data: {"n": 2}\n\n', b"data: [DONE]\n\n"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(params=["relay", "haproxy"])
def path(request):
    return request.param


@pytest.fixture
def log(tmp_path):
    return tmp_path / "access.log"


@pytest.fixture
def start(fleet, path, log):
    async def start(**settings):
        router = await fleet.add_router(behind_our_proxy=path == "haproxy", access_log=str(log), **settings)
        await settled(router)
        return await fleet.enter_async_context(proxy_before(router.base_url)) if path == "haproxy" else router

    return start


class Stream:
    def __init__(self, reply):
        self.reply = reply
        self._lines = reply.aiter_lines()

    async def event(self):
        lines = []
        while line := await anext(self._lines, None):
            lines.append(line)
        return "".join(f"{line}\n" for line in [*lines, ""]).encode() if lines else None

    async def expect_keep_alives(self):
        assert [await self.event() for _ in range(3)] == [KEEP_ALIVE_EVENT] * 3

    async def data(self):
        while (event := await self.event()) == KEEP_ALIVE_EVENT:
            pass
        return event

    async def rest(self):
        events = []
        while event := await self.data():
            events.append(event)
        return events


@asynccontextmanager
async def opened(http, route="/v1/completions", **body):
    async with asyncio.timeout(20), http.stream("POST", route, json=STREAM | body) as reply:
        assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
        assert not {"x-warmpod-rest", "x-warmpod-if-broken"} & set(reply.headers)
        yield Stream(reply)


@asynccontextmanager
async def full(http, pod):
    """A pod of one slot has two places."""
    release = asyncio.Event()
    usual = pod.answer

    async def answer_later(request):
        await release.wait()
        return JSONResponse({})

    pod.answer = answer_later
    held = asyncio.gather(*(http.post("/v1/completions", json={"prompt": "held"}) for _ in range(2)))
    await eventually(lambda: pod.open_requests == 2)
    pod.answer = usual
    try:
        yield release
    finally:
        release.set()
        await held


async def records(http, log):
    await settled(http)
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("route", CARRIED_ROUTES)
async def test_a_stream_is_kept_alive_in_the_queue_and_then_takes_its_usual_path(fleet, start, path, route):
    pod = await add_holding_pod(fleet, "a", slots=1, keep_alive_s=INTERVAL_S)
    http = await start()
    async with full(http, pod) as release, opened(http, route) as stream:
        await stream.expect_keep_alives()
        assert "x-warmpod-pod" not in stream.reply.headers
        assert stream.reply.headers["x-warmpod-class"] == "standard"
        release.set()
        events = await pod.streams.get()
        events.put_nowait(FIRST)
        assert await stream.data() == FIRST
        await asyncio.sleep(4 * INTERVAL_S)  # a comment from the router would now make the proxy give the pod up
        for event in (SECOND, DONE, None):
            events.put_nowait(event)
        assert await stream.rest() == [SECOND, DONE]
    assert len(pod.collections) == (path == "haproxy")


async def test_a_stream_is_kept_alive_while_a_prefill_pod_works(fleet, start):
    prefill = await add_role(fleet, "p", "prefill", keep_alive_s=INTERVAL_S)
    decode = await add_role(fleet, "d", "decode", keep_alive_s=INTERVAL_S)
    computed = asyncio.Event()

    async def prefill_slowly(request):
        await computed.wait()
        return await prefilled(request)

    prefill.answer = prefill_slowly
    decode.answer = stream_of(FIRST, DONE)
    http = await start(pods=2, split_tokens=100)
    async with opened(http, prompt=LONG) as stream:
        await eventually(lambda: prefill.open_requests)
        await stream.expect_keep_alives()
        assert not decode.received
        computed.set()
        assert await stream.rest() == [FIRST, DONE]


async def test_a_stream_that_has_had_only_keep_alives_moves_when_its_pod_dies(fleet, start, log):
    pods = [await add_holding_pod(fleet, name, keep_alive_s=INTERVAL_S) for name in "ab"]
    http = await start(pods=2)
    async with opened(http) as stream:
        first, second = await eventually(lambda: next((each for each in (pods, pods[::-1]) if each[0].received), None))
        (await first.streams.get()).put_nowait(KEEP_ALIVE_EVENT)  # vLLM's own, in its prefill
        await stream.expect_keep_alives()
        cut_connections(first.server)
        events = await second.streams.get()
        await stream.expect_keep_alives()
        for event in (FIRST, DONE, None):
            events.put_nowait(event)
        assert await stream.rest() == [FIRST, DONE]
    [record] = await records(http, log)
    assert (record["status"], record["pod"], record["retries"]) == (200, second.id, 1)


async def test_a_stream_is_kept_alive_until_another_pod_resumes_it(fleet, start):
    pods = [await add_holding_pod(fleet, name, keep_alive_s=INTERVAL_S) for name in "ab"]
    pods[0].answer = stream_of(chunk("a", [1], prompt_token_ids=[9]), end="break")
    pods[0].hold(STREAM["prompt"])
    http = await start(pods=2, resume_streams=True)
    async with opened(http) as stream:
        assert b'"text":"a"' in await stream.data()
        events = await pods[1].streams.get()
        await stream.expect_keep_alives()
        for event in (chunk("ab", [1, 2], "stop"), DONE, None):
            events.put_nowait(event)
        resumed, done = await stream.rest()
    assert b'"text":"b"' in resumed and done == DONE


async def test_the_engines_own_keep_alives_pass_after_the_first_event(fleet, start):
    pod = await fleet.add_pod("a", keep_alive_s=60)
    pod.answer = stream_of(FIRST, KEEP_ALIVE_EVENT, DONE)
    reply = await (await start()).post("/v1/completions", json=STREAM)
    assert (reply.content, reply.headers["x-warmpod-pod"]) == (FIRST + KEEP_ALIVE_EVENT + DONE, "a")


async def read_with_official_client(http, route):
    options = {"api_key": "none", "max_retries": 0}
    if route == "/v1/messages":
        async with anthropic.AsyncAnthropic(base_url=str(http.base_url), **options) as client:
            stream = await client.messages.create(model="fake", messages=HELLO, max_tokens=1, stream=True)
            return [event async for event in stream]
    async with openai.AsyncOpenAI(base_url=str(http.base_url.join("/v1")), **options) as client:
        if route == "/v1/responses":
            stream = await client.responses.create(model="fake", input="Hello", stream=True)
        else:
            stream = await client.chat.completions.create(model="fake", messages=HELLO, stream=True)
        return [event async for event in stream]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
async def test_a_refusal_after_a_keep_alive_is_raised_by_the_client_and_logged_as_a_429(fleet, start, log, route):
    pod = await fleet.add_pod("a", slots=1, keep_alive_s=INTERVAL_S)
    http = await start(limits={"queue_s": 10 * INTERVAL_S})
    async with full(http, pod):
        with pytest.raises((openai.APIError, anthropic.APIError), match="at its capacity") as raised:
            await read_with_official_client(http, route)
    assert getattr(raised.value, "status_code", 200) == 200
    assert "rate_limit_error" in str(raised.value.body)
    assert [record["status"] for record in await records(http, log)] == [429, 200, 200]


@pytest.mark.parametrize(
    ("answer", "code", "message"),
    [
        (JSONResponse({"error": {"message": "Too long.", "code": 400}}, 400), 400, "Too long."),
        (StreamingResponse(["<html>"], 500), 502, "The engine answered with the status 500, and with no stream."),
    ],
)
async def test_the_engines_error_after_a_keep_alive_is_the_streams_event(fleet, start, log, answer, code, message):
    pod = await fleet.add_pod("a", keep_alive_s=INTERVAL_S)
    answers = asyncio.Queue()
    pod.answer = lambda request: answers.get()
    http = await start()
    async with opened(http) as stream:
        answers.put_nowait(answer)
        [event] = await stream.rest()
    error = json.loads(event.removeprefix(b"data: "))["error"]
    assert (error["code"], error["message"]) == (code, message)
    assert [record["status"] for record in await records(http, log)] == [answer.status_code]


async def test_a_pod_that_dies_after_a_wait_and_an_event_ends_the_stream_with_an_error(fleet, start):
    pod = await add_holding_pod(fleet, "a", keep_alive_s=INTERVAL_S)
    async with opened(await start()) as stream:
        (await pod.streams.get()).put_nowait(FIRST)
        assert await stream.data() == FIRST
        await pod.stop()
        [event] = await stream.rest()
    assert json.loads(event.removeprefix(b"data: "))["error"]["code"] == 502


@pytest.mark.parametrize("path", ["haproxy"])
async def test_the_proxy_tells_a_waiting_client_that_its_router_has_died(fleet, start):
    await add_holding_pod(fleet, "a", keep_alive_s=INTERVAL_S)
    async with opened(await start()) as stream:
        await stream.expect_keep_alives()
        cut_connections(fleet.servers[0])
        [event] = await stream.rest()
    assert json.loads(event.removeprefix(b"data: "))["error"]["code"] == 502


async def test_a_client_that_leaves_while_it_is_kept_alive_stops_its_request(fleet, start, log):
    pod = await add_holding_pod(fleet, "a", keep_alive_s=INTERVAL_S)
    http = await start()
    async with opened(http):
        await pod.streams.get()
    await eventually(lambda: not pod.open_requests)
    assert [record["status"] for record in await records(http, log)] == [499]


@pytest.mark.parametrize(("keep_alive_s", "stream"), [(0, True), (INTERVAL_S, False)])
async def test_without_the_flag_or_a_stream_a_late_refusal_keeps_its_status(fleet, start, keep_alive_s, stream):
    pod = await fleet.add_pod("a", slots=1, keep_alive_s=keep_alive_s)
    http = await start(limits={"queue_s": 6 * INTERVAL_S})
    async with full(http, pod):
        reply = await http.post("/v1/completions", json=STREAM | {"stream": stream})
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "2")
