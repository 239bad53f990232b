"""The order of one engine's prefills.

Higher classes go first. Within a class, short prefills go first and cached sessions before cold ones. A shared prefix
is computed once.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from cluster.config.classes import STANDARD
from cluster.prefix.layout import Layout
from cluster.routing.cost import is_cold
from cluster.routing.expect import MAX_LEADERS, shared_units
from cluster.routing.placement import checkpoint_for, dropped_tokens, own_checkpoints, resumes_anywhere

Id = TypeVar("Id")
# A prefill is due this many times its own length after it arrived. None that comes after the bound goes before it.
PATIENCE = 10
MAX_OVERTAKEN_S = 10.0
# When sessions outgrow the cache, serving all in turn makes each evict the next. So cold ones go one at a time, and
# each is due this long after the one before it ended. With no warm request waiting, they do not wait at all.
COLD_TURN_S = 30.0
MIN_AWAITED_TOKENS = 128  # a shorter prefix is computed sooner than waited for
MAX_ARRANGED = 256  # later arrivals wait in their order


@dataclass(eq=False, slots=True)
class Prefill:
    keys: Sequence[Hashable]
    tokens: int
    arrived_s: float
    hit_tokens: int  # as the router expects it
    checkpoints: list[int] = field(default_factory=list)
    placing: bool = False
    reads: bool = True
    reads_peers: bool = False  # its hit is on other pods, of which a later request may not be told
    short_first: bool = True
    cold: bool = False
    tenant: str | None = None
    level: int = STANDARD
    done_tokens: int | None = None  # once it has its blocks
    ready: bool = True  # false while it waits for a restore or a grammar
    leader: "Prefill | None" = None
    awaited_tokens: int = 0  # it waits until its leader is this far

    @property
    def start_tokens(self) -> int:
        return self.hit_tokens if self.done_tokens is None else self.done_tokens

    @property
    def is_restoring(self) -> bool:
        return self.reads_peers and self.start_tokens == self.hit_tokens


class Order(Generic[Id]):
    def __init__(self, layout: Layout, warm_first: bool = True) -> None:
        self._warm_first = warm_first
        self.prefills: dict[Id, Prefill] = {}
        self._layout = layout
        self._served: dict[str | None, int] = {}  # uncached tokens, for each tenant that has prefills here
        self._queued: Counter[str | None] = Counter()
        self._latest_s = 0.0  # of the arrivals, which is all the clock that the order needs
        self._cold_ended_s = 0.0

    @property
    def wanted_tokens(self) -> int:
        """The room that the prefills will take before a new warm request gets any."""
        prefills = (each for each in self.prefills.values() if each.done_tokens or not each.cold)
        return sum(max(prefill.tokens - (prefill.done_tokens or 0), 0) for prefill in prefills)

    def add(self, name: Id, prefill: Prefill) -> None:
        """It follows the earlier prefill that spares it most, which may get a checkpoint for that."""
        leaders = islice(reversed(self.prefills.values()), MAX_LEADERS if prefill.reads else 0)
        spared = [(self._spared(prefill, leader), leader) for leader in leaders if leader.level <= prefill.level]
        position, leader = max(spared, key=lambda pair: pair[0], default=(0, None))
        if leader and position and position >= prefill.hit_tokens:
            prefill.leader = leader
            prefill.hit_tokens = position
            prefill.awaited_tokens = min(position + dropped_tokens(self._layout), leader.tokens)
            prefill.reads_peers = False
            if leader.is_restoring and position <= leader.hit_tokens:
                prefill.awaited_tokens = leader.hit_tokens + 1  # a restore counts as done before it has arrived
            elif not (resumes_anywhere(self._layout) or position in own_checkpoints(self._layout, leader.tokens)):
                leader.checkpoints[:] = sorted({*leader.checkpoints, position})
        self.prefills[name] = prefill
        self._latest_s = max(self._latest_s, prefill.arrived_s)
        self._served.setdefault(prefill.tenant, min(self._served.values(), default=0))
        self._queued[prefill.tenant] += 1

    def turns_cold(self, name: Id, hit_tokens: int) -> bool:
        """Takes the true hit of a prefill that is about to begin. If its session has been evicted, it must wait anew.

        Or else too many sessions would count as warm for good, and each would be evicted while it waits.
        """
        prefill = self.prefills.get(name)
        if not (prefill and self._warm_first and prefill.short_first) or prefill.cold or prefill.done_tokens:
            return False
        prefill.cold = hit_tokens < prefill.hit_tokens and is_cold(prefill.tokens, hit_tokens)
        return prefill.cold

    def remove(self, name: Id) -> None:
        if prefill := self.prefills.pop(name, None):
            prefill.done_tokens = prefill.tokens  # its followers go on, with a hit or without
            if prefill.cold:
                self._cold_ended_s = self._latest_s
            self._served[prefill.tenant] += prefill.tokens - prefill.hit_tokens
            self._queued[prefill.tenant] -= 1
            if not self._queued[prefill.tenant]:
                del self._queued[prefill.tenant], self._served[prefill.tenant]

    def arrange(self, budget_tokens: int, tokens_per_s: float) -> tuple[list[Id], set[Id]]:
        """The prefills that follow none, the most urgent first, and those of them that the next step should serve.

        A step serves those that fit in it whole, or else the first alone, and never those of two classes. A hybrid's
        prefill takes up to three steps however short it is, and each would otherwise last as long as a full chunk of
        another's.
        """
        due: dict[Prefill, float] = {}
        earliest = sorted(self.prefills.items(), key=_level)[:MAX_ARRANGED]
        cold_due_s = self._cold_ended_s
        for _, prefill in earliest:
            if prefill.leader and (prefill.leader.done_tokens or 0) >= prefill.awaited_tokens:
                prefill.leader = None
            first = prefill.leader or prefill  # a leader takes on the urgency of its followers
            own_s = (prefill.tokens - first.start_tokens) / tokens_per_s
            due_s = prefill.arrived_s + min(PATIENCE * own_s, MAX_OVERTAKEN_S) * prefill.short_first
            if prefill.cold and not prefill.leader:
                due_s = cold_due_s = max(cold_due_s, prefill.arrived_s) + COLD_TURN_S
            due[first] = min(due.get(first, due_s), due_s)
        free = (pair for pair in earliest if not pair[1].leader)
        ordered = sorted(free, key=lambda pair: due[pair[1]])
        ordered = self._by_tenant(ordered) if len(self._served) > 1 else ordered
        ordered.sort(key=_level)
        ready = [pair for pair in ordered if pair[1].ready]
        turn: set[Id] = set()
        for name, prefill in ready:
            budget_tokens -= prefill.tokens - prefill.start_tokens
            if prefill.level > _level(ready[0]) or (budget_tokens < 0 and turn and prefill.short_first):
                break
            turn.add(name)
        return [name for name, _ in ordered], turn

    def _by_tenant(self, ordered: list[tuple[Id, Prefill]]) -> list[tuple[Id, Prefill]]:
        """Each tenant gets an equal share of the tokens, however many it has queued."""
        served = dict(self._served)
        place = {}
        for _, prefill in sorted(ordered, key=_level):
            served[prefill.tenant] = place[prefill] = served[prefill.tenant] + prefill.tokens - prefill.hit_tokens
        return sorted(ordered, key=lambda pair: place[pair[1]])

    def _spared(self, prefill: Prefill, leader: Prefill) -> int:
        layout = self._layout
        shared = shared_units(prefill.keys, leader.keys) * layout.scheme.unit_tokens + layout.scheme.lookahead_tokens
        own = own_checkpoints(layout, leader.tokens)
        position = min(checkpoint_for(layout, shared), own[1], own_checkpoints(layout, prefill.tokens)[1])
        if leader.is_restoring and position < leader.hit_tokens + MIN_AWAITED_TOKENS:
            can_resume = position >= leader.hit_tokens or resumes_anywhere(layout)
            restored = min(position, leader.hit_tokens) * can_resume
            return restored if restored >= MIN_AWAITED_TOKENS else 0
        if not (leader.placing or resumes_anywhere(layout)):
            position = max((each for each in own if each <= position), default=0)
        promised = position in leader.checkpoints or position in own
        return position if position - leader.start_tokens >= (1 if promised else MIN_AWAITED_TOKENS) else 0


def _level(pair: tuple[object, Prefill]) -> int:
    return pair[1].level
