"""The instances that a fleet is sure to have. Routers keep to that number, so that none makes Ray start an instance."""

from math import ceil

from cluster.config.devices import devices_per_node
from cluster.config.nodes import nodes_per_pod
from cluster.config.settings import Config, Group
from cluster.launch.aws.instances import InstanceType

MAX_GPUS = 8  # of an instance whose family we do not know


def min_instances(config: Config) -> int:
    """With the head."""
    return 1 + sum(_min_workers(group, config.pods_per_gpu) for group in config.groups)


def _min_workers(group: Group, pods_per_gpu: int) -> int:
    pods_per_worker = pods_per_gpu
    if group.device != "cpu":
        gpus = InstanceType.parse(group.instance_type).gpus if group.instance_type else None
        pods_per_worker *= max((gpus or MAX_GPUS) // devices_per_node(group.flags), 1)
    return ceil(group.min_pods * nodes_per_pod(group.flags) / pods_per_worker)
