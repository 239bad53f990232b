"""A cluster with no Ray: Redis, pods, a router and the store's evictor. Its one argument is a `Plan` in JSON."""

import asyncio
import os
import secrets
import signal
import sys
import time
from pathlib import Path

import uvicorn
from msgspec import json

from cluster.admin.app import RouterApp
from cluster.config.settings import Config
from cluster.index import leases
from cluster.index.schema import Names
from cluster.launch.redis_server import find_redis, start_redis
from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.process import PodProcess
from cluster.pool.peers import peer_key
from cluster.pool.store.backends import open_backend
from cluster.pool.store.evictor import StoreEvictor
from cluster.protocol.pod_info import PodInfo, RenderSettings
from cluster.protocol.reports import PoolSettings
from cluster.router.runtime import GroupTarget
from scripts.gpu_check.clusters import HOST, MODEL_NAME, Plan

SECRET = secrets.token_hex(16)


class FixedPods:
    """As much of Ray as a router needs when nobody sends it a command."""

    def __init__(self, count):
        self.launched_at = time.time()
        self._count = count

    async def target(self, group):
        return GroupTarget(self._count, False, "")

    async def keep(self, name, body):
        pass

    async def find(self, name):
        return None


def pod_process(plan, pod, config):
    flags = ["--served-model-name", MODEL_NAME, *plan.flags]
    pool = PoolSettings(host_bytes=pod.host_bytes, store=pod.store, peer_host=HOST, peer_key=peer_key(SECRET))
    info = PodInfo(
        id=pod.id,
        model=plan.model,
        render_settings=RenderSettings(plan.model, tuple(flags)),
        group=config.groups[0].name,
        device="cuda",
        node=HOST,
        url="",
    )
    spec = PodSpec(info=info, cluster=config.name, flags=flags, redis_url=config.redis, secret=SECRET, pool=pool)
    return PodProcess(spec, dict(os.environ), Path(plan.logs))


async def serve(plan):
    index_url, _ = start_redis(find_redis(), Path(plan.folder))
    store = next((pod.store for pod in plan.pods if pod.store), None)
    config = Config(model=plan.model, pods=len(plan.pods), redis=index_url, tier=store or "host", state_dir=plan.folder)
    router = RouterApp(config, SECRET, FixedPods(len(plan.pods)))
    work = [uvicorn.Server(uvicorn.Config(router, host=HOST, port=plan.port, access_log=False, ws="none")).serve()]
    if store:
        names = Names(config.name)
        work.append(StoreEvictor(leases.connect(index_url), names, open_backend(store), plan.store_bytes, SECRET).run())
    pods = [pod_process(plan, pod, config) for pod in plan.pods]
    try:
        await asyncio.gather(*work, *(pod.start() for pod in pods))
    except Exception as error:
        print(error, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)  # the pods and Redis die with this process


if __name__ == "__main__":
    asyncio.run(serve(json.decode(sys.argv[1], type=Plan)))
