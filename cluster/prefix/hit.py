"""The hit rule: how many tokens of a prompt an engine will find in its cache.

It gives the answer of vLLM's `find_longest_cache_hit` (v1/core/kv_cache_coordinator.py) for many pods at once.
A set of pods is a bit mask, and each rule splits a set into the subsets that reach the same position.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Protocol

from cluster.prefix.layout import CacheGroup, Layout, floor_to

ALL_PODS = -1  # every bit is set
Splits = Iterator[tuple[int, int]]  # (position in tokens, the pods that reach it)


class Masks(Protocol):
    """From a key to the pods that hold it in one group. A dict will do."""

    def get(self, key: int, default: int, /) -> int: ...


def longest_hits(
    layout: Layout, holders: Sequence[Masks], keys: Sequence[int], prompt_tokens: int, pods: int, start: int = 0
) -> list[tuple[int, int]]:
    """Splits `pods` into (hit tokens, pods). All up to `start` counts as held: a restore extends a local hit.

    Each group in turn lowers the bound to a position that it can resume from, until none does. This is not the least
    of the groups' own hits: attention up to 300 and checkpoints at 128 and 448 give 128.
    """
    lookups = [
        _GroupWalk(layout, *pair, keys, prompt_tokens, start) for pair in zip(layout.groups, holders, strict=True)
    ]
    # The last token is always computed, since its logits are needed.
    cap = min(prompt_tokens - 1, len(keys) * layout.scheme.unit_tokens)
    hits = []
    first_round = True
    only_round = _one_round_settles(layout.groups)
    open_branches: list[tuple[int, int, frozenset[int]]] = [(cap, pods, frozenset())]
    while open_branches:
        lowered = []
        for bound, branch_pods, dropped in open_branches:
            for hit, reached, now_dropped in _round(lookups, bound, branch_pods, dropped, first_round):
                if hit < bound and not only_round:
                    lowered.append((hit, reached, now_dropped))
                else:
                    hit = min(hit, bound)
                    hits.append((hit if hit > layout.replay_tokens else 0, reached))
        open_branches = lowered
        first_round = False
    return hits


def _one_round_settles(groups: Sequence[CacheGroup]) -> bool:
    """A second round would only ask the Mamba group for the checkpoint that it has just found."""
    return len(groups) == 2 and groups[0].kind == "full" and groups[1].kind == "mamba" and not groups[1].draft


def _round(
    lookups: list["_GroupWalk"], bound: int, pods: int, dropped: frozenset[int], first_round: bool
) -> list[tuple[int, int, frozenset[int]]]:
    """Asks each group once. `dropped` holds the draft groups that have already given up their end at this bound."""
    branches = [(bound, pods, dropped)]
    for index, lookup in enumerate(lookups):
        if lookup.group.kind == "full" and not first_round:
            continue  # any prefix of an unbroken run is one too
        asked = branches
        branches = []
        for bound, pods, dropped in asked:
            drop = lookup.group.draft and index not in dropped
            for hit, reached in lookup.longest(bound, pods, drop):
                if drop:
                    branches.append((hit, reached, dropped | {index}))
                elif hit < bound:  # at a new bound, each draft group gives up its end again
                    branches.append((hit, reached, frozenset()))
                else:
                    branches.append((hit, reached, dropped))
    return branches


@dataclass(slots=True)
class _GroupWalk:
    """One group's rule for one prompt (v1/core/single_type_kv_cache_manager.py)."""

    layout: Layout
    group: CacheGroup
    holders: Masks
    keys: Sequence[int]
    prompt_tokens: int
    start: int

    def longest(self, bound: int, pods: int, drop: bool) -> Splits:
        block = self.group.block_tokens
        match = self.layout.match_tokens
        span = self.group.span_tokens
        if drop:
            bound = min(bound + self.group.draft_margin_tokens, len(self.keys) * self.layout.scheme.unit_tokens)
            bound = min(bound, self.prompt_tokens - self.layout.margin_spares_last_token)
        match self.group.kind:
            case "full":  # unbroken blocks from the start, then the last entry inside the next block
                for end, stopped in self._run(min(self.start, floor_to(bound, block)), bound, pods):
                    for hit, reached in self._last_entry(end, min(end + block - 1, bound), stopped):
                        yield floor_to(max(hit - drop * min(match, block), 0), match), reached
            case "mamba":  # one checkpoint is enough
                yield from self._last_entry(0, bound, pods)
            case "window":
                yield from self._last_window(bound, pods, drop)
            case "chunked":  # nothing before the bound's chunk is attended to
                yield from self._run(floor_to(floor_to(bound, span), block), bound, pods)
            case "draft_window":  # only the prompt's end is attended to
                first = floor_to(min(max(self.prompt_tokens - span, 0), bound), block)
                for end, stopped in self._run(first, bound, pods):
                    yield floor_to(end, match), stopped

    def _holding(self, position: int) -> int:
        if position <= self.start:
            return ALL_PODS
        return self.holders.get(self.keys[position // self.layout.scheme.unit_tokens - 1], 0)

    def _run(self, end: int, bound: int, pods: int) -> Splits:
        """Where each pod's unbroken run of blocks from `end` stops."""
        block = self.group.block_tokens
        unit = self.layout.scheme.unit_tokens
        holding = self.holders.get
        end = max(end, floor_to(min(self.start, bound), block))
        for key in self.keys[(end + block) // unit - 1 : bound // unit : block // unit]:
            if (going_on := pods & holding(key, 0)) != pods:
                yield end, pods & ~going_on
                if not (pods := going_on):
                    return
            end += block
        yield end, pods

    def _last_entry(self, low: int, high: int, pods: int) -> Splits:
        """Each pod's highest entry above `low` and not above `high`, or else `low`."""
        match = self.layout.match_tokens
        unit = self.layout.scheme.unit_tokens
        holding = self.holders.get
        for position in range(floor_to(high, match), max(low, self.start), -match):
            if found := pods & holding(self.keys[position // unit - 1], 0):
                yield position, found
                if not (pods := pods & ~found):
                    return
        yield max(low, floor_to(min(self.start, high), match)), pods

    def _last_window(self, bound: int, pods: int, drop: bool) -> Splits:
        """Each pod's highest position with a whole window of blocks before it."""
        block = self.group.block_tokens
        match = max(self.layout.match_tokens, block)
        window = ceil((self.group.span_tokens - 1) / block) * block
        extra = block if drop else 0
        for hit in range(floor_to(bound - extra, match), 0, -match):
            found = pods
            for position in range(hit + extra, max(hit - window, 0), -block):
                if not (found := found & self._holding(position)):
                    break
            if found:
                # vLLM rounds a run shorter than the window down both before and after the drop.
                yield hit - (match if drop and hit < window and match != block else 0), found
                if not (pods := pods & ~found):
                    return
        yield 0, pods
