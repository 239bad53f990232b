"""Status, explanations and a node's diagnosis for a terminal."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from cluster.index.counters import USAGE_FIELDS
from cluster.protocol.tenancy import DEFAULT_TENANT
from cluster.routing.reasons import LABELS

if TYPE_CHECKING:  # it imports the settings, which is slow
    from cluster.launch.doctor.findings import Diagnosis

COLUMNS = ("Pod", "State", "In flight", "HBM hit rate", "hit/query", "External hit rate", "hit/query")
USAGE_COLUMNS = ("Tenant", "Model", "Requests", "Prompt tokens", "Cached", "Output")
SERVICE_COLUMNS = ("Tenant", "Class", "Model", "Requests", "Errors", "429s", "P90 TTFT", "P90 token gap")
PATHS = {"host": "host memory", "peer": "other pods", "store": "the store"}
STATUS_STYLES = {"ok": "green", "warning": "yellow", "failure": "bold red"}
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


def print_findings(diagnosis: "Diagnosis") -> None:
    table = new_table(("Check", "Result", "Detail"), text_columns=3)
    for finding in diagnosis.checks:
        detail = f"{finding.detail}\nFix: {finding.fix}" if finding.fix else finding.detail
        table.add_row(Text(finding.name), Text(finding.status, STATUS_STYLES[finding.status]), Text(detail))
    console = new_console()
    console.print(table)
    console.print(f"This node {'can' if diagnosis.ok else 'cannot'} run a {diagnosis.device} pod.")


def print_status(status: dict[str, Any]) -> None:
    new_console().print(status_view(status))


def status_view(status: dict[str, Any]) -> Group:
    table = new_table(COLUMNS, text_columns=2)
    for pod in status["pods"]:
        table.add_row(Text(pod["id"]), _state(pod), str(pod["in_flight"]), *_rates(pod))
    table.add_row("total", status["state"], "", *_rates(status["totals"]), style="bold")
    lines = _computed(status["totals"]["computed"])
    warnings = []
    if store := status["store"]:
        lines.append(f"Shared store: {store['used_bytes'] / 2**20:,.0f} of {store['budget_bytes'] / 2**20:,.0f} MiB")
    for members in status["restore_groups"]:
        alone = f"{members[0]} restores from no other pod"
        lines.append(alone if len(members) == 1 else f"Restore from each other: {', '.join(members)}")
    lines += _restore_speeds(status["pods"])
    lines += _splits(status)
    lines += _preemptions(status["totals"])
    lines += map(_pin, status["pins"])
    lines += status["notes"]
    lines += map(_advice, status["advice"])
    if faults := {name: count for name, count in status["totals"]["pool_faults"].items() if count}:
        warnings.append(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in faults.items()))
    return Group(
        table,
        *_service(status["service"]),
        *_usage(status["tenants"]),
        *map(Text, lines),
        *(Text(line, "yellow") for line in warnings + status["problems"]),
    )


def print_explanation(answer: dict[str, Any]) -> None:
    table = new_table(("Pod", "Limiting group", "Hit", "On the device", "Queued", "Cost"), 2)
    console = new_console()
    for pod in answer["pods"]:
        tokens = (str(pod[name]) for name in ("hit_tokens", "local_tokens", "queued_tokens"))
        table.add_row(pod["id"], pod["limiting_group"] or "none", *tokens, f"{pod['cost_s']:.3f} s")
    hit = f"{answer['predicted_tokens']} of {answer['prompt_tokens']} tokens hit"
    console.print(f"This looks in {cache_of(answer['tenant'])}.")
    console.print(f"It would go to {answer['pod']} ({answer['reason']}), with {hit}.", table, sep="\n")
    if answer["prefill_pod"]:
        console.print(f"{answer['prefill_pod']} would compute the prompt first.")
    left_out = [f"Context too short: {', '.join(answer['left_out'])}"] if answer["left_out"] else []
    console.print(*_restore(answer), *_computed(answer["computed"]), *left_out, sep="\n")
    if habit := answer["habit"]:
        console.print(f"{habit['title']}. {habit['action']} {habit['setting'] or ''}")


def cache_of(tenant: str | None) -> str:
    if not tenant or tenant == DEFAULT_TENANT:
        return "the default tenant's cache"
    return f"the cache of the tenant {tenant}"


def _advice(advice: dict[str, Any]) -> str:
    tokens = f"{advice['tokens']:,} tokens"
    if any(each["tenant"] != DEFAULT_TENANT for each in advice["tenants"]):
        tokens += ": " + ", ".join(f"{each['tokens']:,} of {each['tenant']}" for each in advice["tenants"])
    return f"{advice['title']} ({tokens}). {advice['action']} {advice['setting'] or ''}"


def _state(pod: dict[str, Any]) -> str:
    if pod["state"] == "starting" and pod["phase"]:
        return f"starting: {pod['phase']}"
    return "cordoned" if pod["cordoned"] and pod["state"] == "ready" else str(pod["state"])


def _usage(tenants: dict[str, Any]) -> list[Text | Table]:
    """A cluster with no tenants gets no table."""
    if not tenants.keys() - {DEFAULT_TENANT}:
        return []
    table = new_table(USAGE_COLUMNS, text_columns=2)
    for name, tenant in tenants.items():
        for model, counts in (tenant["models"] or {"": tenant}).items():
            table.add_row(Text(name), Text(model), *(f"{counts[field]:,}" for field in USAGE_FIELDS))
    return [Text(), table]


def _service(rows: list[dict[str, Any]]) -> list[Text | Table]:
    """A cluster with one tenant, one class and one model gets no table."""
    if len(rows) < 2:
        return []
    table = new_table(SERVICE_COLUMNS, text_columns=3)
    for row in rows:
        names = [Text(row[name]) for name in ("tenant", "class", "model")]
        counts = [f"{row[name]:,}" for name in ("requests", "errors", "refusals")]
        times = [_duration(row[name]["p90"]) for name in ("ttft_s", "token_gap_s")]
        table.add_row(*names, *counts, *times)
    return [Text(), table]


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{1000 * seconds:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _preemptions(totals: dict[str, Any]) -> list[str]:
    if not totals["preemptions"]:
        return []
    return [f"Preemptions: {totals['preemptions']:,}, with {totals['recomputed_tokens']:,} tokens computed again"]


def _pin(pin: dict[str, Any]) -> str:
    pending = f", and on its way to {', '.join(pin['pending'])}" if pin["pending"] else ""
    return f"Pin {pin['id']}: {pin['prompt_tokens']:,} tokens of {pin['tenant']}, on {len(pin['pods'])} pod(s){pending}"


def _restore_speeds(pods: list[dict[str, Any]]) -> list[str]:
    """The median of the pods that have measured each path. The last release's routers give no speeds."""
    measured = [pod["pool"]["restore_tokens_per_s"] for pod in pods if pod["pool"]]
    parts = []
    for path, name in PATHS.items():
        speeds = [each[path] for each in measured if each.get(path)]
        if speeds:
            parts.append(f"{median(speeds):,.0f} from {name}")
    return [f"Restores, in tokens/s: {'; '.join(parts)}"] if parts else []


def _splits(status: dict[str, Any]) -> list[str]:
    lines = []
    for role in ("prefill", "decode"):
        if pods := [pod["id"] for pod in status["pods"] if pod["role"] == role]:
            lines.append(f"{role.capitalize()} pods: {', '.join(pods)}")
    if lines:
        split = status["totals"]["split"]
        lines.append(f"Requests split: {split['requests']:,}, and {split['failed']:,} more whose prefill pod failed")
    return lines


def _restore(answer: dict[str, Any]) -> list[str]:
    """That of the chosen pod, which is listed first."""
    tokens = answer["pods"][0]["restored_tokens"]
    names = PATHS | {"peer": ", ".join(answer["sources"])}
    parts = [f"{count:,} from {names[path]}" for path, count in tokens.items() if count]
    return [f"Restored: {'; '.join(parts)}"] if parts else []


def _computed(tokens: dict[str, int]) -> list[str]:
    parts = [f"{count:,} {LABELS[reason].lower()}" for reason, count in Counter(tokens).most_common() if count]
    return [f"Computed: {'; '.join(parts)}"] if parts else []


def _rates(figures: dict[str, Any]) -> list[str]:
    cells = []
    for tier in ("hbm", "external"):
        hit = figures[tier]["hit_tokens"]
        query = figures[tier]["query_tokens"]
        cells += [f"{hit / query if query else 0:.2%}", f"{hit}/{query}"]
    return cells
