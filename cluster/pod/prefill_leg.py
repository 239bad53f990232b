"""A prefill pod's part of a split request: it computes and saves the prompt, and sends its pages on meanwhile."""

import asyncio
import logging
from collections import deque
from typing import Any

import aiohttp
from msgspec import msgpack
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.index.waking import wait_at_most
from cluster.pod.records import Records
from cluster.pod.tracker import TrackedRequest
from cluster.pool.peers import Offer
from cluster.protocol.pod_api import PREFILLED_HEADER, TAKE_OVER_PATH
from cluster.protocol.reports import LegProgress
from cluster.protocol.summary import as_header

SAVE_S = 10.0  # from the prompt's end until its last pages are in host memory
OFFER_S = 5.0

log = logging.getLogger(__name__)


def stop_after_prompt(sampling_params: Any) -> None:
    sampling_params.max_tokens = 1
    sampling_params.min_tokens = 0


class PrefillLeg:
    def __init__(self, engine: Any, tracked: TrackedRequest, records: Records, to_pods: aiohttp.ClientSession) -> None:
        self._engine = engine
        self._tracked = tracked
        self._records = records
        self._to_pods = to_pods
        self._saved = asyncio.Event()
        self._unsent: deque[Offer] = deque()
        self._sending: asyncio.Task[None] | None = None
        self._sends_ahead = True
        tracked.on_progress = self._follow

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """vLLM's answer is of no use, even an error: the decode pod gets the same request, and gives its own."""
        headers = {}
        try:
            await app(scope, receive, _discard)
            if await self._await_save():
                headers[PREFILLED_HEADER] = as_header(await self._records.summarize(self._tracked))
        finally:
            self._sends_ahead = False
        await Response(status_code=204, headers=headers)(scope, receive, send)

    async def _await_save(self) -> bool:
        if self._engine.errored or not self._tracked.prompts:  # with none, vLLM has refused the request
            return False
        await wait_at_most(self._saved, SAVE_S)
        self._sends_ahead = False
        if self._sending:
            await self._sending  # or else the decode pod would read those pages twice
        return self._saved.is_set() and self._tracked.scored

    def _follow(self, progress: LegProgress) -> None:
        if progress.saved:
            self._saved.set()
        elif progress.offer and self._sends_ahead:
            offer = msgpack.decode(progress.offer, type=Offer)
            self._unsent.append(offer)
            if self._sending is None or self._sending.done():
                self._sending = asyncio.create_task(self._send_ahead())

    async def _send_ahead(self) -> None:
        """The decode pod answers when it has read the pages. Those that it does not take, it reads in its restore."""
        url = self._tracked.hints.decode_url + TAKE_OVER_PATH
        while self._unsent and self._sends_ahead:
            offer = self._unsent.popleft()
            try:
                async with asyncio.timeout(OFFER_S), self._to_pods.post(url, data=msgpack.encode(offer)) as reply:
                    reply.raise_for_status()
                    taken = await reply.json()
            except (aiohttp.ClientError, TimeoutError) as error:
                log.warning("The decode pod at %s took no pages ahead: %r", url, error)
                taken = 0
            if taken < len(offer.entries):
                self._sends_ahead = False


async def _discard(message: Message) -> None:
    pass
