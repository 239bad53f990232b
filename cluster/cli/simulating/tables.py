"""The results of replays, for a terminal."""

from typing import Any

from cluster.admin.advice import HABIT_REMEDIES, MIN_SHARE
from cluster.cli.table import new_console, new_table
from cluster.sim.habits import HabitCosts
from cluster.sim.sizing import SizedFleet
from cluster.sim.study import Study

BAR_CHARACTERS = 20


def print_rows(rows: list[dict[str, Any]]) -> None:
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


def print_sizes(sizes: list[dict[str, Any]], study: Study, gpu: str | None) -> None:
    pod_tokens = study.setup.pages * study.setup.page_tokens
    pod_gib = study.setup.pages * study.setup.page_mib / 1024
    more = [f"{gpu} GPUs", "Host GiB for each pod"] if gpu else []
    goal = f"Pods for a P90 TTFT under {study.goals.ttft_s:g} s"
    table = new_table(("Host memory", goal, "Its tokens in all", *more), 1)
    for each in sizes:
        ratio = each["host_ratio"]
        pods = each["pods"]
        cells = [str(pods), f"{ratio * pods * pod_tokens:,}"] if pods else ["no number"]
        if pods and gpu:
            cells += [str(each["gpus"]), f"{ratio * pod_gib:,.0f}"]
        table.add_row(f"{ratio}x the devices'", *cells)
    new_console().print(table)


def print_fleets(plain: SizedFleet | None, split: SizedFleet | None) -> None:
    table = new_table(("Fleet", "Pods", "Prefill pods", "Step tokens", "Hit rate", "P90 TTFT", "P99 TBT"), 1)
    table.add_row("Without roles", *_fleet_cells(plain))
    table.add_row("With roles", *_fleet_cells(split))
    new_console().print(table)


def habit_advice(costs: HabitCosts) -> list[str]:
    advice = []
    for habit, tokens in costs.tokens.most_common():
        if habit in HABIT_REMEDIES and tokens > MIN_SHARE * costs.new_tokens:
            title, action, setting = HABIT_REMEDIES[habit]
            cost = f"In {costs.requests[habit]:,} requests, it costs up to {tokens / costs.prompt_tokens:.1%}"
            advice.append(f"{title} ({habit}). {cost} of all prompt tokens. {action} {setting or ''}".rstrip())
    return advice


def _fleet_cells(fleet: SizedFleet | None) -> list[str]:
    if fleet is None:
        return ["no number"]
    setup = fleet.setup
    result = fleet.result
    counts = map(str, (setup.pods, setup.prefill_pods, setup.step_tokens))
    return [*counts, f"{result.hit_rate:.1%}", f"{result.ttft_p90_s:.3f} s", f"{result.tbt_p99_s:.3f} s"]
