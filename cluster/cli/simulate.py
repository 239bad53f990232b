"""`warmpod simulate`."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, fields
from functools import partial
from itertools import repeat
from math import inf, isfinite
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cluster.cli.progress import replay_progress
from cluster.cli.table import new_console, new_table
from cluster.errors import WarmpodError, say
from cluster.sim import plot as plotting
from cluster.sim.agents import JOINING_S, MEASURED_S
from cluster.sim.arrivals import ARRIVING_S, MAX_PAUSE_S
from cluster.sim.policies import NAMED, POLICIES, RoutingPolicy
from cluster.sim.replay import check_fit, check_roles_can_restore
from cluster.sim.results import Goals
from cluster.sim.setup import Setup
from cluster.sim.sizing import FleetSearch, SizedFleet, advise, better_fleet
from cluster.sim.study import Study
from cluster.sim.traces import read_trace

HOST_RATIOS = (0, 1, 4, 16)
BAR_CHARACTERS = 20
SEARCH_REPLAYS = 6  # that a search usually takes
MAX_SESSIONS = 100_000

app = typer.Typer()


@app.command()
def simulate(
    context: typer.Context,
    trace: Annotated[Path, Argument(help="A Mooncake or recorded trace, an agent's conversation, or a folder.")],
    pods: Annotated[int, Option(min=1)] = Setup.pods,
    prefill_pods: Annotated[int, Option(min=0, help="Of --pods. The others then decode.")] = Setup.prefill_pods,
    rate: Annotated[float | None, Option(min=1e-6, help="Requests a second. Default: the trace's own.")] = None,
    sessions: Annotated[
        int | None, Option(min=1, max=MAX_SESSIONS, help="A closed loop of so many agents, in place of --rate.")
    ] = None,
    policy: Annotated[list[str] | None, Option(help="Replay only this one; may be repeated.")] = None,
    capacity: Annotated[bool, Option("--capacity", help="Also find each policy's highest load.")] = False,
    size: Annotated[bool, Option("--size", help="Find how many pods, with how much memory, the load needs.")] = False,
    ttft_goal_s: Annotated[float, Option(min=1e-6, help="For the P90 time to the first token.")] = Goals.ttft_s,
    tbt_goal_s: Annotated[
        float | None, Option(help="For the P99 time between tokens. With it, --size says whether to use roles.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Also draw the table in this SVG file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    pages: Annotated[int, Option(min=1, help="In each pod's device cache.")] = Setup.pages,
    page_tokens: Annotated[int, Option(min=1)] = Setup.page_tokens,
    mamba_groups: Annotated[int, Option(min=0, help="For each of attention; 0 for no Mamba.")] = Setup.mamba_groups,
    host_ratio: Annotated[float, Option(min=0, help="Memory behind the devices, over theirs.")] = Setup.host_ratio,
    disk_ratio: Annotated[float, Option(min=0, help="Disk over device, for +disk policies.")] = Setup.disk_ratio,
    prefill_tokens_per_s: Annotated[float, Option(min=1, help="At a prompt's start.")] = Setup.prefill_tokens_per_s,
    doubling_tokens: Annotated[
        int, Option(min=1, help="The context at which a token takes twice as long to compute.")
    ] = Setup.doubling_tokens,
    step_s: Annotated[float, Option(min=1e-6)] = Setup.step_s,
    request_step_s: Annotated[float, Option(min=0, help="Added to a step by each request.")] = Setup.request_step_s,
    page_mib: Annotated[float, Option(min=1e-6, help="The size of a page.")] = Setup.page_mib,
    device_gbit_per_s: Annotated[
        float, Option(min=1e-3, help="At which a step reads its answers' pages.")
    ] = Setup.device_gbit_per_s,
    disk_gbit_per_s: Annotated[float, Option(min=1e-3, help="Of each pod's disk.")] = Setup.disk_gbit_per_s,
    bus_gbit_per_s: Annotated[float, Option(min=1e-3, help="From host memory to the device.")] = Setup.bus_gbit_per_s,
    link_gbit_per_s: Annotated[float, Option(min=1e-3, help="Of each pod, each way.")] = Setup.link_gbit_per_s,
    store_gbit_per_s: Annotated[float | None, Option(min=1e-3, help="In all. Default: a link for each pod.")] = None,
    restore_speedup: Annotated[
        float | None, Option(min=1e-3, help="Over prefill, in place of the speeds of the bus and the links.")
    ] = None,
    step_tokens: Annotated[int, Option(min=1, help="The most that one step computes.")] = Setup.step_tokens,
    prefill_step_tokens: Annotated[int | None, Option(min=1, help="On prefill pods. Default: --step-tokens.")] = None,
    split_tokens: Annotated[int, Option(min=1, help="The least to compute on a prefill pod.")] = Setup.split_tokens,
    slots: Annotated[int, Option(min=1, help="Running requests on each pod.")] = Setup.slots,
    seed: int = Setup.seed,
) -> None:
    """Replay a trace through warmpod's routing and through baselines, on modelled engines."""
    setup = Setup(**{each.name: context.params[each.name] for each in fields(Setup)})
    if sessions and rate:
        raise WarmpodError("Give --sessions or --rate, not both: in a closed loop, the answers set the rate")
    if not isfinite(ttft_goal_s):
        raise WarmpodError("--ttft-goal-s must be a finite number")
    if size and prefill_pods:
        raise WarmpodError("--size finds the number of prefill pods itself. Give it --tbt-goal-s, not --prefill-pods")
    if tbt_goal_s is not None:
        _check_goal(tbt_goal_s, setup, searches=size or capacity)
    if prefill_pods or (size and tbt_goal_s):
        check_roles_can_restore(setup)
    study = Study(read_trace(trace), setup, Goals(ttft_goal_s, tbt_goal_s or inf), closed_loop=bool(sessions))
    check_fit(
        [request for session in study.trace.sessions for request in session], study.setup, study.trace.unit_tokens
    )
    unknown = set(policy or ()) - NAMED.keys()
    if unknown:
        raise WarmpodError(f"No policy is named {min(unknown)}. There are: {', '.join(NAMED)}")
    policies = [each for each in POLICIES if not policy or each.name in policy]
    load = sessions or rate or study.usual_rate
    offered = f"{sessions} sessions" if sessions else f"{load:.3g} requests/s"
    title = f"Simulated: {offered}" + ("" if size else f" on {pods} pods")
    _say_assumptions(title, study)
    if size and tbt_goal_s:
        with _processes(study, expected_replays=8 * SEARCH_REPLAYS) as processes:
            plain, split = processes.map(FleetSearch(study, load).smallest, (False, True))
        return _print_advice(plain, split, study, as_json)
    if size:
        with _processes(study, len(HOST_RATIOS) * SEARCH_REPLAYS) as processes:
            needed = list(processes.map(study.pods_needed, HOST_RATIOS, repeat(load)))
        sizes = [{"host_ratio": ratio, "pods": count} for ratio, count in zip(HOST_RATIOS, needed, strict=True)]
        return print(json.dumps(sizes, indent=2)) if as_json else _print_sizes(sizes, study)
    with _processes(study, len(policies) * (SEARCH_REPLAYS if capacity else 1)) as processes:
        rows = list(processes.map(partial(_row, study, load, capacity), policies))
    print(json.dumps(rows, indent=2)) if as_json else _print_rows(rows)
    try:
        if plot:
            plot.write_text(plotting.draw(rows, title))
    except OSError as error:
        raise WarmpodError(f"Cannot write {plot}: {error.strerror}") from error


@contextmanager
def _processes(study: Study, expected_replays: int) -> Iterator[ProcessPoolExecutor]:
    with (
        replay_progress(expected_replays) as study.replays,
        ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), len(POLICIES))) as processes,
    ):
        yield processes


def _row(study: Study, load: float, with_capacity: bool, policy: RoutingPolicy) -> dict[str, Any]:
    row = asdict(study.measure(policy, load))
    if with_capacity and study.closed_loop:
        row["capacity_sessions"] = int(study.capacity(policy, load))
    elif with_capacity:
        row["capacity_per_s"] = study.capacity(policy, load)
    return row


def _say_assumptions(title: str, study: Study) -> None:
    if study.closed_loop:
        say(f"{title}. Each agent sends a turn its recorded pause after the answer before.")
        say(f"Agents join for {JOINING_S // 60} minutes, and the next {MEASURED_S // 60} are measured.")
    else:
        say(f"{title}. Requests arrive on time, however slow the answers before them.")
    if not (study.closed_loop or study.trace.timed):
        say(f"Conversations start at random for {ARRIVING_S} s, share nothing, and pause for up to {MAX_PAUSE_S} s.")
    if prefill_pods := study.setup.prefill_pods:
        with_roles = ", ".join(each.name for each in POLICIES if each.peers)
        say(f"For {with_roles}, {prefill_pods} of the pods only prefill. Other policies have no roles.")


def _check_goal(tbt_goal_s: float, setup: Setup, searches: bool) -> None:
    if not searches:
        raise WarmpodError("--tbt-goal-s needs --size or --capacity")
    if not isfinite(tbt_goal_s):
        raise WarmpodError("--tbt-goal-s must be a finite number")
    if tbt_goal_s <= (min_s := setup.step_s + setup.request_step_s):
        raise WarmpodError(f"--tbt-goal-s must be above {min_s:g}, which a step takes with one request")


def _print_rows(rows: list[dict[str, Any]]) -> None:
    split = ["Split"] if any(row["split_requests"] for row in rows) else []
    more = ["Capacity"] if rows[0].keys() & {"capacity_per_s", "capacity_sessions"} else []
    times = "Mean TTFT", "P90", "P99", "Mean TBT", "P99 TBT"
    columns = "Policy", "", "Hit rate", "Restored", "Turns/s", *times, *split, *more
    table = new_table(columns, text_columns=2)
    for row in rows:
        shares = (f"{share:.1%}" for share in (row["hit_rate"], row["restored_tokens"] / row["prompt_tokens"]))
        waits = (f"{row[f'ttft_{name}_s']:.3f} s" for name in ("mean", "p90", "p99"))
        bar = "#" * round(BAR_CHARACTERS * row["hit_rate"])
        cells = [row["policy"], bar, *shares, f"{row['turns_per_s']:.3g}", *waits]
        cells += [f"{row['tbt_mean_s']:.3f} s", f"{row['tbt_p99_s']:.3f} s"]
        if split:
            cells.append(f"{row['split_requests'] / row['requests']:.1%}")
        if "capacity_sessions" in row:
            cells.append(f"{row['capacity_sessions']} sessions")
        elif more:
            cells.append(f"{row['capacity_per_s']:.3g}/s")
        table.add_row(*cells)
    new_console().print(table)


def _print_sizes(sizes: list[dict[str, Any]], study: Study) -> None:
    pod_tokens = study.setup.pages * study.setup.page_tokens
    table = new_table(("Host memory", f"Pods for a P90 TTFT under {study.goals.ttft_s:g} s", "Its tokens in all"), 1)
    for each in sizes:
        ratio = each["host_ratio"]
        pods = each["pods"]
        table.add_row(
            f"{ratio}x the devices'", str(pods or "no number"), f"{ratio * pods * pod_tokens:,}" if pods else ""
        )
    new_console().print(table)


def _print_advice(plain: SizedFleet | None, split: SizedFleet | None, study: Study, as_json: bool) -> None:
    goals = study.goals
    say(f"The goals are a P90 TTFT under {goals.ttft_s:g} s, and a P99 time between tokens under {goals.tbt_s:g} s.")
    if as_json:
        best = better_fleet(plain, split)
        rows = [
            {"roles": roles, "advised": bool(fleet) and fleet is best, "host_ratio": study.setup.host_ratio}
            | _fleet_fields(fleet)
            for roles, fleet in ((False, plain), (True, split))
        ]
        print(json.dumps(rows, indent=2))
        return say(advise(plain, split))
    table = new_table(("Fleet", "Pods", "Prefill pods", "Step tokens", "Hit rate", "P90 TTFT", "P99 TBT"), 1)
    table.add_row("Without roles", *_fleet_cells(plain))
    table.add_row("With roles", *_fleet_cells(split))
    new_console().print(table)
    print(advise(plain, split))


def _fleet_fields(fleet: SizedFleet | None) -> dict[str, Any]:
    if fleet is None:
        return {"pods": None}
    names = "pods", "prefill_pods", "step_tokens", "prefill_step_tokens"
    return {name: getattr(fleet.setup, name) for name in names} | asdict(fleet.result)


def _fleet_cells(fleet: SizedFleet | None) -> list[str]:
    if fleet is None:
        return ["no number"]
    setup = fleet.setup
    result = fleet.result
    counts = map(str, (setup.pods, setup.prefill_pods, setup.step_tokens))
    return [*counts, f"{result.hit_rate:.1%}", f"{result.ttft_p90_s:.3f} s", f"{result.tbt_p99_s:.3f} s"]
