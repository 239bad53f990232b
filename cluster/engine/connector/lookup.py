"""Finds how far a prompt can be restored. It runs on a thread of its own, by the same rule as the router's."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from cluster.pool.guard import Guard, StoreFault
from cluster.pool.peers import Found
from cluster.pool.store.backends import Backend
from cluster.pool.store.names import Piece, entry_name
from cluster.pool.table import TierTable
from cluster.prefix.hit import longest_hits
from cluster.prefix.layout import Layout, floor_to

DEADLINE_S = 0.5  # for the store's part, from when the look-up begins
DEADLINE_S_PER_KEY = 1e-4
# Keys asked for at once. It also bounds how long this thread keeps the interpreter from the scheduler's.
BATCH = 256
REST_S = 0.002  # after each batch: a step takes the interpreter back many times, and must mostly find it free


@dataclass
class RestorePlan:
    start_tokens: int  # the local hit that it extends
    hit_tokens: int = 0
    attention_tokens: int = 0  # how far full attention alone is held
    found: list[dict[int, str | None]] = field(default_factory=list)  # for each group, a position's entry
    peers: list[Found] = field(default_factory=list)  # what the sources that answered hold, the most useful first
    faults: Counter[str] = field(default_factory=Counter)
    store_failed: bool = False


class Lookup:
    def __init__(
        self, layout: Layout, space: str, tables: list[TierTable], backend: Backend | None, ranks: int
    ) -> None:
        self.layout = layout
        self.space = space
        self.tables = tables  # of the pod's own tiers
        self.backend = backend
        self.ranks = ranks
        self.guard = Guard(2)

    def plan(self, hashes: Sequence[bytes], prompt_tokens: int, start_tokens: int, peers: list[Found]) -> RestorePlan:
        layout = self.layout
        plan = RestorePlan(start_tokens, peers=peers)
        unit = layout.scheme.unit_tokens
        deadline = time.monotonic() + DEADLINE_S + DEADLINE_S_PER_KEY * len(hashes)
        groups = [_GroupEntries(self, plan, group, hashes, deadline) for group in range(len(layout.groups))]
        positions = range(unit, (len(hashes) + 1) * unit, unit)  # they stand in for keys
        [(plan.hit_tokens, _)] = longest_hits(layout, groups, positions, prompt_tokens, 1, start_tokens)
        if layout.groups[0].kind == "full" and len(groups) > 1:
            attention = replace(layout, groups=layout.groups[:1])
            [(plan.attention_tokens, _)] = longest_hits(
                attention, groups[:1], positions, prompt_tokens, 1, start_tokens
            )
        plan.found = [group.found for group in groups]
        return plan


class _GroupEntries:
    """One group's entries along one prompt, asked for a batch at a time as the hit rule reaches them."""

    def __init__(self, lookup: Lookup, plan: RestorePlan, group: int, hashes: Sequence[bytes], deadline: float) -> None:
        self._lookup = lookup
        self._plan = plan
        self._group = group
        self._hashes = hashes
        self._deadline = deadline
        self.found: dict[int, str | None] = {}
        self._asked = 0

    def get(self, position: int, default: int, /) -> int:
        self._asked += 1
        if self._asked % BATCH == 0:
            time.sleep(REST_S)
        if position not in self.found:
            self._ask(self._batch_around(position))
        entry = self.found[position]
        if entry is None:
            return default
        for table in self._lookup.tables:
            table.find([entry])  # so that it stays until the restore
        return 1

    def _batch_around(self, position: int) -> range:
        layout = self._lookup.layout
        group = layout.groups[self._group]
        if group.kind == "mamba":
            stride = layout.match_tokens
            span = layout.match_tokens * BATCH
        elif position % group.block_tokens:
            stride = layout.match_tokens
            span = group.block_tokens
        else:
            stride = group.block_tokens
            span = group.block_tokens * BATCH
        low = floor_to(position - 1, span)
        high = min(low + span, len(self._hashes) * layout.scheme.unit_tokens)
        return range(max(low, self._plan.start_tokens) + stride, high + 1, stride)

    def _ask(self, positions: range) -> None:
        lookup = self._lookup
        unit = self._lookup.layout.scheme.unit_tokens
        entries = {at: entry_name(lookup.space, self._group, self._hashes[at // unit - 1]) for at in positions}
        unknown = entries
        for table in lookup.tables:
            unknown = {at: entry for at, entry in unknown.items() if entry not in table.entries}
        for peer in self._plan.peers:
            unknown = {at: entry for at, entry in unknown.items() if not (entry in peer.slots or entry in peer.on_disk)}
        stored = self._stored(list(unknown.values()))
        self.found |= entries | {at: None for at, there in zip(unknown, stored, strict=True) if not there}

    def _stored(self, entries: list[str]) -> list[bool]:
        lookup = self._lookup
        ranks = self._lookup.ranks
        if entries and lookup.backend and not self._plan.store_failed:
            pieces = [str(Piece(entry, rank, ranks)) for entry in entries for rank in range(ranks)]
            try:
                held = lookup.guard.call(self._deadline, lookup.backend.has, pieces)
                return [all(held[first : first + ranks]) for first in range(0, len(held), ranks)]
            except StoreFault:
                self._plan.store_failed = True
                self._plan.faults["store_errors"] += 1
        return [False] * len(entries)
