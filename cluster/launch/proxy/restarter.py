"""Starts a dead HAProxy again at once, from inside the actor that owns it (HAProxyManager in Serve's haproxy.py).

Serve would replace the whole actor, which takes three failed health checks, the head and a new worker. Nothing outside
the actor can do this, since Serve reloads only an HAProxy that is its own child.
"""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from redis import RedisError

from cluster.index import leases
from cluster.index.event_log import add_event
from cluster.index.schema import Names

POLL_S = 0.2
ATTRIBUTE = "warmpod_restarter"
logger = logging.getLogger("ray.serve")  # the proxy's log


def attach(manager: Any, cluster: str, redis_url: str, is_replacement: bool) -> None:
    """Runs in the actor, but outside its event loop."""
    manager.event_loop.call_soon_threadsafe(_attach, manager, cluster, redis_url, is_replacement)


def _attach(manager: Any, cluster: str, redis_url: str, is_replacement: bool) -> None:
    """Each router asks for it, and the clusters on one Ray share its proxies."""
    if not hasattr(manager, ATTRIBUTE):
        setattr(manager, ATTRIBUTE, Restarter(manager))
    restarter: Restarter = getattr(manager, ATTRIBUTE)
    if is_replacement and cluster not in restarter.redis_urls:
        restarter.report(
            cluster, redis_url, f"Ray Serve's proxy on {manager._node_ip_address} failed, and was replaced."
        )
    restarter.redis_urls[cluster] = redis_url


class Restarter:
    def __init__(self, manager: Any) -> None:
        self.redis_urls: dict[str, str] = {}  # by the cluster's name
        self._manager = manager
        self._reports: set[asyncio.Task[None]] = set()
        self.task = asyncio.create_task(self._run())

    def report(self, cluster: str, redis_url: str, message: str) -> None:
        report = asyncio.create_task(_add_event(cluster, redis_url, message))
        self._reports.add(report)
        report.add_done_callback(self._reports.discard)

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            async with self._manager._reload_lock:  # in a reload, the old process ends before Serve notes the new one
                process = self._manager._haproxy._proc
                if process and process.returncode is not None:
                    await self._restart()  # in a Ray worker, the code may be 0 after a SIGKILL too

    async def _restart(self) -> None:
        try:
            await self._manager._haproxy.start()
        except (RuntimeError, OSError):
            return  # Serve has logged why, and replaces the actor if this goes on
        message = f"HAProxy on {self._manager._node_ip_address} died, and was started again."
        logger.warning(message)
        for cluster, redis_url in self.redis_urls.items():
            self.report(cluster, redis_url, message)


async def _add_event(cluster: str, redis_url: str, message: str) -> None:
    with suppress(RedisError, OSError):
        async with leases.connect(redis_url) as redis:
            await add_event(redis, Names(cluster), "proxy_restarted", message)
