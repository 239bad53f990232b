"""The connector's scheduler side for reading: looks requests up, and turns a hit into a load for the workers."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from math import ceil
from typing import Any

from cluster.engine.connector.lookup import Lookup, RestorePlan
from cluster.pool.loads import Loads
from cluster.pool.moves import Copy
from cluster.pool.peer_port import in_background
from cluster.pool.peers import PeerClient
from cluster.pool.store.names import with_owner
from cluster.prefix.layout import floor_to
from cluster.protocol.hints import NO_RESTORE

# Most look-ups end within this. Waiting for them spares a request a whole step, which may be another's long prefill.
WAIT_PER_STEP_S = 0.001


class Restorer:
    def __init__(self, lookup: Lookup, loads: Loads, peers: PeerClient | None, counts: Counter[str]) -> None:
        self._lookup = lookup
        self._layout = lookup.layout
        self._loads = loads
        self._peers = peers
        self._counts = counts
        self._thread = ThreadPoolExecutor(1, "warmpod-lookup")
        self._plans: dict[str, Future[RestorePlan]] = {}
        self._failed: set[str] = set()
        self.newly_failed: list[str] = []  # since the last report
        self._wait_left_s = WAIT_PER_STEP_S

    def match(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens past `local_tokens` can be restored, or None while that is being looked up."""
        max_tokens = floor_to(request.num_tokens - 1, self._layout.match_tokens)
        if max_tokens <= local_tokens or request.request_id in self._failed or not _may_restore(request):
            return 0
        future = self._plans.get(request.request_id)
        if future is None or (future.done() and future.result().start_tokens > local_tokens):
            asked_at = time.monotonic()
            future = self._plans[request.request_id] = self._look_up(request, local_tokens)
            if self._wait_left_s > 0:
                wait([future], self._wait_left_s)
                self._wait_left_s -= time.monotonic() - asked_at
        if not future.done():
            return None
        plan = future.result()
        is_short = max(plan.hit_tokens, local_tokens) < request.warmpod_scheduler_hints.hit_tokens
        if is_short and any(plan.faults.values()):
            self._count_failure(request.request_id)
        self._counts.update(plan.faults)
        plan.faults.clear()
        if plan.attention_tokens > max(plan.hit_tokens, request.shared_prefix_boundary or 0):
            # Another prompt came this way without leaving a state. vLLM keeps one at such a branch if told of it.
            request.shared_prefix_boundary = plan.attention_tokens
        return max(plan.hit_tokens - local_tokens, 0)

    def _look_up(self, request: Any, local_tokens: int) -> Future[RestorePlan]:
        hashes = map(partial(with_owner, request.warmpod_owner), list(request.block_hashes))  # run on another thread
        prompt_tokens = request.num_tokens
        sources = request.warmpod_scheduler_hints.sources
        if self._peers and sources:
            return in_background(self._look_up_with_peers(sources, hashes, prompt_tokens, local_tokens))
        return self._thread.submit(lambda: self._lookup.plan(list(hashes), prompt_tokens, local_tokens, []))

    async def _look_up_with_peers(
        self, sources: list[str], owned_hashes: Iterable[bytes], prompt_tokens: int, local_tokens: int
    ) -> RestorePlan:
        """The peers are asked first, so that a silent one delays no other request's look-up."""
        assert self._peers
        hashes = list(owned_hashes)
        found = await self._peers.find(sources, hashes[local_tokens // self._layout.scheme.unit_tokens :])
        plan = await asyncio.wrap_future(
            self._thread.submit(self._lookup.plan, hashes, prompt_tokens, local_tokens, found)
        )
        plan.faults["peer_errors"] += len(sources) - len(found)
        return plan

    def admit(self, request: Any, tables: list[list[Any]], external_tokens: int) -> None:
        future = self._plans.pop(request.request_id, None)
        if external_tokens:
            assert future
            plan = future.result()
            copies = self._copies(plan, tables, external_tokens)
            self._loads.restore(request.request_id, external_tokens, copies, plan.peers, request.warmpod_is_batch)

    def _copies(self, plan: RestorePlan, tables: list[list[Any]], external_tokens: int) -> list[Copy] | None:
        """A copy for each block that vLLM allocated for the hit. It gives a null block where none is needed."""
        copies = []
        hit = plan.hit_tokens
        for group, found in zip(self._layout.groups, plan.found, strict=True):
            block = group.block_tokens
            for index in range((hit - external_tokens) // block, ceil(hit / block)):
                if tables[group.engine_groups[0]][index].is_null:
                    continue
                end = (index + 1) * block
                # The last page of attention may be that of any prompt that runs at least as far into the block.
                places = [hit] if group.kind == "mamba" else range(end, min(hit, end) - 1, -self._layout.match_tokens)
                entry = next(filter(None, map(found.get, places)), None)
                if entry is None:
                    return None
                blocks = tuple(tables[each][index].block_id for each in group.engine_groups)
                copies.append(Copy(entry, group.engine_groups, blocks))
        return copies

    def fail(self, request_id: str) -> None:
        """vLLM now looks the request up again, and this time it is computed."""
        self._count_failure(request_id)
        self._failed.add(request_id)

    def _count_failure(self, request_id: str) -> None:
        self._counts["failed_restores"] += 1
        self.newly_failed.append(request_id)

    def forget(self, request_id: str) -> None:
        self._failed.discard(request_id)
        if future := self._plans.pop(request_id, None):
            future.cancel()

    def end_step(self) -> None:
        self._wait_left_s = WAIT_PER_STEP_S


def _may_restore(request: Any) -> bool:
    skips = (
        request.skip_reading_external_kv
        if hasattr(request, "skip_reading_external_kv")
        else request.skip_reading_prefix_cache
    )
    is_quicker_to_compute = NO_RESTORE in (request.trace_headers or ()) and not request.num_preemptions
    return not (skips or is_quicker_to_compute)
