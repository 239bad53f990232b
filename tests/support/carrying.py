"""Serve's own HAProxy with our rules, in front of real routers, and pods whose streams a test feeds."""

import asyncio
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
from ray.serve._private import haproxy
from ray.serve.config import HTTPOptions
from starlette.responses import StreamingResponse

from cluster.launch.processes import free_port
from cluster.launch.proxy.launcher import BINARY_VARIABLE, write_launcher
from cluster.launch.ray_cluster import HAPROXY


async def add_holding_pod(fleet, pod_id, **changes):
    """Each stream gives what is put into its queue in `streams`. None ends it, and an exception breaks it."""

    async def answer(request):
        pod.streams.put_nowait(events := asyncio.Queue())

        async def body():
            while (event := await events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event

        return StreamingResponse(body(), media_type="text/event-stream")

    pod = await fleet.add_pod(pod_id, **changes)
    pod.streams, pod.answer = asyncio.Queue(), answer
    return pod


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
