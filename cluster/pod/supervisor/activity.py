"""Tells a busy server from a frozen one. It runs in the pod's actor, and so works whatever the server is doing.

A thread of the server could not: building one large answer holds the interpreter for as long as it takes.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

import psutil

from cluster.index import leases
from cluster.protocol.heartbeat import Heartbeat

State = Literal["serving", "busy", "frozen"]
POLL_S = 0.25
KEPT_SAMPLES = 5
TURN_S = 1.0  # a loop that has not come round for this long is not serving
MIN_CPU_SHARE = 0.03  # of one core; the idle threads of a server that is stuck take less


class Activity:
    def __init__(self, pid: int, heartbeat: Heartbeat) -> None:
        self._server = psutil.Process(pid)
        self._heartbeat = heartbeat
        self._samples: deque[tuple[float, float]] = deque(maxlen=KEPT_SAMPLES)  # the time, and the server's CPU time

    @property
    def state(self) -> State:
        now = time.monotonic()
        if now - self._heartbeat.turned_at < TURN_S:
            return "serving"
        try:
            if self._server.status() == psutil.STATUS_RUNNING:  # also while it waits for a core
                return "busy"
            sampled_at, cpu_s = self._samples[0]
            return "busy" if self._cpu_s() - cpu_s > MIN_CPU_SHARE * (now - sampled_at) else "frozen"
        except (psutil.Error, IndexError):
            return "frozen"

    async def run(self, keep_lease: Callable[[], Awaitable[None]]) -> None:
        """Keeps the lease of a server that is too busy to, until that server has ended."""
        with suppress(psutil.Error):
            await asyncio.gather(self._sample(), self._stand_in(keep_lease))

    def _cpu_s(self) -> float:
        times = self._server.cpu_times()
        return times.user + times.system

    async def _sample(self) -> None:
        while True:
            self._samples.append((time.monotonic(), self._cpu_s()))
            await asyncio.sleep(POLL_S)

    async def _stand_in(self, keep_lease: Callable[[], Awaitable[None]]) -> None:
        while self._server.is_running() and leases.not_cancelled():
            if self.state == "busy":
                await keep_lease()
            await asyncio.sleep(POLL_S)
