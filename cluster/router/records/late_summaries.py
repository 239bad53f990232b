"""Asks pods for the summaries that did not come with an answer (protocol/summary.py)."""

import asyncio
from collections.abc import Callable

import aiohttp
from msgspec import DecodeError, json

from cluster.index.mirror import POLL_S, Mirror
from cluster.protocol.pod_api import SUMMARY_PATH, UNCLAIMED_PATH
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.summary import END_WAIT_S, LateSummary, Summary

TIMEOUT_S = END_WAIT_S + 55  # a busy pod answers late


class LateSummaries:
    def __init__(self, http: aiohttp.ClientSession, mirror: Mirror) -> None:
        self._http = http
        self._mirror = mirror
        self._claiming: dict[str, asyncio.Task[None]] = {}  # by pod

    @property
    def busy(self) -> bool:
        return bool(self._claiming) or any(pod.info.has_unclaimed for pod in self._mirror.pods.values())

    async def of_ticket(self, pod: PodInfo, ticket: str) -> Summary | None:
        """Nothing if the pod computed no prompt for it, or has failed."""
        found = await self._ask(pod.url + SUMMARY_PATH, ticket)
        return found[0].summary if found else None

    async def keep_claiming(self, on_claimed: Callable[[PodInfo, LateSummary], None]) -> None:
        """Every router asks, and a pod gives each summary to the first."""

        async def claim(pod: PodInfo) -> None:
            try:
                for late in await self._ask(pod.url + UNCLAIMED_PATH):
                    on_claimed(pod, late)
            finally:
                del self._claiming[pod.id]

        while True:
            await asyncio.sleep(POLL_S)
            for pod_id, pod in self._mirror.pods.items():
                if pod.info.has_unclaimed and pod_id not in self._claiming:
                    self._claiming[pod_id] = asyncio.create_task(claim(pod.info))

    async def _ask(self, url: str, body: str = "") -> list[LateSummary]:
        try:
            async with asyncio.timeout(TIMEOUT_S), self._http.post(url, data=body, raise_for_status=True) as reply:
                return json.decode(await reply.read(), type=list[LateSummary])
        except (aiohttp.ClientError, TimeoutError, DecodeError):
            return []
