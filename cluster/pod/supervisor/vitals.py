"""Tells a busy server from a frozen one. It runs in the pod's actor, and so works whatever the server is doing.

A thread of the server could not: building one large answer holds the interpreter for as long as it takes.
"""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Literal

import psutil
from aiohttp import web

from cluster.index import leases
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.pod_api import TOKEN_HEADER, is_same_proof

State = Literal["serving", "busy", "frozen"]
POLL_S, LOOKS_KEPT = 0.25, 5
TURN_S = 1.0  # a loop that has not come round for this long is not serving
MIN_CPU_SHARE = 0.03  # of one core; the idle threads of a server that is stuck take less


class Vitals:
    def __init__(self, pid: int, heartbeat: Heartbeat, token: str) -> None:
        self._server, self._heartbeat, self._token = psutil.Process(pid), heartbeat, token
        self._looks: deque[tuple[float, float]] = deque(maxlen=LOOKS_KEPT)  # the time, and the server's CPU time

    @property
    def state(self) -> State:
        now = time.monotonic()
        if now - self._heartbeat.turned_at < TURN_S:
            return "serving"
        try:
            if self._server.status() == psutil.STATUS_RUNNING:  # also while it waits for a core
                return "busy"
            looked_at, cpu_s = self._looks[0]
            return "busy" if self._cpu_s() - cpu_s > MIN_CPU_SHARE * (now - looked_at) else "frozen"
        except (psutil.Error, IndexError):
            return "frozen"

    async def run(self, listener: socket.socket, renew_lease: Callable[[], Awaitable[None]]) -> None:
        """Answers routers, and keeps the lease of a server that is too busy to."""
        runner = web.ServerRunner(web.Server(self._answer, access_log=None), shutdown_timeout=0)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        try:
            await asyncio.gather(self._look(), self._stand_in(renew_lease))
        except psutil.Error:
            pass  # the server has ended
        finally:
            await runner.cleanup()

    def _cpu_s(self) -> float:
        times = self._server.cpu_times()
        return times.user + times.system

    async def _look(self) -> None:
        while True:
            self._looks.append((time.monotonic(), self._cpu_s()))
            await asyncio.sleep(POLL_S)

    async def _stand_in(self, renew_lease: Callable[[], Awaitable[None]]) -> None:
        while self._server.is_running() and leases.not_cancelled():
            if self.state == "busy":
                await renew_lease()
            await asyncio.sleep(TURN_S)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if not is_same_proof(request.headers.get(TOKEN_HEADER, ""), self._token):
            return web.Response(status=401, text="This port is for warmpod's routers.")
        state = self.state
        return web.Response(status=503 if state == "frozen" else 200, text=state)
