"""One policy on one stream of requests, which arrive on time however slow the answers before them."""

from collections.abc import Sequence
from dataclasses import asdict
from math import ceil, inf, isfinite

from cluster.errors import WarmpodError
from cluster.sim.model.token_gaps import TokenGaps
from cluster.sim.policies import RoutingPolicy, SimulatedRouter
from cluster.sim.request import Request
from cluster.sim.results import Goals, Overloaded, Result, Turn, summarize
from cluster.sim.setup import Setup

CHECK_EVERY = 200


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
    longest = longest_tokens(requests)
    if (needed := pages_needed(longest, setup)) > setup.pages:
        raise WarmpodError(f"A request of {longest} tokens needs --pages {needed} or more")


def longest_tokens(requests: Sequence[Request]) -> int:
    return max(request.tokens + request.answer_tokens for request in requests)


def pages_needed(tokens: int, setup: Setup) -> int:
    return ceil(tokens / setup.page_tokens) + 3 * setup.mamba_groups + 2


def check_roles_can_restore(setup: Setup) -> None:
    if not setup.host_ratio:
        raise WarmpodError("Roles need a --host-ratio above 0, since a prompt moves through the pods' host memory")


def play(
    policy: RoutingPolicy, requests: Sequence[Request], setup: Setup, unit_tokens: int, goals: Goals | None = None
) -> tuple[list[Turn], TokenGaps]:
    """Given `goals`, it raises `Overloaded` as soon as one of them can no longer be met."""
    router = SimulatedRouter(policy, setup, unit_tokens)
    gaps = router.fleet.gaps
    all_gaps = sum(request.answer_tokens - 1 for request in requests)
    turns: list[Turn] = []
    for request in requests:
        router.run_until(request.at_s)
        turns.append(router.send(request))
        if goals and len(turns) % CHECK_EVERY == 0:
            if sum(turn.ttft_s(request.at_s) >= goals.ttft_s for turn in turns) > len(requests) / 10:
                raise Overloaded("ttft")
            if goals.tbt_s < inf and gaps.count_from(goals.tbt_s) > all_gaps / 100:
                raise Overloaded("tbt")
    router.run_until(inf)
    return turns, gaps


def replay(
    policy: RoutingPolicy, requests: Sequence[Request], setup: Setup, unit_tokens: int, goals: Goals | None = None
) -> Result:
    turns, gaps = play(policy, requests, setup, unit_tokens, goals)
    end_s = max(turn.ended_s or 0 for turn in turns)
    return summarize(policy.name, turns, gaps, requests[0].at_s, end_s)
