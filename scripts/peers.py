"""Runs vllm-router, smg and LMCache for the benchmarks, on loopback. They are no dependency of warmpod."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress

import aiohttp
import httpx
from aiohttp import web
from msgspec import msgpack
from redis import Redis

from cluster.index.schema import Names
from cluster.launch.processes import die_with_parent, free_port
from cluster.launch.ray_cluster import NO_REPORTS
from cluster.protocol.pod_api import TOKEN_HEADER, token_for
from cluster.protocol.pod_info import PodInfo
from tests.support.client import wait_for
from tests.support.real import ROOT

PACKAGES = ("vllm-router==0.1.17", "smg==1.13.0")
FOLDER = ROOT / ".tools" / "peers"
COMMANDS = {
    "vllm-router": ["-m", "vllm_router.launch_router"],
    "smg": [str(FOLDER / "bin" / "smg"), "launch", "--backend", "vllm", "--disable-tokenizer-autoload"],
}
# Without its pins of packages that vLLM also needs, and without those for CUDA and clouds.
LMCACHE_PACKAGES = ("lmcache==0.5.7.post1", "aiofile", "aiofiles", "caio", "nvtx", "sortedcontainers")
LMCACHE_FOLDER = ROOT / ".tools" / "lmcache"
LMCACHE_ENVIRONMENT = {"LMCACHE_TRACK_USAGE": "false", "PYTHONPATH": f"{ROOT}:{LMCACHE_FOLDER}"}
SECRET = "benchmark"  # of a cluster whose pods another router is to reach


def install(folder, packages):
    if not any(folder.glob("*.dist-info")):  # an install that failed leaves its folder
        command = ["-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", folder, *packages]
        subprocess.run([sys.executable, *command], check=True)


def pod_infos(cluster, redis_url):
    redis = Redis.from_url(redis_url)
    keys = (Names("default").key("pods", pod["id"]) for pod in cluster.pods())
    return [msgpack.decode(redis.get(key), type=PodInfo) for key in keys]


def relay(url):
    """The address of a relay that adds the pod's token."""

    async def forward(request):
        headers = {TOKEN_HEADER: token_for(SECRET, url), "content-type": "application/json"}
        body = await request.read()
        async with aiohttp.request(request.method, url + request.path, data=body, headers=headers) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    async def serve():
        await asyncio.get_running_loop().create_server(web.Server(forward), "127.0.0.1", port)
        await asyncio.Future()

    port = free_port()
    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
    return f"http://127.0.0.1:{port}"


@contextmanager
def lmcache(folder, chunk_tokens, memory_bytes, disk_folder=None):
    """Runs the server of LMCache's only connector for hybrid models, and yields vLLM's flags for it."""
    install(LMCACHE_FOLDER, LMCACHE_PACKAGES)
    port = free_port()
    command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", "--host=127.0.0.1", f"--port={port}"]
    command += [f"--l1-size-gb={memory_bytes / 2**30}", f"--chunk-size={chunk_tokens}", "--eviction-policy=LRU"]
    command += ["--supported-transfer-mode=auto", "--disable-observability"]
    if disk_folder:
        command += ["--l2-adapter", json.dumps({"type": "fs", "base_path": str(disk_folder)})]
    address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    connector = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both", "kv_connector_extra_config": address}
    environment = os.environ | NO_REPORTS | LMCACHE_ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
    with (folder / "lmcache.log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment, preexec_fn=die_with_parent)
    try:
        yield ["--kv-transfer-config", json.dumps(connector)]
    finally:
        server.terminate()
        server.wait()


@contextmanager
def peer(name, workers, *flags):
    """Yields its process, with a `url`."""
    install(FOLDER, PACKAGES)
    port = free_port()
    loopback = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1"]
    ports = ["--port", str(port), "--prometheus-port", str(free_port())]
    command = [
        sys.executable,
        *COMMANDS[name],
        *loopback,
        *ports,
        "--log-level",
        "error",
        "--worker-urls",
        *workers,
        *flags,
    ]
    environment = os.environ | {"PYTHONPATH": str(FOLDER), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, preexec_fn=die_with_parent)
        process.url = f"http://127.0.0.1:{port}"
        process.metrics = lambda: httpx.get(f"http://127.0.0.1:{ports[-1]}/metrics", trust_env=False).text.splitlines()

        def serves():
            assert process.poll() is None, f"{name} ended"
            with suppress(httpx.HTTPError):
                return httpx.get(f"{process.url}/readiness", trust_env=False).is_success

        try:
            wait_for(serves, 120, 0.2)
            yield process
        except Exception:
            log.seek(0)
            sys.stderr.write(log.read()[-1500:])
            raise
        finally:
            process.kill()
            process.wait()
