"""Requests that plain vLLM takes, and the proxy's own refusals, through Serve's HAProxy, a router and a pod's front."""

import asyncio
import json

import pytest
from starlette.responses import StreamingResponse

from cluster.launch.proxy.haproxy_file import MAX_HEADER_BYTES
from tests.support.carrying import proxy_before
from tests.support.fake import eventually, settled
from tests.support.idlers import idle_until_closed, post
from tests.support.stub_engine import cut_connections

KEY = {"authorization": "Bearer key"}
BODY = {"prompt": "a", "stream": True}
EVENT = b'data: {"n": 1}\n\n'
UPGRADE = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
UPGRADE["sec-websocket-key"] = "A" * 22 + "=="
USUAL_HEADER_BYTES = 300  # those that the client adds


@pytest.fixture
async def pod(fleet):
    return await fleet.add_pod("a", vllm_version="0.32.0")


@pytest.fixture
async def proxy(fleet, pod):
    router = await fleet.add_router(behind_our_proxy=True, api_key="key", admin_key="admin", view_key="view")
    await settled(router, authorization="Bearer admin")
    return await fleet.enter_async_context(proxy_before(router.base_url))


async def slow_stream(request):
    """Its second event is left for the proxy to collect. It sends the request's `x-large` header back."""

    async def events():
        yield EVENT
        await asyncio.sleep(0.1)
        yield EVENT

    headers = {"x-large": request.headers.get("x-large", "")}
    return StreamingResponse(events(), headers=headers, media_type="text/event-stream")


def assert_api_error(reply, status):
    """As the clients of both APIs read one."""
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json")
    assert (reply.json()["type"], reply.json()["error"]["code"]) == ("error", status)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/embeddings"], ids=["carried", "relayed"])
async def test_64_kib_of_headers_reach_the_pod_and_come_back(proxy, pod, path):
    pod.answer = slow_stream
    one = {"x-large": "c" * (MAX_HEADER_BYTES - USUAL_HEADER_BYTES)}
    many = {f"x-large-{number}": "c" * 235 for number in range(256)}
    for headers in (one, many):
        reply = await proxy.post(path, json=BODY, headers=KEY | headers)
        assert (reply.status_code, reply.content) == (200, EVENT * 2)
        assert {name: pod.received[-1][0][name] for name in headers} == headers
        assert reply.headers["x-large"] == headers.get("x-large", "")
    assert len(pod.collections) == (2 if path == "/v1/completions" else 0)


@pytest.mark.parametrize("cookie_bytes", [MAX_HEADER_BYTES, 120 << 10])
async def test_larger_headers_are_refused_in_the_apis_form(proxy, pod, cookie_bytes):
    reply = await proxy.post("/v1/messages", json=BODY, headers=KEY | {"cookie": "c" * cookie_bytes})
    assert_api_error(reply, 431)
    assert "64 KiB" in reply.json()["error"]["message"]
    assert pod.received == []


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/embeddings"], ids=["carried", "relayed"])
async def test_a_router_that_dies_before_it_answers_gives_an_error_in_the_apis_form(fleet, proxy, pod, path):
    pod.answer = lambda request: asyncio.Future()
    asking = asyncio.create_task(proxy.post(path, json=BODY, headers=KEY))
    await eventually(lambda: pod.received)
    cut_connections(fleet.servers[0])
    assert_api_error(await asking, 502)


async def test_a_body_that_breaks_the_rules_of_http_is_refused_in_the_apis_form(proxy):
    reader, writer = await asyncio.open_connection(proxy.base_url.host, proxy.base_url.port)
    writer.write(post("/v1/completions", "authorization: Bearer key\r\ntransfer-encoding: chunked") + b"1\r\n{\r\n")
    await asyncio.sleep(0.1)
    writer.write(b"no length\r\n")
    _, _, body = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert json.loads(body)["error"]["code"] == 400


async def test_a_trailing_slash_changes_neither_the_route_nor_its_key(proxy, pod):
    assert (await proxy.get("/v1/models/")).status_code == 401
    assert (await proxy.post("/v1/chat/completions/", json=BODY)).status_code == 401
    assert (await proxy.get("/v1/models/", headers=KEY)).json() == {"pod": "a"}
    pod.answer = slow_stream
    reply = await proxy.post("/v1/chat/completions/", json={"messages": [], "stream": True}, headers=KEY)
    assert (reply.content, len(pod.collections)) == (EVENT * 2, 1)
    paths = [request.url.path for request in pod.arrived if request.url.path.startswith("/v1")]
    assert paths == ["/v1/models", "/v1/chat/completions"]


async def test_the_version_is_that_of_the_oldest_vllm_and_takes_any_key(fleet, proxy):
    async def version(key):
        return (await proxy.get("/version", headers={"authorization": f"Bearer {key}"})).json().get("version")

    async def has_older():
        return await version("key") == "0.9.1"

    assert [await version(key) for key in ("key", "admin", "view", "wrong")] == ["0.32.0"] * 3 + [None]
    assert (await proxy.get("/version")).status_code == 401
    await fleet.add_pod("b", vllm_version="0.9.1")
    await eventually(has_older)


async def test_ping_takes_no_key_and_a_slow_body_does_not_keep_its_connection(proxy):
    for reply in (await proxy.get("/ping"), await proxy.post("/ping"), await proxy.post("/ping", json={})):
        assert (reply.status_code, reply.json()) == (200, {"serving": True})
    for path in ("/ping", "/p%69ng", "/ping/"):
        await asyncio.wait_for(idle_until_closed(proxy.base_url, post(path), b" "), 10)


@pytest.mark.parametrize(("path", "status"), [("/v1/responses", 426), ("/v1/responses/", 426), ("/v1/realtime", 404)])
async def test_a_websocket_is_refused_so_that_its_client_falls_back(proxy, pod, path, status):
    reply = await proxy.get(path, headers=KEY | UPGRADE)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)
    assert pod.received == []
