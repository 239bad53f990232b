"""The policies that Serve's autoscaler runs for pods and for routers. Serve applies the bounds and the delays."""

from typing import Any

from cluster.config.settings import Role
from cluster.routing.scale import pods_needed, routers_needed


class Policy:
    def __init__(self, queue_s: float, role: Role | None = None) -> None:
        self._queue_s = queue_s
        self._role = role

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        queued, fullness = ((context.aggregated_metrics or {}).get(name, {}) for name in ("queued_s", "fullness"))
        if not fullness:
            return context.target_num_replicas, {}
        demands = [(queued.get(pod, 0), full) for pod, full in fullness.items()]
        return pods_needed(demands, self._queue_s, self._role), {}


def routers_policy(context: Any) -> tuple[int, dict[str, Any]]:
    cpu_shares = (context.aggregated_metrics or {}).get("cpu_share")
    return routers_needed(cpu_shares.values()) if cpu_shares else context.target_num_replicas, {}
