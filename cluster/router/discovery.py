"""Keeps the pods that Redis cannot list. A router learns their addresses from Ray, and their infos from themselves."""

import asyncio
from collections.abc import Callable

import aiohttp
from msgspec import DecodeError, msgpack

from cluster.index.mirror import Mirror
from cluster.protocol.pod_api import INFO_PATH, SIGNATURE_HEADER, info_signature, is_same_proof
from cluster.protocol.pod_info import PodInfo

FindPods = Callable[[], list[str]]  # the addresses of pods, some of which may be gone; it may block
POLL_S = 1.0
TIMEOUT_S = 2.0
MAX_INFO_BYTES = 16 << 20


class Discovery:
    def __init__(self, mirror: Mirror, http: aiohttp.ClientSession, secret: str, find_pods: FindPods) -> None:
        self._mirror = mirror
        self._http = http
        self._secret = secret
        self._find_pods = find_pods
        self._in_ray: list[str] = []
        self._asking: dict[str, asyncio.Task[None]] = {}  # by address, so that a silent one holds no other up

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_ray())
            while True:
                await asyncio.sleep(POLL_S)
                self._asking = {url: task for url, task in self._asking.items() if not task.done()}
                for url in self._addresses_in_doubt() - self._asking.keys():
                    self._asking[url] = tasks.create_task(self._ask(url))

    def _is_index_in_doubt(self) -> bool:
        pods = self._mirror.pods.values()
        return bool(self._mirror.problem or not pods or any(pod.missing_since for pod in pods))

    def _addresses_in_doubt(self) -> set[str]:
        if not self._is_index_in_doubt():
            return set()
        pods = self._mirror.pods.values()
        known = {pod.info.url for pod in pods}
        leased = set() if self._mirror.problem else {pod.info.url for pod in pods if not pod.missing_since}
        return known.union(self._in_ray) - leased

    async def _follow_ray(self) -> None:
        """With the head away too, Ray does not answer, and only the pods that we know are left."""
        while True:
            if self._is_index_in_doubt():
                [found] = await asyncio.gather(asyncio.to_thread(self._find_pods), return_exceptions=True)
                self._in_ray = found if isinstance(found, list) else self._in_ray
            await asyncio.sleep(POLL_S)

    async def _ask(self, url: str) -> None:
        try:
            info = await self._read_info(url)
        except aiohttp.ClientConnectorError:
            info = None
        except (aiohttp.ClientError, TimeoutError, DecodeError):
            return  # it may only be busy
        self._mirror.note_answer(url, info)

    async def _read_info(self, url: str) -> PodInfo | None:
        """None if what answers there is not one of this cluster's pods."""
        async with asyncio.timeout(TIMEOUT_S), self._http.get(url + INFO_PATH, allow_redirects=False) as reply:
            if not 0 < (reply.content_length or 0) <= MAX_INFO_BYTES:
                return None
            record = await reply.read()
        if not is_same_proof(reply.headers.get(SIGNATURE_HEADER, ""), info_signature(self._secret, record)):
            return None
        info = msgpack.decode(record, type=PodInfo)
        return info if info.url == url else None
