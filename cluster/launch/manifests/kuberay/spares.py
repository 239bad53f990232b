"""What a rollout may start beside the running pods. It would wait for ever for devices that the fleet lacks."""

from collections import Counter
from collections.abc import Mapping

from cluster.config.devices import devices_per_pod
from cluster.config.nodes import nodes_per_pod
from cluster.config.settings import DeviceName, Group
from cluster.errors import WarmpodError


def with_spare_pods(groups: list[Group], devices: Mapping[DeviceName, int]) -> list[Group]:
    """Sets each group's `spare_pod`. All groups may roll out at once, so no two count on the same free devices."""
    needed = _needed(groups)
    for kind, count in devices.items():
        if needed[kind] > count:
            raise WarmpodError(
                f"fleet.kubernetes.devices: the pods need {needed[kind]} of {kind}, and the fleet has {count}. "
                "That counts `max_pods`, and each `spare_pod: true`."
            )
    settled = []
    for group in groups:
        assert group.device
        spare_pod = group.spare_pod
        if spare_pod is None:
            spare_pod = needed[group.device] + _devices(group) <= devices.get(group.device, 0)
            if spare_pod:
                needed[group.device] += _devices(group)
        settled.append(group.model_copy(update={"spare_pod": spare_pod}))
    return settled


def second_cluster_fits(groups: list[Group], devices: Mapping[DeviceName, int]) -> bool:
    """KubeRay's upgrade starts each group's least pods anew, while the old cluster may be at its largest."""
    needed: Counter[DeviceName] = Counter()
    for group in groups:
        assert group.device
        needed[group.device] += (group.pod_limit + group.min_pods) * _devices(group)
    return all(count <= devices.get(kind, 0) for kind, count in needed.items())


def min_workers(group: Group) -> int:
    return group.min_pods * nodes_per_pod(group.flags)


def max_workers(group: Group) -> int:
    return _pod_limit(group) * nodes_per_pod(group.flags)


def _pod_limit(group: Group) -> int:
    return group.pod_limit + 1 if group.spare_pod else group.pod_limit


def _needed(groups: list[Group]) -> Counter[DeviceName]:
    needed: Counter[DeviceName] = Counter()
    for group in groups:
        assert group.device
        needed[group.device] += _pod_limit(group) * _devices(group)
    return needed


def _devices(group: Group) -> int:
    return nodes_per_pod(group.flags) if group.device == "cpu" else devices_per_pod(group.flags)
