"""From the command's options to its replays, and their results."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import repeat
from math import inf, isfinite
from pathlib import Path
from typing import Any

from cluster.cli.progress import replay_progress
from cluster.cli.simulating.estimates import EstimatedPod
from cluster.cli.simulating.tables import habit_advice, print_fleets, print_rows, print_sizes
from cluster.errors import WarmpodError, say
from cluster.sim import plot as plotting
from cluster.sim.agents import JOINING_S, MEASURED_S
from cluster.sim.arrivals import ARRIVING_S, MAX_PAUSE_S
from cluster.sim.habits import habit_costs
from cluster.sim.policies import NAMED, POLICIES, RoutingPolicy
from cluster.sim.replay import check_fit, check_roles_can_restore
from cluster.sim.results import Goals
from cluster.sim.setup import Setup
from cluster.sim.sizing import FleetSearch, SizedFleet, advise, better_fleet
from cluster.sim.study import Study
from cluster.sim.traces import read_trace

HOST_RATIOS = (0, 1, 4, 16)
SEARCH_REPLAYS = 6  # that a search usually takes
Row = dict[str, Any]


@dataclass(frozen=True)
class Question:
    trace: Path
    block_tokens: int | None
    time_unit_s: float | None
    given: dict[str, Any]  # the fields of `Setup` that the operator has set
    model: str | None
    gpu: str | None
    vllm_flags: list[str]
    rate: float | None
    sessions: int | None
    policies: list[str]
    capacity: bool
    size: bool
    ttft_goal_s: float
    tbt_goal_s: float | None
    plot: Path | None
    as_json: bool


def run(question: Question) -> None:
    _check(question)
    pod = EstimatedPod(question.model, question.gpu, question.vllm_flags) if question.model and question.gpu else None
    say(f"Reading {question.trace}")
    trace = read_trace(question.trace, question.block_tokens, question.time_unit_s)
    setup = pod.setup(trace, question.given) if pod else Setup(**question.given)
    _check_roles(question, setup)
    check_fit(trace.requests, setup, trace.unit_tokens)
    goals = Goals(question.ttft_goal_s, question.tbt_goal_s or inf)
    study = Study(trace, setup, goals, closed_loop=bool(question.sessions))
    load = question.sessions or question.rate or study.usual_rate
    offered = f"{question.sessions} sessions" if question.sessions else f"{load:.3g} requests/s"
    title = f"Simulated: {offered}" + ("" if question.size else f" on {setup.pods} pods")
    _say_assumptions(title, study)
    if question.size and question.tbt_goal_s:
        rows = _choose_roles(question, study, load, pod)
    elif question.size:
        rows = _size(question, study, load, pod)
    else:
        rows = _compare(question, study, load)
    costs = habit_costs(trace)
    if question.as_json:
        common = {"habits": dict(costs.tokens)} if costs.tokens else {}
        print(json.dumps([row | common | (pod.as_json() if pod else {}) for row in rows], indent=2))
    for sentence in habit_advice(costs):
        _conclude(question, sentence)
    if question.plot and not question.size:
        try:
            question.plot.write_text(plotting.draw(rows, title))
        except OSError as error:
            raise WarmpodError(f"Cannot write {question.plot}: {error.strerror}") from error


def _check(question: Question) -> None:
    if question.sessions and question.rate:
        raise WarmpodError("Give --sessions or --rate, not both: in a closed loop, the answers set the rate")
    if not isfinite(question.ttft_goal_s):
        raise WarmpodError("--ttft-goal-s must be a finite number")
    if bool(question.model) != bool(question.gpu):
        raise WarmpodError("Give --model and --gpu together")
    if question.vllm_flags and not question.model:
        raise WarmpodError("vLLM's flags after the -- need --model and --gpu")
    if unknown := set(question.policies) - NAMED.keys():
        raise WarmpodError(f"No policy is named {min(unknown)}. There are: {', '.join(NAMED)}")


def _check_roles(question: Question, setup: Setup) -> None:
    if question.size and setup.prefill_pods:
        raise WarmpodError("--size finds the number of prefill pods itself. Give it --tbt-goal-s, not --prefill-pods")
    if question.tbt_goal_s is not None:
        _check_goal(question.tbt_goal_s, setup, searches=question.size or question.capacity)
    if setup.prefill_pods or (question.size and question.tbt_goal_s):
        check_roles_can_restore(setup)


def _check_goal(tbt_goal_s: float, setup: Setup, searches: bool) -> None:
    if not searches:
        raise WarmpodError("--tbt-goal-s needs --size or --capacity")
    if not isfinite(tbt_goal_s):
        raise WarmpodError("--tbt-goal-s must be a finite number")
    if tbt_goal_s <= (min_s := setup.step_s + setup.request_step_s):
        raise WarmpodError(f"--tbt-goal-s must be above {min_s:g}, which a step takes with one request")


def _say_assumptions(title: str, study: Study) -> None:
    if study.closed_loop:
        say(f"{title}. Each agent sends a turn its recorded pause after the answer before.")
        say(f"Agents join for {JOINING_S // 60} minutes, and the next {MEASURED_S // 60} are measured.")
    else:
        say(f"{title}. Requests arrive on time, however slow the answers before them.")
    if not (study.closed_loop or study.trace.timed):
        say(f"Conversations start at random for {ARRIVING_S} s, share nothing, and pause for up to {MAX_PAUSE_S} s.")
    for assumption in study.trace.assumptions:
        say(assumption)
    if prefill_pods := study.setup.prefill_pods:
        with_roles = ", ".join(each.name for each in POLICIES if each.peers)
        say(f"For {with_roles}, {prefill_pods} of the pods only prefill. Other policies have no roles.")


def _conclude(question: Question, sentence: str) -> None:
    """With --json, standard output holds only the rows."""
    if question.as_json:
        say(sentence)
    else:
        print(sentence)


@contextmanager
def _processes(study: Study, expected_replays: int) -> Iterator[ProcessPoolExecutor]:
    with (
        replay_progress(expected_replays) as study.replays,
        ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), len(POLICIES))) as processes,
    ):
        yield processes


def _compare(question: Question, study: Study, load: float) -> list[Row]:
    policies = [each for each in POLICIES if not question.policies or each.name in question.policies]
    with _processes(study, len(policies) * (SEARCH_REPLAYS if question.capacity else 1)) as processes:
        rows = list(processes.map(partial(_row, study, load, question.capacity), policies))
    if not question.as_json:
        print_rows(rows)
    return rows


def _row(study: Study, load: float, with_capacity: bool, policy: RoutingPolicy) -> Row:
    row = asdict(study.measure(policy, load))
    if with_capacity and study.closed_loop:
        row["capacity_sessions"] = int(study.capacity(policy, load))
    elif with_capacity:
        row["capacity_per_s"] = study.capacity(policy, load)
    return row


def _size(question: Question, study: Study, load: float, pod: EstimatedPod | None) -> list[Row]:
    with _processes(study, len(HOST_RATIOS) * SEARCH_REPLAYS) as processes:
        needed = list(processes.map(study.pods_needed, HOST_RATIOS, repeat(load)))
    rows = [{"host_ratio": ratio} | _counts(pods, pod) for ratio, pods in zip(HOST_RATIOS, needed, strict=True)]
    if not question.as_json:
        print_sizes(rows, study, question.gpu)
    return rows


def _choose_roles(question: Question, study: Study, load: float, pod: EstimatedPod | None) -> list[Row]:
    goals = study.goals
    say(f"The goals are a P90 TTFT under {goals.ttft_s:g} s, and a P99 time between tokens under {goals.tbt_s:g} s.")
    with _processes(study, expected_replays=8 * SEARCH_REPLAYS) as processes:
        plain, split = processes.map(FleetSearch(study, load).smallest, (False, True))
    if not question.as_json:
        print_fleets(plain, split)
    _conclude(question, advise(plain, split))
    best = better_fleet(plain, split)
    if best and pod:
        _conclude(question, f"The number of {question.gpu} GPUs is {pod.gpus_for(best.setup.pods)}.")
    return [
        {"roles": roles, "advised": bool(fleet) and fleet is best, "host_ratio": study.setup.host_ratio}
        | _fleet_fields(fleet, pod)
        for roles, fleet in ((False, plain), (True, split))
    ]


def _fleet_fields(fleet: SizedFleet | None, pod: EstimatedPod | None) -> Row:
    if fleet is None:
        return _counts(None, pod)
    names = "prefill_pods", "step_tokens", "prefill_step_tokens"
    return _counts(fleet.setup.pods, pod) | {name: getattr(fleet.setup, name) for name in names} | asdict(fleet.result)


def _counts(pods: int | None, pod: EstimatedPod | None) -> Row:
    if pod is None:
        return {"pods": pods}
    return {"pods": pods, "gpus": pods and pod.gpus_for(pods)}
