"""What a cluster lacks, and whether an operator meant it to."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import mean

from cluster.index.event_log import ClusterEvent

# After this long, a planned change that has not ended counts as a fault.
PLANNED_PODS_S = 1800
PLANNED_ROUTERS_S = 180
SATURATED_SHARE = 0.85  # of a core, which is about all that a router can use


@dataclass
class Shortage:
    message: str
    planned: bool


def pods_are_changing(group: str, events: Iterable[ClusterEvent], is_draining: bool) -> bool:
    """Whether a drain, a rollout or a new number explains what a group lacks. `events` begin with the newest."""
    replacements = 0
    is_planned = is_draining
    for event in events:
        if time.time() - event.at > PLANNED_PODS_S:
            break
        if event.group != group:
            continue
        if event.kind == "ready":
            replacements += 1
        elif event.kind in ("drained", "scaled"):
            is_planned = True
        elif event.kind in ("died", "lost"):
            if not replacements:
                return False
            replacements -= 1
    return is_planned


def routers_are_changing(events: Iterable[ClusterEvent]) -> bool:
    return any(each.kind == "router_stopped" and time.time() - each.at < PLANNED_ROUTERS_S for each in events)


def routers_bottleneck(cpu_shares: list[float], router_limit: int) -> list[str]:
    if not cpu_shares or (share := mean(cpu_shares)) < SATURATED_SHARE:
        return []
    remedy = "More are being added" if len(cpu_shares) < router_limit else "Raise `max_routers` to allow more"
    return [f"The routers are the bottleneck: each of the {len(cpu_shares)} uses {share:.0%} of a core. {remedy}."]
