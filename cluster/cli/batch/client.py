"""Sends one request of a batch job until it has an answer, and learns how many the cluster will take at once."""

import asyncio
import time
from typing import NamedTuple

import aiohttp

from cluster.config.classes import MAX_FORKS, SHARED_BYTES_HEADER, WINDOW_HEADER
from cluster.errors import WarmpodError

FIRST_WINDOW = 8  # until the cluster has said
ATTEMPTS = 3  # of a request that fails on the pods
RETRY_S = 2.0
MAX_OUTAGE_S = 300  # then the job stops, and can be run again


class Reply(NamedTuple):
    status: int
    request_id: str | None
    content: bytes


class BatchClient:
    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self.window = FIRST_WINDOW
        self._http = http
        self._url = url
        self._paused_until = 0.0
        self._away_since: float | None = None

    async def greet(self) -> None:
        """A wrong address or key then fails at once."""
        try:
            async with self._http.get(f"{self._url}/v1/models") as reply:
                self._learn(reply)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise WarmpodError(f"No warmpod cluster answers at {self._url}: {error}") from error
        if reply.status == 404:
            raise WarmpodError(f"{self._url} has no /v1/models. Is it a warmpod cluster?")

    async def send(self, route: str, body: bytes, shared_bytes: list[int]) -> Reply:
        headers = {SHARED_BYTES_HEADER: ",".join(map(str, shared_bytes[:MAX_FORKS])) or "0"}
        failures = 0
        while True:
            while (pause_s := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause_s)
            try:
                async with self._http.post(self._url + route, data=body, headers=headers) as reply:
                    content = await reply.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                self._note_outage(str(error))
                continue
            self._learn(reply)
            may_retry = reply.headers.get("x-should-retry") != "false"
            if reply.status == 503 and may_retry:
                self._note_outage("no pod or no router is ready")
                continue
            self._away_since = None
            failures += reply.status >= 500
            if reply.status == 429:
                self._pause(int(reply.headers.get("retry-after-ms", 1000 * RETRY_S)) / 1000)
            elif reply.status < 500 or failures == ATTEMPTS or not may_retry:
                return Reply(reply.status, reply.headers.get("x-request-id"), content)
            else:
                await asyncio.sleep(RETRY_S)

    def _learn(self, reply: aiohttp.ClientResponse) -> None:
        if reply.status in (401, 403):
            raise WarmpodError(f"{self._url} answered {reply.status}: give the API key or a tenant's key with --key")
        window = int(reply.headers.get(WINDOW_HEADER, self.window))
        self.window = min(window, int(reply.headers.get("x-ratelimit-limit-requests", window)))

    def _pause(self, seconds: float) -> None:
        """The job's other requests would fare no better."""
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _note_outage(self, cause: str) -> None:
        self._away_since = self._away_since or time.monotonic()
        if time.monotonic() - self._away_since > MAX_OUTAGE_S:
            raise WarmpodError(f"{self._url} has not served for {MAX_OUTAGE_S} s ({cause}). Run it again to go on.")
        self._pause(RETRY_S)
