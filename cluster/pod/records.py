"""Makes each request's summary, and keeps it for a router that did not get it with the answer (protocol/summary.py)."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cachetools import TTLCache
from msgspec import to_builtins
from msgspec.structs import replace

from cluster.pod.meter import Meter, add_output, unreported_prefills
from cluster.pod.tracker import RequestTracker, TrackedRequest
from cluster.protocol.summary import END_WAIT_S, LateSummary, Summary
from cluster.protocol.tenancy import tenant_name

POLL_S = 0.01
BACKGROUND_POLL_S = 0.1
REPORT_WAIT_S = 0.5  # an answer can overtake the hook's report of its prefill
MAX_KEPT = 10_000
KEPT_S = 60


class Records:
    """Those of one rank."""

    def __init__(self, tracker: RequestTracker, meter: Meter, read_reports: Callable[[], None]) -> None:
        self._tracker = tracker
        self._publisher = tracker.publisher
        self._meter = meter
        self._read_reports = read_reports
        self._open: dict[str, TrackedRequest] = {}  # by ticket, until their last sequence has ended
        self._ending: dict[TrackedRequest, asyncio.Task[None]] = {}
        self._ended: TTLCache[str, LateSummary] = TTLCache(MAX_KEPT, KEPT_S)
        self._unclaimed: deque[LateSummary] = deque(maxlen=MAX_KEPT)

    def open(self, tracked: TrackedRequest) -> None:
        self._open[tracked.hints.ticket] = tracked

    def add(self, tracked: TrackedRequest, request: Any) -> None:
        """Call it for each sequence that goes to the engine. Those of a background response come after `close`."""
        self._meter.add(tracked, request)
        if tracked.closed:
            self.close(tracked)

    def is_finished(self, tracked: TrackedRequest) -> bool:
        return bool(tracked.sequences) and not self._meter.is_running(tracked)

    async def summarize(self, tracked: TrackedRequest) -> Summary:
        """All that the request has used so far."""
        await self._await_reports(tracked)
        return self._summary(tracked)

    def close(self, tracked: TrackedRequest) -> None:
        """Call it when the HTTP request has ended. vLLM may stop its sequences a little later."""
        if tracked in self._ending:
            return
        if self._meter.is_running(tracked) or unreported_prefills(tracked):
            self._ending[tracked] = asyncio.create_task(self._end_later(tracked))
        else:
            self._end(tracked)

    async def take(self, ticket: str) -> LateSummary | None:
        """For a router whose client has left. It waits for the request's end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(END_WAIT_S):
                while ticket in self._open:
                    await asyncio.sleep(POLL_S)
        if ticket in self._open:
            self.give_to_any_router(ticket)
        return self._ended.pop(ticket, None)

    def give_to_any_router(self, ticket: str) -> None:
        """For a request that counts, but whose own router will not get its summary."""
        if tracked := self._open.get(ticket):
            tracked.unclaimed = True
        elif late := self._ended.pop(ticket, None):
            self._offer(late)

    def take_unclaimed(self) -> list[LateSummary]:
        taken = list(self._unclaimed)
        self._unclaimed.clear()
        self._announce_unclaimed()
        return taken

    async def _await_reports(self, tracked: TrackedRequest) -> None:
        deadline = time.monotonic() + REPORT_WAIT_S
        self._read_reports()
        while self._tracker.has_hook and unreported_prefills(tracked) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
            self._read_reports()
        for prefill in unreported_prefills(tracked):
            self._tracker.count(prefill)

    async def _end_later(self, tracked: TrackedRequest) -> None:
        while self._meter.is_running(tracked) or unreported_prefills(tracked):
            await asyncio.sleep(BACKGROUND_POLL_S if tracked.unclaimed else POLL_S)
            await self._await_reports(tracked)
        del self._ending[tracked]
        self._end(tracked)

    def _end(self, tracked: TrackedRequest) -> None:
        hints = tracked.hints
        self._tracker.end(tracked)
        summary = self._summary(tracked)
        tracked.forget_counts()
        self._open.pop(hints.ticket, None)
        if not summary.prompt_tokens:
            return
        total_s = hints.routing_s + time.monotonic() - tracked.opened_at
        tenant = tenant_name(hints.scheduler_hints.tenant)
        late = LateSummary(summary, tracked.request_id, tracked.route, tenant, total_s)
        late.request_class = hints.scheduler_hints.request_class
        if tracked.unclaimed:
            self._offer(late)
        else:
            self._ended[hints.ticket] = late

    def _summary(self, tracked: TrackedRequest) -> Summary:
        info = self._publisher.info
        computed = tracked.counted.computed
        summary = Summary(
            prompt_tokens=tracked.prompt_tokens,
            cached_tokens=tracked.cached_tokens,
            output_tokens=0,
            miss=max(computed, key=computed.__getitem__, default=None),
            model=tracked.adapter or next(iter(info.names), info.model),
            counts=to_builtins(tracked.counted),
            is_counted_by_prefill_pod=tracked.is_counted_by_prefill_pod,
        )
        add_output(summary, tracked)
        return summary

    def _offer(self, late: LateSummary) -> None:
        self._unclaimed.append(late)
        self._announce_unclaimed()

    def _announce_unclaimed(self) -> None:
        self._publisher.info = replace(self._publisher.info, has_unclaimed=bool(self._unclaimed))
        self._publisher.wake()
