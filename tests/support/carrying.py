"""Serve's own HAProxy with our rules, in front of real routers, and fake pods that hold streams as real ones do."""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import uvicorn
from ray.serve._private import haproxy
from ray.serve.config import HTTPOptions
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from cluster.launch.processes import free_port
from cluster.launch.proxy.launcher import BINARY_VARIABLE, write_launcher
from cluster.launch.ray_cluster import HAPROXY
from cluster.pod.held_stream import HeldStreams
from cluster.protocol.held_streams import REST_PATH
from cluster.protocol.pod_api import ALIVE_PATH, HINTS_HEADER
from cluster.protocol.versions import decode_hints
from tests.support.fake import FakePod, eventually, info, running


class HoldingPod(FakePod):
    """Each stream gives what is put into its queue in `streams`. None ends it, and an exception breaks it."""

    def __init__(self, redis_url, pod_info):
        super().__init__(redis_url, pod_info)
        self.streams, self.open_requests, self.collections = asyncio.Queue(), 0, []
        self._held = HeldStreams()

    async def __call__(self, scope, receive, send):
        await self.thawed.wait()
        if scope["path"] == ALIVE_PATH:
            return await Response()(scope, receive, send)
        if scope["path"].startswith(REST_PATH):
            self.collections.append(Request(scope))
            return await self._held.collect(scope["path"].removeprefix(REST_PATH), scope, receive, send)
        if decode_hints(Request(scope).headers[HINTS_HEADER]).hold_rest:
            return await self._held.serve(self._serve, scope, receive, send)
        await self._serve(scope, receive, send)

    async def _serve(self, scope, receive, send):
        request = Request(scope, receive)
        tracked = self._tracker.open(decode_hints(request.headers[HINTS_HEADER]))
        self.open_requests += 1
        try:
            self.received.append((request.headers, await request.body()))
            await (await self.answer(request))(scope, receive, send)
        finally:
            self.open_requests -= 1
            self._tracker.close(tracked)

    async def answer(self, request):
        self.streams.put_nowait(events := asyncio.Queue())

        async def body():
            while (event := await events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event

        return StreamingResponse(body(), media_type="text/event-stream")


async def add_holding_pod(fleet, pod_id, **changes):
    listener = socket.create_server(("127.0.0.1", 0))
    pod = HoldingPod(fleet.redis_url, info(pod_id, url=f"http://127.0.0.1:{listener.getsockname()[1]}", **changes))
    pod.server = uvicorn.Server(uvicorn.Config(pod, log_level="critical", lifespan="off", timeout_graceful_shutdown=0))
    serving = asyncio.create_task(pod.server.serve([listener]))

    async def stop():
        pod.server.should_exit = True
        await serving

    fleet.push_async_callback(stop)
    await eventually(lambda: pod.server.started)
    pod.publishing = await fleet.enter_async_context(running(pod.publisher.run()))
    return pod


def cut_connections(server):
    """As the death of its process would."""
    for connection in list(server.server_state.connections):
        connection.transport.abort()


@asynccontextmanager
async def proxy_before(router_url):
    """Yields a client of the proxy. Its `api` is Serve's handle on it."""
    with tempfile.TemporaryDirectory(prefix="proxy-", dir="/tmp") as name:
        folder, port = Path(name), free_port()
        settings = haproxy.HAProxyConfig(
            http_options=HTTPOptions(host="127.0.0.1", port=port),
            socket_path=f"{folder}/admin.sock",
            server_state_base=name,
            server_state_file=f"{folder}/state",
            metrics_auth_required=True,
            exporter_socket_path=f"{folder}/exporter.sock",
            metrics_socket_path=f"{folder}/metrics.sock",
            log_target=f"{folder}/log.sock",
            retry_on=HAPROXY["RAY_SERVE_HAPROXY_RETRY_ON"],
        )
        router = haproxy.ServerConfig("router", router_url.host, router_url.port)
        backend = haproxy.BackendConfig("routers", "/", servers=[router], http_health_check_path="/dashboard")
        api = haproxy.HAProxyApi(settings, {"routers": backend}, f"{folder}/haproxy.cfg")
        with patch.object(haproxy, BINARY_VARIABLE, str(write_launcher(folder))):
            await api.start()
            try:
                limits = httpx.Limits(max_connections=None)
                url = f"http://127.0.0.1:{port}"
                async with httpx.AsyncClient(base_url=url, timeout=30, limits=limits, trust_env=False) as client:
                    client.api = api
                    yield client
            finally:
                for process in (api._proc, *api._old_procs):
                    with suppress(ProcessLookupError):
                        process.kill()
                    await process.wait()
