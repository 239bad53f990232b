"""A router: the Serve ingress."""

import gc
import os
import sys
import threading
from functools import partial

import ray
from ray import serve
from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY
from starlette.types import ASGIApp

from actors.directory import find_pods
from actors.ray_runtime import RayRuntime
from actors.remote_ledger import RemoteLedger
from cluster.admin.app import RouterApp
from cluster.config.credentials import HF_TOKEN
from cluster.config.settings import Config
from cluster.errors import say
from cluster.launch.preflight import routers_hub_variables
from cluster.launch.proxy.launcher import uses_launcher
from cluster.launch.proxy.proxies import attach_restarters
from cluster.launch.waiting import wait_for_route
from cluster.pod.supervisor.log_files import LogPart, read_log
from cluster.protocol.accepting import accept_in_bulk

# The loop gives the interpreter up at each read and write, and waits this long for it while a thread renders.
SWITCH_INTERVAL_S = 0.0005
COLLECT_EVERY = 50_000  # new objects; at the usual 700, a burst spends a fifth of its time on objects still in use


@serve.ingress()
class RouterActor:
    def __init__(
        self, config: Config, secret: str, token: str | None, runtime: RayRuntime, others: list[object]
    ) -> None:
        """Taking the other deployments makes them part of the application. Their handles are not used."""
        os.environ |= {HF_TOKEN: token} if token else {}
        os.environ |= routers_hub_variables(config.groups)
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        gc.set_threshold(COLLECT_EVERY)
        accept_in_bulk()
        self._app = RouterApp(
            config,
            secret,
            runtime,
            read_log=_read_log_on,
            find_pods=partial(find_pods, config.name),
            behind_our_proxy=uses_launcher(),
            open_ledger=RemoteLedger,
        )
        self._route_check = threading.Thread(target=wait_for_route, args=[config, say], daemon=True)
        if RAY_SERVE_ENABLE_HA_PROXY:
            threading.Thread(target=attach_restarters, args=[config], daemon=True).start()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    def check_health(self) -> None:
        self._app.check_health()
        if self._route_check.ident is None:  # Serve's first check is the last step of a start
            self._route_check.start()

    def record_autoscaling_stats(self) -> dict[str, float]:
        return {"cpu_share": self._app.lease.cpu.share}


async def _read_log_on(node: str, path: str, offset: int) -> LogPart:
    if node == ray.util.get_node_ip_address():
        return read_log(path, offset)
    task = ray.remote(read_log).options(num_cpus=0, resources={f"node:{node}": 0.001}).remote(path, offset)
    try:
        return LogPart(*await task)
    finally:
        ray.cancel(task)  # it would wait for ever for a node that is gone
