"""Questions that take several replays: how policies compare, what a fleet carries, and what a load needs."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import ceil, floor, inf, sqrt
from queue import Queue

from cluster.sim.agents import replay_agents
from cluster.sim.arrivals import arrivals, own_rate
from cluster.sim.policies import NAMED, STORE_SHARES, TREE_SETTINGS, RoutingPolicy
from cluster.sim.replay import replay
from cluster.sim.request import Trace
from cluster.sim.results import Goal, Goals, Overloaded, Result
from cluster.sim.setup import Setup

CONVERSATION_RATE = 0.5  # requests a second for each pod, for a trace with no clock
PRECISION = 1.05
LOAD_RANGE = 64
MAX_PODS = 512


@dataclass
class Study:
    """A load is requests a second, or with `closed_loop` a number of agents."""

    trace: Trace
    setup: Setup
    goals: Goals = field(default_factory=Goals)
    closed_loop: bool = False
    replays: Queue[str] | None = None  # it gets the policy's name as each replay ends
    _results: dict[tuple[RoutingPolicy, float], Result] = field(default_factory=dict, init=False)  # by the load
    _overloaded: dict[tuple[RoutingPolicy, float], Goal] = field(default_factory=dict, init=False)

    @property
    def usual_rate(self) -> float:
        return own_rate(self.trace) or CONVERSATION_RATE * self.setup.pods

    def measure(self, policy: RoutingPolicy, load: float) -> Result:
        """A baseline that has settings gets the best of them."""
        return min((self._replay(each, load, None) for each in _tunings(policy)), key=lambda each: each.ttft_mean_s)

    def carries(self, policy: RoutingPolicy, load: float) -> bool:
        return any(self.missed_goal(each, load) is None for each in _tunings(policy))

    def missed_goal(self, policy: RoutingPolicy, load: float) -> Goal | None:
        if (policy, load) not in self._overloaded:
            try:
                return self._replay(policy, load, self.goals).missed_goal(self.goals)
            except Overloaded as overloaded:
                self._overloaded[policy, load] = overloaded.goal
        return self._overloaded[policy, load]

    def capacity(self, policy: RoutingPolicy, guess: float, step: float = 1.5) -> float:
        """The highest load that it carries, to within 5%. It is 0 below, and stops above, the range searched."""
        low = 0.0
        high = inf
        load = guess
        while low < load < high and high > low * PRECISION and guess / LOAD_RANGE <= load <= guess * LOAD_RANGE:
            if self.carries(policy, load):
                low = load
            else:
                high = load
            load = self._next_load(low, high, step)
        return low

    def _next_load(self, low: float, high: float, step: float) -> float:
        if high == inf:
            return ceil(low * step) if self.closed_loop else low * step
        load = sqrt(low * high) if low else high / step
        return floor(load) if self.closed_loop else load

    def pods_needed(self, host_ratio: float, load: float) -> int | None:
        """The fewest with which warmpod carries the load, if any number does."""
        policy = NAMED["warmpod" if host_ratio else "warmpod-device"]

        def is_enough(pods: int) -> bool:
            return replace(self, setup=replace(self.setup, pods=pods, host_ratio=host_ratio)).carries(policy, load)

        return smallest_enough(is_enough)

    def _replay(self, policy: RoutingPolicy, load: float, goals: Goals | None) -> Result:
        if (policy, load) in self._results:
            return self._results[policy, load]
        gc.disable()  # it would walk every key again and again
        try:
            if self.closed_loop:
                result = replay_agents(policy, self.trace, self.setup, int(load), goals)
            else:
                requests = arrivals(self.trace, load, self.setup.seed)
                result = replay(policy, requests, self.setup, self.trace.unit_tokens, goals)
        finally:
            gc.enable()
            if self.replays:
                self.replays.put(policy.name)
        self._results[policy, load] = result
        return result


def _tunings(policy: RoutingPolicy) -> list[RoutingPolicy]:
    if policy.rule == "text-tree":
        return [replace(policy, tree=each) for each in TREE_SETTINGS]
    if policy.store_share:
        return [replace(policy, store_share=each) for each in STORE_SHARES]
    return [policy]


def smallest_enough(enough: Callable[[int], bool], known: int = 1) -> int | None:
    """The least number of pods that is enough. The search starts from one that is `known` to be, if there is any."""
    low = 0
    high = known
    while not enough(high):
        if high >= MAX_PODS:
            return None
        low = high
        high = high * 2
    while high - low > 1:
        low, high = (low, middle) if enough(middle := (low + high) // 2) else (middle, high)
    return high
