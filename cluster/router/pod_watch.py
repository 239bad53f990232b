"""Which pods to keep requests from. A pod that has our requests and has gone silent is asked whether it lives.

One that does not answer gets no new requests. It keeps those that it has for as long as its actor marks it as busy.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
from redis import RedisError

from cluster.index import leases
from cluster.index.mirror import Mirror
from cluster.index.schema import Names
from cluster.protocol.pod_api import ALIVE_PATH
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.ranks import rank_ids

TICK_S = 0.25  # time is counted in ticks, so that a router that was itself stopped blames no pod
SILENT_S = 2.0  # after this a pod is asked whether it lives
DOUBTED_TICKS = 4  # with no answer, it gets no new requests
LOST_TICKS = 24  # with no sign of life, it loses those that it has
AVOID_S = 2.0  # how long others are preferred to a pod that failed
FAILING_ANSWERS = 5  # server errors in a row


@dataclass(eq=False)
class _Watched:
    info: PodInfo
    heard_at: float = field(default_factory=time.monotonic)
    aborts: set[Callable[[], object]] = field(default_factory=set)
    probe: asyncio.Task[None] | None = None
    lease_probe: asyncio.Task[None] | None = None
    ticks: int = 0  # since it was asked, with no answer
    lifeless_ticks: int = 0  # those of them since its actor last saw it at work


class PodWatch:
    def __init__(self, mirror: Mirror, http: aiohttp.ClientSession, redis: leases.Client, names: Names) -> None:
        self._mirror = mirror
        self._http = http
        self._redis = redis
        self._names = names
        self._watched: dict[str, _Watched] = {}
        self._avoided_until: defaultdict[str, float] = defaultdict(float)
        self._errors: Counter[str] = Counter()

    @property
    def avoided(self) -> set[str]:
        return set(self._avoided_until)

    @property
    def lost(self) -> list[str]:
        return [pod for pod, watched in self._watched.items() if watched.lifeless_ticks >= LOST_TICKS]

    @property
    def busy(self) -> list[str]:
        doubted = (each for each in self._watched.values() if each.ticks > DOUBTED_TICKS)
        return [each.info.id for each in doubted if each.lifeless_ticks <= DOUBTED_TICKS]

    def avoid(self, pod: str) -> None:
        self._avoided_until[pod] = time.monotonic() + AVOID_S

    def note_status(self, pod: str, status: int) -> None:
        errors = self._errors.pop(pod, 0)
        if status >= 500:
            self._errors[pod] = errors + 1
            if errors + 1 >= FAILING_ANSWERS:
                self.avoid(pod)

    @contextmanager
    def waiting_on(self, info: PodInfo, abort: Callable[[], object]) -> Iterator[None]:
        """Calls `abort` if the pod is lost meanwhile."""
        watched = self._watched.get(info.id) or self._watched.setdefault(info.id, _Watched(info))
        watched.aborts.add(abort)
        try:
            yield
        finally:
            watched.aborts.discard(abort)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for watched in list(self._watched.values()):
                self._tick(watched)
            for pod in [pod for pod, until in self._avoided_until.items() if until < time.monotonic()]:
                del self._avoided_until[pod]
            for pod in self._errors.keys() - self._mirror.pods.keys():
                del self._errors[pod]

    def _tick(self, watched: _Watched) -> None:
        pod = self._mirror.pods.get(watched.info.id)
        if not (watched.aborts or (pod and watched.ticks)):
            del self._watched[watched.info.id]
            return
        if not watched.ticks and time.monotonic() - max(watched.heard_at, pod.heard_at if pod else 0) < SILENT_S:
            return
        if watched.probe is None or watched.probe.done():
            watched.probe = asyncio.create_task(self._ask(watched))
        if watched.ticks and (watched.lease_probe is None or watched.lease_probe.done()):
            watched.lease_probe = asyncio.create_task(self._read_lease(watched))
        watched.ticks += 1
        watched.lifeless_ticks += 1
        if watched.ticks > DOUBTED_TICKS:
            for rank_id in rank_ids(watched.info):  # one server answers for them all
                self.avoid(rank_id)
        while watched.lifeless_ticks >= LOST_TICKS and watched.aborts:
            watched.aborts.pop()()

    async def _ask(self, watched: _Watched) -> None:
        if await self._answers(watched.info.url):
            watched.ticks = watched.lifeless_ticks = 0
            watched.heard_at = time.monotonic()

    async def _read_lease(self, watched: _Watched) -> None:
        with suppress(RedisError, OSError):  # the mirror reports it
            if await leases.is_busy(self._redis, self._names, watched.info.id):
                watched.lifeless_ticks = 0

    async def _answers(self, url: str) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(LOST_TICKS * TICK_S), self._http.get(url + ALIVE_PATH) as reply:
                return reply.ok
        return False
