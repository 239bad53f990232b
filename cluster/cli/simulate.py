"""`warmpod simulate`."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, fields
from itertools import repeat
from math import inf, isfinite
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cluster.cli.table import new_console, new_table
from cluster.errors import WarmpodError, say
from cluster.sim import plot as plotting
from cluster.sim.arrivals import ARRIVING_S, MAX_PAUSE_S
from cluster.sim.policies import NAMED, POLICIES
from cluster.sim.replay import P90_GOAL_S, check_fit, check_roles_can_restore
from cluster.sim.setup import Setup
from cluster.sim.sizing import FleetSearch, SizedFleet, advise, better_fleet
from cluster.sim.study import Study
from cluster.sim.traces import read_trace

HOST_RATIOS = (0, 1, 4, 16)
BAR_CHARACTERS = 20


def simulate(
    context: typer.Context,
    trace: Annotated[Path, Argument(help="A Mooncake or recorded trace, an agent's conversation, or a folder.")],
    pods: Annotated[int, Option(min=1)] = Setup.pods,
    prefill_pods: Annotated[int, Option(min=0, help="Of --pods. The others then decode.")] = Setup.prefill_pods,
    rate: Annotated[float | None, Option(min=1e-6, help="Requests a second. Default: the trace's own.")] = None,
    policy: Annotated[list[str] | None, Option(help="Replay only this one; may be repeated.")] = None,
    capacity: Annotated[bool, Option("--capacity", help="Also find each policy's highest rate.")] = False,
    size: Annotated[bool, Option("--size", help="Find how many pods, with how much memory, the rate needs.")] = False,
    tbt_goal_s: Annotated[
        float | None, Option(help="For the P99 time between tokens. With it, --size says whether to use roles.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Also draw the table in this SVG file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    pages: Annotated[int, Option(min=1, help="In each pod's device cache.")] = Setup.pages,
    page_tokens: Annotated[int, Option(min=1)] = Setup.page_tokens,
    mamba_groups: Annotated[int, Option(min=0, help="For each of attention; 0 for no Mamba.")] = Setup.mamba_groups,
    host_ratio: Annotated[float, Option(min=0, help="Memory behind the devices, over theirs.")] = Setup.host_ratio,
    prefill_tokens_per_s: Annotated[float, Option(min=1)] = Setup.prefill_tokens_per_s,
    step_s: Annotated[float, Option(min=1e-6)] = Setup.step_s,
    request_step_s: Annotated[float, Option(min=0, help="Added to a step by each request.")] = Setup.request_step_s,
    page_mib: Annotated[float, Option(min=1e-6, help="The size of a page.")] = Setup.page_mib,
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
    if size and prefill_pods:
        raise WarmpodError("--size finds the number of prefill pods itself. Give it --tbt-goal-s, not --prefill-pods")
    if tbt_goal_s is not None:
        _check_goal(tbt_goal_s, setup, searches=size or capacity)
    if prefill_pods or (size and tbt_goal_s):
        check_roles_can_restore(setup)
    study = Study(read_trace(trace), setup, tbt_goal_s or inf)
    check_fit(
        [request for session in study.trace.sessions for request in session], study.setup, study.trace.unit_tokens
    )
    unknown = set(policy or ()) - NAMED.keys()
    if unknown:
        raise WarmpodError(f"No policy is named {min(unknown)}. There are: {', '.join(NAMED)}")
    policies = [each for each in POLICIES if not policy or each.name in policy]
    rate = rate or study.usual_rate
    title = f"Simulated: {rate:.3g} requests/s" + ("" if size else f" on {pods} pods")
    say(f"{title}. Requests arrive on time, however slow the answers before them.")
    if not study.trace.timed:
        say(f"Conversations start at random for {ARRIVING_S} s, share nothing, and pause for up to {MAX_PAUSE_S} s.")
    if prefill_pods:
        with_roles = " and ".join(each.name for each in POLICIES if each.peers)
        say(f"For {with_roles}, {prefill_pods} of the pods only prefill. Other policies have no roles.")
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), len(POLICIES))) as processes:
        if size and tbt_goal_s:
            plain, split = processes.map(FleetSearch(study, rate).smallest, (False, True))
            return _print_advice(plain, split, study, as_json)
        if size:
            needed = zip(HOST_RATIOS, processes.map(study.pods_needed, HOST_RATIOS, repeat(rate)), strict=True)
            sizes = [{"host_ratio": ratio, "pods": count} for ratio, count in needed]
            return print(json.dumps(sizes, indent=2)) if as_json else _print_sizes(sizes, pages * page_tokens)
        rows = list(map(asdict, processes.map(study.measure, policies, repeat(rate))))
        if capacity:
            for row, most in zip(rows, processes.map(study.capacity, policies, repeat(rate)), strict=True):
                row["capacity_per_s"] = most
    print(json.dumps(rows, indent=2)) if as_json else _print_rows(rows)
    try:
        if plot:
            plot.write_text(plotting.draw(rows, title))
    except OSError as error:
        raise WarmpodError(f"Cannot write {plot}: {error.strerror}") from error


def _check_goal(tbt_goal_s: float, setup: Setup, searches: bool) -> None:
    if not searches:
        raise WarmpodError("--tbt-goal-s needs --size or --capacity")
    if not isfinite(tbt_goal_s):
        raise WarmpodError("--tbt-goal-s must be a finite number")
    if tbt_goal_s <= (min_s := setup.step_s + setup.request_step_s):
        raise WarmpodError(f"--tbt-goal-s must be above {min_s:g}, which a step takes with one request")


def _print_rows(rows: list[dict[str, Any]]) -> None:
    split = ["Split"] if any(row["split_requests"] for row in rows) else []
    more = ["Capacity"] if "capacity_per_s" in rows[0] else []
    columns = "Policy", "", "Hit rate", "Restored", "Mean TTFT", "P90", "P99", "Mean TBT", "P99 TBT", *split, *more
    table = new_table(columns, text_columns=2)
    for row in rows:
        shares = (f"{share:.1%}" for share in (row["hit_rate"], row["restored_tokens"] / row["prompt_tokens"]))
        times = (f"{row[f'ttft_{name}_s']:.3f} s" for name in ("mean", "p90", "p99"))
        bar = "#" * round(BAR_CHARACTERS * row["hit_rate"])
        cells = [row["policy"], bar, *shares, *times, f"{row['tbt_mean_s']:.3f} s", f"{row['tbt_p99_s']:.3f} s"]
        if split:
            cells.append(f"{row['split_requests'] / row['requests']:.1%}")
        if more:
            cells.append(f"{row['capacity_per_s']:.3g}/s")
        table.add_row(*cells)
    new_console().print(table)


def _print_sizes(sizes: list[dict[str, Any]], pod_tokens: int) -> None:
    table = new_table(("Host memory", f"Pods for a P90 TTFT under {P90_GOAL_S:g} s", "Its tokens in all"), 1)
    for each in sizes:
        ratio = each["host_ratio"]
        pods = each["pods"]
        table.add_row(
            f"{ratio}x the devices'", str(pods or "no number"), f"{ratio * pods * pod_tokens:,}" if pods else ""
        )
    new_console().print(table)


def _print_advice(plain: SizedFleet | None, split: SizedFleet | None, study: Study, as_json: bool) -> None:
    say(f"The goals are a P90 TTFT under {P90_GOAL_S:g} s, and a P99 time between tokens under {study.tbt_goal_s:g} s.")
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
