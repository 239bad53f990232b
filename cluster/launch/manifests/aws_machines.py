"""The machines of a `ray up` file for AWS. Rendering asks AWS nothing, so it needs no credentials."""

import json
import subprocess
from math import ceil
from pathlib import Path
from typing import Any

from cluster.config.devices import devices_per_node
from cluster.config.nodes import nodes_per_pod
from cluster.config.settings import Aws, Config, Group
from cluster.errors import WarmpodError
from cluster.launch.aws.head_node import endpoint_rules
from cluster.launch.aws.instances import IMAGES, ROOT_DEVICE, WITHOUT_DRIVER, WITHOUT_KERNELS, InstanceType
from cluster.launch.manifests import common
from cluster.launch.redis_server import APT_LOCK_S

HEAD = "warmpod.head"  # a group's name has no dot
# Ubuntu's image has rsync but no pip. Triton compiles against Python's headers, and vLLM and NIXL load the rest.
SYSTEM_PACKAGES = ["python3-pip", "python3-dev", "gcc", "libibverbs1", "libnuma1"]


def machines(config: Config, aws: Aws) -> tuple[Config, dict[str, Any]]:
    """Also returns the config with each group tied to its own instances."""
    login = {"UserData": _authorize(config.fleet.ssh_key)} if config.fleet.ssh_key else {}

    def node_config(instance_type: str, with_driver: bool) -> dict[str, Any]:
        image = IMAGES[InstanceType.parse(instance_type).is_arm, with_driver]
        volume = {"VolumeSize": aws.disk_gb, "VolumeType": "gp3", "DeleteOnTermination": True}
        disks = [{"DeviceName": ROOT_DEVICE, "Ebs": volume}]
        return {
            "InstanceType": instance_type,
            "ImageId": aws.ami or image.reference,
            "BlockDeviceMappings": disks,
        } | login

    groups = []
    types: dict[str, Any] = {
        HEAD: {"node_config": node_config(aws.head_type, with_driver=False), "resources": {}, "max_workers": 0}
    }
    for given in map(common.with_device, config.groups):
        if not given.instance_type:
            raise WarmpodError(f"On AWS, the pods `{given.name}` need an `instance_type`")
        if reason := _why_unfit(config, aws, given, InstanceType.parse(given.instance_type)):
            raise WarmpodError(f"The pods `{given.name}` cannot run on {given.instance_type}: {reason}")
        group, declared = common.on_own_nodes(config, given)
        groups.append(group)
        # Ray's autoscaler starts as many as the waiting pods need, which depends on the type's devices.
        pod_limit = ceil(group.pod_limit / config.pods_per_gpu) + bool(group.spare_pod)
        types[group.name] = {
            "node_config": node_config(given.instance_type, with_driver=group.device == "cuda"),
            "resources": _custom_resources(given, max(declared.values()) * config.pods_per_gpu) | declared,
            "max_workers": pod_limit * nodes_per_pod(group.flags),
        }
    # It is named even with no rule of ours, since Ray replaces every node whose group changes.
    security_group = {
        "GroupName": f"warmpod-{config.name}",
        "IpPermissions": endpoint_rules(aws.allow_cidr, config.port),
    }
    max_workers = sum(each["max_workers"] for each in types.values())
    return config.with_groups(groups), {
        "provider": {
            "type": "aws",
            "region": aws.region,
            "cache_stopped_nodes": False,
            "security_group": security_group,
        },
        "head_node_type": HEAD,
        "available_node_types": types,
        "max_workers": max_workers,
        "upscaling_speed": max_workers,  # by default Ray starts five, and then doubles them as they finish their set-up
    }


def first_commands(config: Config) -> list[str]:
    """What our images need before setup.sh."""
    packages = " ".join(SYSTEM_PACKAGES + (["podman"] if any(group.image for group in config.groups) else []))
    apt = f"sudo DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout={APT_LOCK_S}"
    return [
        "cloud-init status --wait || true",  # ssh answers before apt's sources are written
        f"dpkg -s {packages} >/dev/null 2>&1 || {{ {apt} update; {apt} install -y {packages}; }}",
        "if command -v nvidia-smi; then nvidia-smi -L; fi",  # it makes the device files by which a node finds its GPUs
    ]


def _why_unfit(config: Config, aws: Aws, group: Group, instance: InstanceType) -> str | None:
    if group.device not in ("cpu", "cuda"):
        return f"AWS has no instance that vLLM supports as a {group.device} device"
    if aws.ami and instance.is_arm != InstanceType.parse(aws.head_type).is_arm:
        return f"the head's {aws.head_type} has another kind of processor, and both would start from fleet.aws.ami"
    if group.device == "cpu":
        return "it has GPUs, and CPU pods keep off such nodes" if instance.has_nvidia_gpu else None
    if not instance.has_nvidia_gpu:
        return "it has no NVIDIA GPU. Choose another type, or set `device: cpu`"
    if instance.family in WITHOUT_KERNELS and not (group.image or config.fleet.python):
        return WITHOUT_KERNELS[instance.family]
    if instance.family in WITHOUT_DRIVER and not aws.ami:
        return WITHOUT_DRIVER[instance.family]
    if instance.gpus and instance.gpus < (needed := devices_per_node(group.flags)):
        return f"each needs {needed} GPUs, and it has {instance.gpus}. With --nnodes, a pod can span several instances"
    return None


def _custom_resources(group: Group, node_pods: int) -> dict[str, int]:
    """Nothing else could declare them on these nodes. Ray finds a GPU's type by itself."""
    asked = {name: amount for name, amount in group.resources.items() if not name.startswith("accelerator_type:")}
    return {name: ceil(amount * node_pods) for name, amount in asked.items()}


def _authorize(private_key: str) -> str:
    """Given a key's file, Ray makes no key pair, and wants an instance to learn the key some other way."""
    command = ["ssh-keygen", "-y", "-P", "", "-f", str(Path(private_key).expanduser())]
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise WarmpodError(f"fleet.ssh_key: reading it needs ssh-keygen: {error}") from error
    if done.returncode:
        raise WarmpodError(f"fleet.ssh_key: give a private key that has no passphrase. {done.stderr.strip()}")
    return f"#cloud-config\nssh_authorized_keys: {json.dumps([done.stdout.strip()])}\n"
