"""What a replay measures, and the goals that it is held to."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf
from statistics import fmean
from typing import Literal

from cluster.errors import WarmpodError
from cluster.sim.model.device_cache import Run
from cluster.sim.model.token_gaps import TokenGaps
from cluster.sim.setup import TTFT_GOAL_S

Goal = Literal["ttft", "tbt"]


@dataclass(frozen=True)
class Goals:
    ttft_s: float = TTFT_GOAL_S  # for the P90 time to the first token
    tbt_s: float = inf  # for the P99 time between tokens


class Overloaded(Exception):
    """A goal can no longer be met."""

    def __init__(self, goal: Goal) -> None:
        self.goal: Goal = goal


@dataclass(eq=False, slots=True)
class Turn:
    """One request. A split one has its prefill leg's hit, since the rest was computed after the request came."""

    sent_s: float
    first_leg: Run

    @property
    def last_leg(self) -> Run:
        return self.first_leg.decode_leg or self.first_leg

    @property
    def ended_s(self) -> float | None:
        return self.last_leg.ended_s

    def ttft_s(self, now_s: float) -> float:
        """For a request with no token yet, its wait so far."""
        return (self.last_leg.first_token_s or now_s) - self.sent_s


@dataclass
class Result:
    policy: str
    hit_rate: float
    ttft_mean_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    ttft_max_s: float
    hit_tokens: int
    restored_tokens: int
    prompt_tokens: int
    requests: int
    turns_per_s: float
    tbt_mean_s: float
    tbt_p99_s: float
    split_requests: int

    def missed_goal(self, goals: Goals) -> Goal | None:
        if self.ttft_p90_s >= goals.ttft_s:
            return "ttft"
        return "tbt" if self.tbt_p99_s >= goals.tbt_s else None


def summarize(policy: str, turns: Sequence[Turn], gaps: TokenGaps, start_s: float, end_s: float) -> Result:
    """Of the turns that were sent between these times. The hit rate is of those that a pod has begun."""
    sent = [turn for turn in turns if start_s <= turn.sent_s <= end_s]
    begun = [turn.first_leg for turn in sent if turn.first_leg.hit_tokens is not None]
    if not begun:
        raise WarmpodError(f"With {policy}, no request began in the time that is measured. Change --sessions.")
    waits_s = sorted(turn.ttft_s(end_s) for turn in sent)
    hit_tokens = sum(run.hit_tokens or 0 for run in begun)
    prompt_tokens = sum(run.prefill.tokens for run in begun)
    ended = sum(turn.ended_s is not None and start_s <= turn.ended_s <= end_s for turn in turns)
    return Result(
        policy=policy,
        hit_rate=hit_tokens / prompt_tokens,
        ttft_mean_s=fmean(waits_s),
        ttft_p90_s=waits_s[ceil(0.9 * len(sent)) - 1],
        ttft_p99_s=waits_s[ceil(0.99 * len(sent)) - 1],
        ttft_max_s=waits_s[-1],
        hit_tokens=hit_tokens,
        restored_tokens=sum(run.restored_tokens for run in begun),
        prompt_tokens=prompt_tokens,
        requests=len(sent),
        turns_per_s=ended / (end_s - start_s),
        tbt_mean_s=gaps.mean_s,
        tbt_p99_s=gaps.quantile_s(0.99),
        split_requests=sum(run.decode_leg is not None for run in begun),
    )
