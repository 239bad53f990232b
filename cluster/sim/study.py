"""Questions that take several replays: how policies compare, what a fleet carries, and what a load needs."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import inf, sqrt

from cluster.sim.arrivals import arrivals, own_rate
from cluster.sim.policies import NAMED, STORE_SHARES, TREE_SETTINGS, RoutingPolicy
from cluster.sim.replay import Goal, Overloaded, Result, replay
from cluster.sim.setup import Setup
from cluster.sim.traces import Trace

CONVERSATION_RATE = 0.5  # requests a second for each pod, for a trace with no clock
PRECISION = 1.05
RATE_RANGE = 64
MAX_PODS = 512


@dataclass
class Study:
    trace: Trace
    setup: Setup
    tbt_goal_s: float = inf  # for the P99 time between tokens
    _results: dict[tuple[RoutingPolicy, float], Result] = field(default_factory=dict)  # by the rate of the replay
    _overloaded: dict[tuple[RoutingPolicy, float], Goal] = field(default_factory=dict)

    @property
    def usual_rate(self) -> float:
        return own_rate(self.trace) or CONVERSATION_RATE * self.setup.pods

    def measure(self, policy: RoutingPolicy, rate: float) -> Result:
        """A baseline that has settings gets the best of them."""
        return min((self._replay(each, rate, False) for each in _tunings(policy)), key=lambda each: each.ttft_mean_s)

    def carries(self, policy: RoutingPolicy, rate: float) -> bool:
        return any(self.missed_goal(each, rate) is None for each in _tunings(policy))

    def missed_goal(self, policy: RoutingPolicy, rate: float) -> Goal | None:
        if (policy, rate) not in self._overloaded:
            try:
                return self._replay(policy, rate, True).missed_goal(self.tbt_goal_s)
            except Overloaded as overloaded:
                self._overloaded[policy, rate] = overloaded.goal
        return self._overloaded[policy, rate]

    def capacity(self, policy: RoutingPolicy, guess: float) -> float:
        """The highest rate that it carries, to within 5%. It is 0 below, and stops above, the range searched."""
        low = 0.0
        high = guess
        while high <= guess * RATE_RANGE and self.carries(policy, high):
            low = high
            high = high * 1.5
        while not low and high > guess / RATE_RANGE:
            low, high = (high / 1.5, high) if self.carries(policy, high / 1.5) else (0, high / 1.5)
        while low and high / low > PRECISION:
            middle = sqrt(low * high)
            low, high = (middle, high) if self.carries(policy, middle) else (low, middle)
        return low

    def pods_needed(self, host_ratio: float, rate: float) -> int | None:
        """The fewest with which warmpod carries the rate, if any number does."""
        policy = NAMED["warmpod" if host_ratio else "warmpod-device"]
        return smallest_enough(
            lambda pods: Study(self.trace, replace(self.setup, pods=pods, host_ratio=host_ratio)).carries(policy, rate)
        )

    def _replay(self, policy: RoutingPolicy, rate: float, give_up: bool) -> Result:
        if (policy, rate) not in self._results:
            gc.disable()  # it would walk every key again and again
            try:
                requests = arrivals(self.trace, rate, self.setup.seed)
                self._results[policy, rate] = replay(
                    policy, requests, self.setup, self.trace.unit_tokens, give_up, self.tbt_goal_s
                )
            finally:
                gc.enable()
        return self._results[policy, rate]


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
