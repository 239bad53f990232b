"""One real pod with a Redis, and no Ray or router."""

import json
import os
from contextlib import asynccontextmanager

import httpx
import msgspec

from actors.environment import ENGINE_DEFAULTS
from cluster.config.devices import profile
from cluster.config.settings import Group
from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.process import PodProcess
from cluster.protocol import pod_api
from cluster.protocol.hints import Hints, SchedulerHints
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.reports import PoolSettings
from tests.support.real import ROOT

CLUSTER, SECRET = "lone", "secret"


class LonePod:
    def __init__(self, process, http, info):
        self.process, self.http, self.info = process, http, info

    @property
    def starts(self):
        return self.process.log_path.read_text().count("The pod's Python has started.")

    async def post(self, path, tenant=None, hints=None, ids=b"", **body):
        hints = Hints(
            "router",
            "ticket",
            scheduler_hints=SchedulerHints(placing=True, short_first=True, tenant=tenant),
            **hints or {},
        )
        headers = {pod_api.HINTS_HEADER: msgspec.json.encode(hints).decode(), "content-type": "application/json"}
        return await self.http.post(path, content=ids + json.dumps(body).encode(), headers=headers)

    async def cached_tokens(self, prompt, **options):
        reply = await self.post("/v1/completions", prompt=prompt, max_tokens=3, **options)
        assert reply.status_code == 200, reply.text
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@asynccontextmanager
async def lone_pod(folder, model, redis_url, flags=(), prelude="", store=None, **settings):
    """Each of the pod's processes first runs the Python in `prelude`."""
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "from tests.support.after_import import AfterImport\n"
        "if 'serve' in sys.orig_argv:\n"
        '    print("The pod\'s Python has started.")\n'
        f"{prelude}\n"
    )
    device = profile(Group(name="pod", model=model, device="cpu", model_flags=list(flags)), node_pods=2)
    info = PodInfo(id="pod-1", model=model, group="pod", device="cpu", node="127.0.0.1", url="")
    pool = PoolSettings(host_bytes=16 << 20, store=store)
    spec = PodSpec(
        info=info, cluster=CLUSTER, flags=device.flags, redis_url=redis_url, secret=SECRET, pool=pool, **settings
    )
    path = os.pathsep.join([str(folder), str(ROOT), os.environ.get("PYTHONPATH", str(ROOT))])
    process = PodProcess(spec, ENGINE_DEFAULTS | dict(os.environ) | device.environment | {"PYTHONPATH": path}, folder)
    await process.start()
    try:
        headers = {pod_api.TOKEN_HEADER: pod_api.token_for(SECRET, process.spec.info.url)}
        async with httpx.AsyncClient(
            base_url=process.spec.info.url, headers=headers, trust_env=False, timeout=120
        ) as http:
            info = msgspec.msgpack.decode((await http.get(pod_api.INFO_PATH)).content, type=PodInfo)
            yield LonePod(process, http, info)
    finally:
        await process.stop(drain_s=0)
