"""How many pods and routers a load needs."""

from collections.abc import Iterable
from math import ceil

from cluster.config.settings import Role

FULL = 0.9  # of a pod's sequence slots, or of its cache in the hands of running requests
ROUTERS_CPU_SHARE = 0.6  # of a core; beyond it, requests begin to wait for each other


def pods_needed(demands: Iterable[tuple[float, float]], queue_s: float, role: Role | None = None) -> int:
    """Each pod gives the seconds of uncached prefill that wait there, and how full it is.

    Hits count for nothing, so a busy pod that serves from its cache asks for no company.
    """
    if role == "prefill":
        return ceil(sum(queued_s / queue_s for queued_s, _ in demands))
    if role == "decode":
        return ceil(sum(fullness / FULL for _, fullness in demands))
    return ceil(sum(max(queued_s / queue_s, fullness / FULL) for queued_s, fullness in demands))


def routers_needed(cpu_shares: Iterable[float]) -> int:
    return ceil(sum(cpu_shares) / ROUTERS_CPU_SHARE)
