"""Serve's own HAProxy stays open to clients: beside connections with no key, with no router, and after its death."""

import asyncio
import json
import re
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.serve._private import haproxy
from starlette.responses import Response

from cluster.launch.proxy import restarter
from cluster.launch.proxy.haproxy_file import CLIENTS_VARIABLE, HEADERS_S
from tests.support.carrying import add_holding_pod, proxy_before
from tests.support.fake import eventually, settled, status
from tests.support.idlers import KINDS, idlers, post

KEY = {"authorization": "Bearer key"}
HEALTH = b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"
EVENT = b'data: {"n": 1}\n\n'


@pytest.fixture
async def pod(fleet):
    return await add_holding_pod(fleet, "a")


async def start_proxy(fleet):
    router = await fleet.add_router(behind_our_proxy=True, admin_key="key")
    await settled(router, **KEY)
    return await fleet.enter_async_context(proxy_before(router.base_url))


async def measure(request):
    return Response(str(len(await request.body())), 400)


async def ask(connection, request):
    """Returns the head of the answer."""
    reader, writer = connection
    writer.write(request)
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    await reader.readexactly(int(head.partition("content-length: ")[2].split()[0]))
    return head


async def connect(fleet, proxy):
    reader, writer = await asyncio.open_connection(proxy.base_url.host, proxy.base_url.port)
    fleet.callback(writer.close)
    return reader, writer


async def test_connections_with_no_key_are_closed_and_slow_clients_with_one_are_not(fleet, pod):
    async def slow_body():
        yield b"x" * 10
        await waited.wait()
        yield b"x" * 10

    proxy, waited = await start_proxy(fleet), asyncio.Event()
    body = {"prompt": "a", "stream": True}
    streaming = asyncio.create_task(proxy.post("/v1/completions", json=body, headers=KEY))
    events = await pod.streams.get()
    events.put_nowait(EVENT)
    pod.answer = measure
    uploads = [
        asyncio.create_task(proxy.post("/v1/responses", content=slow_body(), headers=KEY | length))
        for length in ({}, {"content-length": "20"})
    ]
    kept_alive = await connect(fleet, proxy)
    with_key = post("/v1/responses/input_tokens", "authorization: Bearer key\r\ncontent-length: 2") + b"{}"
    await ask(kept_alive, with_key)

    async with idlers(proxy.base_url, KINDS.values()) as tasks:
        await asyncio.wait(tasks, timeout=4 * HEADERS_S)
        assert [kind for kind, task in zip(KINDS, tasks, strict=True) if not task.done()] == []

    waited.set()
    events.put_nowait(EVENT)
    events.put_nowait(None)
    assert (await streaming).content == EVENT * 2
    assert [(await upload).text for upload in uploads] == ["20", "20"]
    assert " 200 " in await ask(kept_alive, HEALTH)


async def test_idle_connections_keep_half_of_the_places_at_most(fleet, pod, monkeypatch):
    monkeypatch.setenv(CLIENTS_VARIABLE, "10")
    proxy = await start_proxy(fleet)
    async with idlers(proxy.base_url, [(HEALTH, b"")] * 40) as tasks:
        await eventually(lambda: sum(not task.done() for task in tasks) <= 5)
        assert (await proxy.get("/health")).status_code == 200


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/embeddings"])
async def test_a_client_that_reads_only_after_its_upload_gets_its_refusal(fleet, pod, path):
    request = urllib.request.Request(str((await start_proxy(fleet)).base_url.join(path)), b" " * (12 << 20))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
        await asyncio.to_thread(opener.open, request)
    with refusal.value as reply:
        assert (reply.headers["content-type"], json.load(reply)["error"]["code"]) == ("application/json", 401)


async def test_streams_beyond_the_open_files_are_relayed(fleet, pod):
    proxy = await start_proxy(fleet)
    file = Path(proxy.api.config_file_path)
    file.write_text(re.sub(r"(be_conn\(warmpod_carrier\) lt) \d+", r"\1 1", file.read_text()))
    await proxy.api._graceful_reload()  # the launcher leaves a file alone that has our rules
    streams = []
    for _ in range(2):
        request = proxy.build_request("POST", "/v1/completions", json={"prompt": "a", "stream": True}, headers=KEY)
        asking = asyncio.create_task(proxy.send(request, stream=True))
        events = await pod.streams.get()
        events.put_nowait(EVENT)
        streams.append((events, await asking))
    for events, reply in streams:
        events.put_nowait(EVENT)
        events.put_nowait(None)
        assert await reply.aread() == EVENT * 2
    assert len(pod.collections) == 1


@pytest.mark.parametrize("routes", [{}, {"routers": haproxy.BackendConfig("routers", "/")}], ids=["route", "router"])
async def test_with_no_route_or_no_router_a_client_is_told_to_try_again(fleet, pod, routes):
    proxy = await start_proxy(fleet)
    proxy.api.set_backend_configs(routes)
    await proxy.api.reload()
    for reply in [await proxy.get("/health"), await proxy.post("/v1/messages", json={})]:
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "2")
        assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", "api_error")


async def test_a_killed_haproxy_comes_back_with_its_routes_and_one_event(fleet, pod):
    async def messages():
        return [each["message"] for each in (await status(proxy, **KEY))["events"] if "proxy" in each["kind"]]

    proxy = await start_proxy(fleet)
    manager = SimpleNamespace(_haproxy=proxy.api, _reload_lock=asyncio.Lock(), _node_ip_address="10.0.0.1")
    manager.event_loop = asyncio.get_running_loop()
    for _ in range(2):
        await asyncio.to_thread(restarter.attach, manager, "default", fleet.redis_url, is_replacement=False)
    fleet.callback(manager.warmpod_restarter.task.cancel)
    killed = proxy.api._proc
    killed.kill()
    await eventually(lambda: proxy.api._proc is not killed)
    await eventually(messages)
    async with manager._reload_lock:
        await proxy.api.reload()
    assert await messages() == ["HAProxy on 10.0.0.1 died, and was started again."]
