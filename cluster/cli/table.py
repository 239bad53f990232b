"""The per-pod table."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

COLUMNS = ("Pod", "State", "In flight", "HBM hit rate", "hit/query", "External hit rate", "hit/query")
PIPE_WIDTH = 200  # a file or a pipe gets whole rows


def new_table(columns: Sequence[str], text_columns: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(columns):
        table.add_column(name, justify="left" if index < text_columns else "right", overflow="fold")
    return table


def new_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console


def print_status(status: dict[str, Any]) -> None:
    table = new_table(COLUMNS, text_columns=2)
    for pod in status["pods"]:
        table.add_row(Text(pod["id"]), pod["state"], str(pod["in_flight"]), *_rates(pod))
    table.add_row("total", status["state"], "", *_rates(status["totals"]), style="bold")
    console = new_console()
    console.print(table)
    if store := status.get("store"):
        console.print(f"Shared store: {store['used_bytes'] / 2**20:,.0f} of {store['budget_bytes'] / 2**20:,.0f} MiB")
    for members in status.get("restore_groups", ()):
        alone = f"{members[0]} restores from no other pod"
        console.print(alone if len(members) == 1 else f"Restore from each other: {', '.join(members)}", soft_wrap=True)
    if faults := {name: count for name, count in status["totals"].get("pool_faults", {}).items() if count}:
        console.print(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in faults.items()), style="yellow")
    for problem in status["problems"]:
        console.print(problem, style="yellow", soft_wrap=True)


def _rates(figures: dict[str, Any]) -> list[str]:
    cells = []
    for tier in ("hbm", "external"):
        hit, query = figures[tier]["hit_tokens"], figures[tier]["query_tokens"]
        cells += [f"{hit / query if query else 0:.2%}", f"{hit}/{query}"]
    return cells
