"""One policy on one stream of requests."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from math import ceil, inf, isfinite
from statistics import fmean
from typing import Literal

from cluster.errors import WarmpodError
from cluster.sim.model.device_cache import Run
from cluster.sim.model.pods import SimulatedFleet
from cluster.sim.model.token_gaps import TokenGaps
from cluster.sim.policies import RoutingPolicy, SimulatedRouter
from cluster.sim.setup import Setup
from cluster.sim.traces import Request

P90_GOAL_S = 5.0  # a fleet carries a load when nine in ten first tokens come sooner
CHECK_EVERY = 200
Goal = Literal["ttft", "tbt"]  # the time to the first token, and the time between tokens


class Overloaded(Exception):
    """A goal can no longer be met."""

    def __init__(self, goal: Goal) -> None:
        self.goal: Goal = goal


@dataclass
class Result:
    policy: str
    hit_rate: float
    ttft_mean_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    hit_tokens: int
    restored_tokens: int
    prompt_tokens: int
    requests: int
    tbt_mean_s: float
    tbt_p99_s: float
    split_requests: int

    def missed_goal(self, tbt_goal_s: float) -> Goal | None:
        if self.ttft_p90_s >= P90_GOAL_S:
            return "ttft"
        return "tbt" if self.tbt_p99_s >= tbt_goal_s else None


def check_fit(requests: Sequence[Request], setup: Setup, unit_tokens: int) -> None:
    for name, value in asdict(setup).items():
        if isinstance(value, float) and not isfinite(value):
            raise WarmpodError(f"--{name.replace('_', '-')} must be a finite number")
    if setup.page_tokens % unit_tokens:
        raise WarmpodError(f"--page-tokens must be a multiple of the trace's block, which is {unit_tokens} tokens")
    if setup.step_tokens < setup.page_tokens + setup.slots:
        raise WarmpodError("--step-tokens must hold a page, and a token for each of the --slots")
    if setup.prefill_pods_step_tokens < setup.page_tokens:
        raise WarmpodError("--prefill-step-tokens must hold a page")
    if setup.prefill_pods >= setup.pods:
        raise WarmpodError(f"--prefill-pods must leave a decode pod among the {setup.pods} of --pods")
    longest = max(request.tokens + request.answer_tokens for request in requests)
    if (needed := ceil(longest / setup.page_tokens) + 3 * setup.mamba_groups + 2) > setup.pages:
        raise WarmpodError(f"A request of {longest} tokens needs --pages {needed} or more")


def check_roles_can_restore(setup: Setup) -> None:
    if not setup.host_ratio:
        raise WarmpodError("Roles need a --host-ratio above 0, since a prompt moves through the pods' host memory")


def play(
    policy: RoutingPolicy,
    requests: Sequence[Request],
    setup: Setup,
    unit_tokens: int,
    give_up: bool,
    tbt_goal_s: float = inf,
) -> tuple[list[Run], TokenGaps]:
    """Gives the first leg of each request."""
    if not policy.peers:  # a split is a restore from another pod
        setup = replace(setup, prefill_pods=0)
    if not setup.mamba_groups:  # vLLM then hashes whole pages
        units = setup.page_tokens // unit_tokens
        requests = [replace(request, keys=request.keys[units - 1 :: units]) for request in requests]
        unit_tokens = setup.page_tokens
    fleet = SimulatedFleet(setup, setup.layout(unit_tokens), policy.memory, policy.store_share)
    router = SimulatedRouter(policy, fleet)
    runs = []
    all_gaps = sum(request.answer_tokens - 1 for request in requests)
    for request in requests:
        router.splits.run_until(request.at_s)
        pod, run = router.route(request)
        fleet.engines[pod].add(run)
        runs.append(run)
        if give_up and len(runs) % CHECK_EVERY == 0:
            if sum(_ttft_s(run, request.at_s) >= P90_GOAL_S for run in runs) > len(requests) / 10:
                raise Overloaded("ttft")
            if tbt_goal_s < inf and fleet.gaps.count_from(tbt_goal_s) > all_gaps / 100:
                raise Overloaded("tbt")
    router.splits.run_until(inf)
    return runs, fleet.gaps


def replay(
    policy: RoutingPolicy,
    requests: Sequence[Request],
    setup: Setup,
    unit_tokens: int,
    give_up: bool = False,
    tbt_goal_s: float = inf,
) -> Result:
    """A split request's hit is its prefill leg's, since the rest was computed after the request came."""
    runs, gaps = play(policy, requests, setup, unit_tokens, give_up, tbt_goal_s)
    waits = sorted(_ttft_s(run, inf) for run in runs)
    hit_tokens = sum(run.hit_tokens or 0 for run in runs)
    tokens = sum(request.tokens for request in requests)
    p90, p99 = (waits[ceil(share * len(waits)) - 1] for share in (0.9, 0.99))
    return Result(
        policy=policy.name,
        hit_rate=hit_tokens / tokens,
        ttft_mean_s=fmean(waits),
        ttft_p90_s=p90,
        ttft_p99_s=p99,
        hit_tokens=hit_tokens,
        restored_tokens=sum(run.restored_tokens for run in runs),
        prompt_tokens=tokens,
        requests=len(runs),
        tbt_mean_s=gaps.mean_s,
        tbt_p99_s=gaps.quantile_s(0.99),
        split_requests=sum(run.decode_leg is not None for run in runs),
    )


def _ttft_s(run: Run, now_s: float) -> float:
    """For a request with no token yet, its wait so far."""
    answering = run.decode_leg or run
    return (answering.first_token_s or now_s) - run.prefill.arrived_s
