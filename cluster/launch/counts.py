"""Gives each group its device and its number of pods, from the devices that were found."""

from collections import Counter
from collections.abc import Mapping
from math import ceil

from cluster.config.devices import data_parallel_size, device_of, devices_per_pod, profile
from cluster.config.flags import flag_names
from cluster.config.nodes import NODES_FLAG, nodes_per_pod
from cluster.config.settings import Config, DeviceName, Group
from cluster.errors import WarmpodError


def choose_devices(config: Config, found: Mapping[DeviceName, object]) -> Config:
    """A group that names no device takes the accelerators. With several kinds it becomes one group for each."""
    kinds = sorted(found.keys() - {"cpu"}) or ["cpu"]
    groups = []
    for group in config.groups:
        if not group.device and len(kinds) > 1 and (group.pods or group.max_pods):
            raise WarmpodError(f"The nodes have {' and '.join(kinds)}: give the pods `{group.name}` a `device`")
        for kind in [group.device] if group.device else kinds:
            name = group.name if group.device or len(kinds) == 1 else f"{group.name[:35]}-{kind}"
            groups.append(group.model_copy(update={"device": kind, "name": name}))
            profile(groups[-1])
    return config.with_groups(groups)


def spread_over_nodes(group: Group, node_devices: list[int]) -> Group:
    """A pod that no node can hold gets the fewest nodes that can share it evenly. The operator's own count stands."""
    ranks = devices_per_pod(group.flags)
    if group.device == "cpu" or flag_names(group.flags).intersection(NODES_FLAG):
        return group
    data_parallel = data_parallel_size(group.flags)
    parts = data_parallel if data_parallel > 1 else ranks  # a node holds whole data-parallel ranks
    for nodes in range(1, len(node_devices) + 1):
        if parts % nodes == 0 and _places(node_devices, nodes, ranks // nodes):
            if nodes == 1:
                return group
            return group.model_copy(update={"vllm_flags": [*group.vllm_flags, NODES_FLAG[0], str(nodes)]})
    return group


def _places(node_devices: list[int], nodes: int, devices_each: int) -> int:
    """How many pods fit, when no node may hold two parts of one pod."""
    parts = [count // devices_each for count in node_devices]
    pods = sum(parts) // nodes
    while sum(min(count, pods) for count in parts) < pods * nodes:
        pods -= 1
    return pods


def fit_to_nodes(config: Config, by_node: Mapping[DeviceName, list[int]]) -> tuple[Config, list[str]]:
    """As `count_pods`, given the number of devices on each node."""
    config = config.with_groups(
        spread_over_nodes(group, by_node.get(group.device or "cpu", [])) for group in config.groups
    )
    counted, shortages = count_pods(config, {kind: sum(counts) for kind, counts in by_node.items()})
    groups = counted.groups
    for given, group in zip(config.groups, groups, strict=True):
        profile(group)  # it may refuse the nodes that were chosen
        assert group.device
        if group.device not in by_node or _size(group) == 1:
            continue
        nodes = nodes_per_pod(group.flags)
        devices_each = _size(group) // nodes
        places = _places(by_node[group.device], nodes, devices_each)
        if not (given.pods or given.max_pods):
            group.pods = min(group.min_pods, max(places, 1))
        if given.spare_pod is None and places <= group.pod_limit:
            group.spare_pod = False
        if places < group.min_pods and not shortages:
            shortages.append(
                f"Too few nodes: each of the {group.min_pods} pod(s) `{group.name}` needs {nodes} node(s) with "
                f"{devices_each} device(s), and the nodes have room for {places}"
            )
    return counted.with_groups(groups), shortages


def count_pods(config: Config, found: Mapping[DeviceName, int]) -> tuple[Config, list[str]]:
    """Groups with no count share what the others leave. Also returns a sentence for each kind of device that is short.

    CPU pods have no limit unless `found` has one.
    """
    groups = config.groups
    if config.pods_per_gpu > 1 and any(_size(group) > 1 for group in groups):
        raise WarmpodError("Pods that span several devices cannot share them: leave `pods_per_gpu` at 1")
    limited = [group for group in groups if group.device != "cpu" or "cpu" in found]
    spare = Counter({kind: count * config.pods_per_gpu for kind, count in found.items()})
    for group in limited:
        assert group.device
        spare[group.device] -= group.min_pods * _size(group)
    shortages = [
        f"Too few devices: the pods need {found.get(kind, 0) + ceil(-spare[kind] / config.pods_per_gpu)} "
        f"{device_of(group).resource or 'CPU node'}(s), and {found.get(kind, 0)} were found ({kind})"
        for kind, group in {group.device: group for group in limited}.items()
        if kind and spare[kind] < 0
    ]
    growing = [group for group in limited if not (group.pods or group.max_pods)]
    while growing := [group for group in growing if group.device and spare[group.device] >= _size(group)]:
        group = min(growing, key=lambda group: group.min_pods)
        assert group.device
        group.pods = group.min_pods + 1
        spare[group.device] -= _size(group)
    for group in limited:
        assert group.device
        # Serve would wait for ever for a spare pod's devices.
        room = spare[group.device] - (group.pod_limit - group.min_pods) * _size(group) >= _size(group)
        group.spare_pod = room if group.spare_pod is None else group.spare_pod
    return config.with_groups(group.model_copy(update={"pods": group.min_pods}) for group in groups), shortages


def _size(group: Group) -> int:
    return devices_per_pod(group.flags) if group.device != "cpu" else nodes_per_pod(group.flags)
