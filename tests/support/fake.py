"""A real router and a real Redis in front of pods with stub engines."""

import asyncio
import hashlib
import json
import socket
import time
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import uvicorn

from cluster.admin.app import RouterApp
from cluster.config.settings import Config
from cluster.prefix.keys import Call, Prompt, probes_of, prompt_keys
from cluster.prefix.layout import CacheGroup, Layout, Scheme
from cluster.protocol.pod_info import PodInfo
from cluster.router.runtime import GroupTarget, Reread
from cluster.router.tokenize.anchors import Anchors
from cluster.router.tokenize.renderer import Renderer
from tests.support.stub_engine import NAMES, SECRET, StubPod

__all__ = ["NAMES"]

LAYOUT = Layout(Scheme(4, b"root"), (CacheGroup("full", 4, (0,)),), 4, 4)


def digest(value):
    return hashlib.sha256(repr(value).encode()).digest()


def keys_of(text):
    return prompt_keys(Prompt(list(text.encode())), LAYOUT.scheme, digest)


def info(pod_id, **changes):
    probes = probes_of(LAYOUT.scheme, digest)
    usual = {"model": "fake", "group": "pod", "state": "ready", "device": "cpu", "node": "127.0.0.1", "url": ""}
    return PodInfo(
        id=pod_id, **usual | {"context_tokens": 1000, "slots": 64, "layout": LAYOUT, "probes": probes} | changes
    )


async def eventually(condition, timeout_s=20):
    async with asyncio.timeout(timeout_s):
        while not (result := await value if asyncio.iscoroutine(value := condition()) else value):
            await asyncio.sleep(0.01)
    return result


@asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        assert not task.done() or task.cancelled(), task.exception()
        task.cancel()


class ByteRenderer(Renderer):
    """One token for each byte of the prompt, or of the messages' JSON."""

    sizer = None

    async def _preload(self):
        self._digest = digest

    async def _load(self, render_settings, tasks, context_tokens):
        self.anchors = Anchors(self.calls)
        return self

    def count_tokens(self, text):
        return len(text.encode())

    async def refusal(self, render_settings, path, body):
        return ""

    async def calls(self, path, raw, tenant=None, strict=False, fields=None):
        body = fields or json.loads(raw)
        return [Call(Prompt(list((body.get("prompt") or json.dumps(body["messages"])).encode())), True)]


class Pod(StubPod):
    def hold(self, text, rank=0):
        self.publishers[rank].holdings[0].store(0, keys_of(text))
        self.publishers[rank].wake()


class FakeRuntime:
    """Stands in for Ray. A reload finds `config`."""

    def __init__(self, config):
        self.config, self.launched_at, self.kept = config, time.time(), {}
        self.targets = {each.name: GroupTarget(each.min_pods, bool(each.max_pods), "") for each in config.groups}

    async def target(self, group):
        return self.targets[group]

    async def scale(self, group, pods):
        self.targets[group] = GroupTarget(pods, False, "")

    async def reread(self):
        return Reread(self.config, True, [])

    async def keep(self, name, body):
        self.kept[name] = body

    async def find(self, name):
        return self.kept.get(name)


class FakeCluster(AsyncExitStack):
    def __init__(self, redis_url):
        super().__init__()
        self.redis_url, self.routers, self.servers, self.runtime = redis_url, [], [], None

    async def add_pod(self, pod_id, published=None, **changes):
        """Of a pod with several ranks, only so many are `published` in Redis."""
        pod = Pod(self.redis_url, info(pod_id, **changes))
        await pod.start()
        self.push_async_callback(pod.wait_stopped)
        self.push_async_callback(pod.stop)
        for publisher in pod.publishers[:published]:
            pod.publishing = await self.enter_async_context(running(publisher.run()))
        if "control_number" in changes:
            await self.enter_async_context(running(pod.follow_control()))
        return pod

    async def add_router(self, find_pods=list, behind_our_proxy=False, **settings):
        config = Config(**{"model": "fake", "redis": self.redis_url} | settings)
        self.runtime = FakeRuntime(config) if self.runtime is None or self.runtime.config != config else self.runtime
        router = RouterApp(
            config,
            SECRET,
            self.runtime,
            ByteRenderer(),
            find_pods=find_pods,
            behind_our_proxy=behind_our_proxy,
        )
        self.routers.append(router)
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(router, log_level="critical", timeout_graceful_shutdown=1))
        serving = asyncio.create_task(server.serve([listener]))
        self.servers.append(server)

        async def stop():
            router.check_health()
            server.should_exit = True
            await serving

        self.push_async_callback(stop)
        await eventually(lambda: server.started)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        limits = httpx.Limits(max_connections=None)
        return await self.enter_async_context(
            httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False)
        )


async def status(http, **headers):
    return (await http.get("/warmpod/status", headers=headers)).json()


async def settled(http, **headers):
    async def check():
        answer = await status(http, **headers)
        return answer["settled"] and answer["state"] == "ready" and answer

    return await eventually(check)
