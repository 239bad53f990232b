"""Streams that the proxy collects from their pods, on Serve's own HAProxy."""

import asyncio
import json
import random
from contextlib import AsyncExitStack

import httpx
import pytest
from starlette.responses import Response

from cluster.protocol.pod_api import FAILED_HEADER, TOKEN_HEADER
from cluster.protocol.stream_handoff import PROXY_HEADER
from cluster.protocol.summary import Summary, as_event
from cluster.router import pod_watch
from cluster.router.gate import Gate
from cluster.router.streams.relay import Relay
from tests.support.carrying import add_holding_pod, proxy_before
from tests.support.fake import eventually, settled
from tests.support.stub_engine import cut_connections, stream_of

STREAM = {"prompt": "Once upon a time", "stream": True}
FIRST, SECOND, DONE = b'data: {"n": 1}\n\n', b'data: {"n": 2}\n\n', b"data: [DONE]\n\n"
SUMMARY = as_event(Summary(prompt_tokens=16, cached_tokens=4, output_tokens=2))
KEYS = {"admin_key": "admin", "tenants": {"search": ["search-key"]}}
ADMIN, TENANT = {"authorization": "Bearer admin"}, {"authorization": "Bearer search-key"}


async def start_proxy(fleet, **settings):
    router = await fleet.add_router(behind_our_proxy=True, **settings)
    await settled(router, **ADMIN)
    return await fleet.enter_async_context(proxy_before(router.base_url))


@pytest.fixture
async def pod(fleet):
    return await add_holding_pod(fleet, "a")


@pytest.fixture
async def proxy(fleet, pod, tmp_path):
    return await start_proxy(fleet, access_log=str(tmp_path / "access.log"))


class Begun(AsyncExitStack):
    """A stream whose first event has arrived, and whose rest has been asked for."""

    def __init__(self, proxy, pod, path="/v1/completions", **options):
        super().__init__()
        self._pod, self._stream = pod, proxy.stream("POST", path, json=STREAM, **options)

    async def __aenter__(self):
        collected = len(self._pod.collections)
        asking = asyncio.create_task(self.enter_async_context(self._stream))
        self.events = await self._pod.streams.get()
        self.events.put_nowait(FIRST)
        self.reply = await asking
        self.chunks = self.reply.aiter_raw()
        assert await anext(self.chunks) == FIRST
        await eventually(lambda: len(self._pod.collections) > collected)
        return self

    async def rest(self, *events):
        for event in events:
            self.events.put_nowait(event)
        return b"".join([chunk async for chunk in self.chunks])


async def records(proxy, tmp_path):
    await settled(proxy)
    return [json.loads(line) for line in (tmp_path / "access.log").read_text().splitlines()]


async def test_each_event_arrives_as_it_comes_with_the_routers_headers_and_none_of_the_proxys(proxy, pod):
    async with Begun(proxy, pod) as stream:
        stream.events.put_nowait(SECOND)
        assert await anext(stream.chunks) == SECOND
        assert await stream.rest(SUMMARY + DONE, None) == DONE
    ours = {name: value for name, value in stream.reply.headers.items() if name.startswith("x-warmpod-")}
    assert ours.keys() == {"x-warmpod-pod", "x-warmpod-predicted-tokens", "x-warmpod-reason", "x-warmpod-class"}
    assert stream.reply.headers["content-type"].startswith("text/event-stream")
    assert [router["carried_streams"] for router in (await settled(proxy))["routers"]] == [1]


async def test_status_says_which_path_the_streams_take(fleet, proxy, pod):
    async def path():
        answer = await settled(proxy)
        assert [router["stream_path"] for router in answer["routers"]] == [answer["stream_path"]]
        return answer["stream_path"]

    assert await path() == "haproxy"
    port = fleet.servers[0].servers[0].sockets[0].getsockname()[1]
    past_the_proxy = asyncio.create_task(proxy.post(f"http://127.0.0.1:{port}/v1/completions", json=STREAM))
    events = await pod.streams.get()
    for event in (FIRST, DONE, None):
        events.put_nowait(event)
    await past_the_proxy
    assert await path() == "relay"
    async with Begun(proxy, pod) as stream:
        await stream.rest(DONE, None)
    assert await path() == "haproxy"


async def test_the_router_counts_a_carried_stream_as_load_until_its_end_and_records_its_summary(
    fleet, proxy, pod, tmp_path
):
    async with Begun(proxy, pod) as stream:
        await asyncio.sleep(1)
        assert fleet.routers[0].fleet.load("a").weight == 1
        await stream.rest(SUMMARY + DONE, None)
    [record] = await records(proxy, tmp_path)
    assert (record["status"], record.get("error"), record["cached_tokens"]) == (200, None, 4)
    assert fleet.routers[0].fleet.load("a").weight == 0


async def test_streams_share_the_proxys_connection_to_a_router_whose_answers_end_late(fleet, proxy, pod, monkeypatch):
    clients = set()
    answer, end = Gate.__call__, Relay.end

    async def note_client(gate, scope, receive, send):
        clients.add(scope["client"])
        await answer(gate, scope, receive, send)

    async def end_late(relay, body):
        await client_has_all.wait()
        await end(relay, body)

    monkeypatch.setattr(Gate, "__call__", note_client)
    monkeypatch.setattr(Relay, "end", end_late)
    for _ in range(6):
        client_has_all = asyncio.Event()
        async with Begun(proxy, pod) as stream:
            assert await stream.rest(DONE, None) == DONE
        client_has_all.set()
        await eventually(lambda: not fleet.routers[0].fleet.load("a").weight)
    assert len(clients) <= 3  # HAProxy closes idle connections now and then


async def test_a_begun_stream_outlives_its_router_and_a_reload_of_the_proxy(fleet, proxy, pod):
    async with Begun(proxy, pod) as stream:
        cut_connections(fleet.servers[0])
        await eventually(lambda: not fleet.routers[0].fleet.load("a").weight)
        await proxy.api.reload()
        await asyncio.sleep(1)
        assert pod.open_requests == 1
        assert await stream.rest(SECOND, SUMMARY + DONE, None) == SECOND + DONE
    async with Begun(proxy, pod) as stream:
        assert await stream.rest(DONE, None) == DONE


@pytest.mark.parametrize("fault", ["engine", "process", "freeze"])
@pytest.mark.parametrize(
    ("path", "start"), [("/v1/completions", b'data: {"error"'), ("/v1/messages", b"event: error\ndata: ")]
)
async def test_a_broken_stream_ends_in_an_error_event(proxy, pod, monkeypatch, tmp_path, fault, path, start):
    monkeypatch.setattr(pod_watch, "SILENT_S", 0)
    monkeypatch.setattr(pod_watch, "LOST_TICKS", 2 if fault == "freeze" else 100)
    async with Begun(proxy, pod, path) as stream:
        if fault == "engine":
            stream.events.put_nowait(ConnectionAbortedError())
        elif fault == "process":
            cut_connections(pod.server)
        else:
            pod.thawed.clear()
        last = await stream.rest()
    pod.thawed.set()
    assert last.startswith(start)
    assert last.endswith(b"\n\n")
    assert json.loads(last.partition(b"data: ")[2])["error"]["message"].startswith("The pod failed in the middle")
    [record] = await records(proxy, tmp_path)
    assert record["error"].startswith("The pod failed")


async def test_a_client_that_leaves_a_silent_stream_stops_the_pods_work(proxy, pod, tmp_path):
    async with Begun(proxy, pod):
        pass
    await eventually(lambda: not pod.open_requests)
    [record] = await records(proxy, tmp_path)
    assert record["error"] == "The client left."


async def test_clients_that_leave_at_any_moment_leave_no_load(proxy, pod):
    async def feed():
        while True:
            events = await pod.streams.get()
            asyncio.get_running_loop().call_later(0.02, events.put_nowait, FIRST)

    async def leave(after_s):
        reader, writer = await asyncio.open_connection(proxy.base_url.host, proxy.base_url.port)
        body = json.dumps(STREAM).encode()
        writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        await (reader.read(1) if after_s is None else asyncio.sleep(after_s))
        writer.close()

    feeding = asyncio.create_task(feed())
    await asyncio.gather(*(leave(number / 200 if number % 2 else None) for number in range(60)))
    await settled(proxy)
    feeding.cancel()
    assert len(pod.received) >= 30
    assert pod.open_requests == 0


async def test_a_client_that_leaves_the_queue_gives_its_place_up(fleet):
    pod = await add_holding_pod(fleet, "a", slots=1)
    proxy = await start_proxy(fleet)
    async with Begun(proxy, pod), Begun(proxy, pod):
        waiting = asyncio.create_task(proxy.post("/v1/completions", json=STREAM))
        await eventually(lambda: fleet.routers[0].handler.queues.waiting == 1)
        waiting.cancel()
        await eventually(lambda: fleet.routers[0].handler.queues.waiting == 0)
    assert len(pod.received) == 2


async def test_an_unstarted_request_moves_to_another_pod(fleet, pod):
    failing = await add_holding_pod(fleet, "failing")
    failing.hold(STREAM["prompt"])

    async def fail(request):
        return Response(status_code=503, headers={FAILED_HEADER: "1"})

    failing.answer = fail
    async with Begun(await start_proxy(fleet, pods=2), pod) as stream:
        assert await stream.rest(DONE, None) == DONE
    assert (len(failing.received), stream.reply.headers["x-warmpod-pod"]) == (1, "a")


async def test_keys_hold_and_reach_no_pod_and_a_ticket_works_once(fleet, pod):
    proxy = await start_proxy(fleet, **KEYS)
    refused = await proxy.post("/v1/completions", json=STREAM)
    assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")
    async with Begun(proxy, pod, headers=TENANT) as stream:
        [collection] = pod.collections
        assert not {"authorization", TOKEN_HEADER} & set(collection.headers)
        assert (await proxy.get(pod.publisher.info.url + collection.url.path)).status_code == 404
        assert await stream.rest(DONE, None) == DONE
    assert '"tenant":"search"' in pod.received[0][0]["x-warmpod-hints"]


@pytest.mark.parametrize("has_proxy", [True, False])
async def test_a_client_cannot_pass_for_the_proxy(fleet, pod, has_proxy):
    http = await (start_proxy(fleet) if has_proxy else fleet.add_router())
    await settled(http)

    async def without_length():
        yield json.dumps(STREAM).encode()

    asking = asyncio.create_task(http.post("/v1/completions", content=without_length(), headers={PROXY_HEADER: "1"}))
    events = await pod.streams.get()
    events.put_nowait(FIRST)
    await asyncio.sleep(0.1)
    events.put_nowait(DONE)
    events.put_nowait(None)
    assert (await asking).content == FIRST + DONE
    assert pod.collections == []


async def test_a_stream_that_is_whole_at_once_needs_no_collection(proxy, pod, tmp_path):
    asking = asyncio.create_task(proxy.post("/v1/completions", json=STREAM))
    events = await pod.streams.get()
    for event in (FIRST, SUMMARY + DONE, None):
        events.put_nowait(event)
    assert (await asking).content == FIRST + DONE
    assert pod.collections == []
    assert (await records(proxy, tmp_path))[0]["output_tokens"] == 2


async def test_a_first_event_that_comes_in_halves_is_passed_whole(proxy, pod):
    asking = asyncio.create_task(proxy.post("/v1/completions", json=STREAM))
    events = await pod.streams.get()
    for event in (FIRST + SECOND[:5], SECOND[5:], DONE, None):
        events.put_nowait(event)
        await asyncio.sleep(0.1)
    assert (await asking).content == FIRST + SECOND + DONE


async def test_a_stream_that_the_network_splits_anywhere_goes_on(proxy, pod):
    async with Begun(proxy, pod) as stream:
        connections = pod.server.server_state.connections
        [collector] = [each for each in connections if each.scope["path"] == pod.collections[0].url.path]
        for byte in b"10\r\n%s\r\n" % SECOND:
            collector.transport.write(bytes([byte]))
            await asyncio.sleep(0.02)
        assert await stream.rest(DONE, None) == SECOND + DONE


async def test_many_large_uploads_to_a_busy_router_all_arrive(proxy, pod):
    async def measure(request):
        return Response(str(len(await request.body())), 400)

    def upload(size):
        return httpx.post(proxy.base_url.join("/v1/responses"), content=b"x" * size, timeout=30, trust_env=False).text

    pod.answer = measure
    for size in random.Random(0).choices(range(500_000, 2_000_000), k=60):
        assert await asyncio.to_thread(upload, size) == str(size)


async def test_large_bodies_answers_and_events_pass_whole(proxy, pod):
    large = b"data: %s\n\n" % (b"0123456789" * 300_000)
    async with Begun(proxy, pod) as stream:
        assert await stream.rest(large, DONE, None) == large + DONE

    async def echo(request):
        return Response(await request.body(), 400, {"x-query": request.url.query, "x-two": request.headers["x-two"]})

    pod.answer = echo
    body = json.dumps({"user": "0123456789" * 500_000}).encode()
    reply = await proxy.post("/v1/responses?beta=a%20b", content=body, headers={"x-two": "a, b"})
    assert (reply.status_code, reply.headers["x-query"], reply.headers["x-two"]) == (400, "beta=a%20b", "a, b")
    assert reply.content == body


@pytest.mark.parametrize("size", [0, 1 << 10, 12 << 20, 30 << 20])
async def test_a_refusal_before_the_end_of_an_upload_reaches_the_client(fleet, pod, size):
    proxy = await start_proxy(fleet, **KEYS, limits={"body": "1MiB"})
    for _ in range(3):
        assert (await proxy.post("/v1/completions", content=b" " * size)).status_code == 401
    if size > 1 << 20:
        assert (await proxy.post("/v1/completions", content=b" " * size, headers=TENANT)).status_code == 413


@pytest.mark.parametrize(("version", "header"), [("1.0", ""), ("1.1", "expect: 100-continue\r\n")])
async def test_an_old_client_and_one_that_waits_for_leave_to_upload_get_their_streams(proxy, pod, version, header):
    reader, writer = await asyncio.open_connection(proxy.base_url.host, proxy.base_url.port)
    body = json.dumps(STREAM)
    head = f"POST /v1/completions HTTP/{version}\r\nhost: a\r\nconnection: close\r\ncontent-length: {len(body)}\r\n"
    writer.write(f"{head}{header}\r\n".encode())
    if header:
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
    writer.write(body.encode())
    events = await pod.streams.get()
    events.put_nowait(FIRST)
    await eventually(lambda: pod.collections)
    events.put_nowait(DONE)
    events.put_nowait(None)
    answer = (await reader.read()).partition(b"\r\n\r\n")[2]
    writer.close()
    assert answer == b"10\r\n%s\r\nE\r\n%s\r\n0\r\n\r\n" % (FIRST, DONE)


async def test_a_client_that_reads_slowly_gets_every_event_and_holds_no_other_up(proxy, pod):
    rng = random.Random(0)
    events = [b"data: %d %s\n\n" % (number, b"." * rng.randrange(600)) for number in range(70_000)]
    async with Begun(proxy, pod) as slow, Begun(proxy, pod) as other:
        for event in events:
            slow.events.put_nowait(event)
        await asyncio.sleep(0.5)
        assert not slow.events.empty()
        assert await other.rest(SECOND, None) == SECOND
        assert await slow.rest(None) == b"".join(events)


async def test_a_relayed_stream_whose_router_dies_does_not_look_whole(fleet):
    (await fleet.add_pod("a")).answer = stream_of(FIRST, end="hang")
    proxy = await start_proxy(fleet, resume_streams=True)
    async with proxy.stream("POST", "/v1/completions", json=STREAM) as reply:
        cut_connections(fleet.servers[0])
        with pytest.raises(httpx.TransportError):
            await reply.aread()
