"""What a pod needs from each kind of device, and how a node tells which it has."""

import json
import os
import subprocess
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import psutil

from cluster.config import ascend
from cluster.config.flags import flag_names, flag_value
from cluster.config.nodes import check_nodes, nodes_per_pod
from cluster.config.settings import Config, DeviceName, Group
from cluster.errors import WarmpodError

GIB = 1 << 30
CPU_CACHE_BYTES = 1 * GIB  # vLLM's own default claims 92% of the machine for each engine
SHARED_MEMORY_SHARE = 0.9  # of a device, for all its pods; the rest is for their contexts and staging buffers
SHARED_DEVICE_VARIABLE = "WARMPOD_SHARED_DEVICE"  # set for a pod that must load its model alone
MEMORY_SHARE_FLAG = "--gpu-memory-utilization"
CACHE_BYTES_FLAG = "--kv-cache-memory-bytes"
DEVICE_LABEL = "warmpod/device"  # Ray's resources do not tell a 310P from a 910B, or CUDA from ROCm
CPU_RESOURCE = "warmpod-cpu"  # in a fleet, a node with no accelerator counts as one device
DATA_PARALLEL_FLAG = ("--data-parallel-size", "-dp")
# The factors of `ParallelConfig.world_size_across_dp` (config/parallel.py). Decode context parallelism adds no ranks.
RANK_FLAGS = (
    ("--tensor-parallel-size", "-tp"),
    ("--pipeline-parallel-size", "-pp"),
    ("--prefill-context-parallel-size", "-pcp"),
    DATA_PARALLEL_FLAG,
)


@dataclass(frozen=True)
class Device:
    resource: str | None  # in Ray, which also sets the variable that makes a pod's devices visible
    kubernetes_resource: str | None = None
    container_options: tuple[str, ...] = ()
    host_tier_share: float = 0.4  # of a node's memory, for all its pods


DEVICES: dict[DeviceName, Device] = {
    "cpu": Device(None, host_tier_share=0.15),  # the models and their caches live there too
    "cuda": Device("GPU", "nvidia.com/gpu", ("--device=nvidia.com/gpu=all",)),
    "rocm": Device("GPU", "amd.com/gpu", ("--device=/dev/kfd", "--device=/dev/dri", "--group-add=keep-groups")),
    "910b": Device("NPU", "huawei.com/Ascend910", ascend.CONTAINER_OPTIONS),
    "310p": Device("NPU", "huawei.com/Ascend310P", ascend.CONTAINER_OPTIONS),
}


@dataclass
class Profile:
    flags: list[str]  # the device's defaults, then the operator's flags, which win
    environment: dict[str, str] = field(default_factory=dict)
    fine_unit: bool = True  # a hybrid gets our default `prefix_match_unit`
    notes: list[str] = field(default_factory=list)


def detect(dev: Path = Path("/dev")) -> DeviceName:
    if any(dev.glob("davinci[0-9]*")):
        try:
            chips = subprocess.run(["npu-smi", "info"], capture_output=True, text=True, check=True, timeout=60).stdout
        except (OSError, subprocess.SubprocessError) as error:
            raise WarmpodError(f"This node has Ascend NPUs, but `npu-smi info` does not say which: {error}") from error
        return "310p" if "310P" in chips else "910b"
    if any(dev.glob("nvidia[0-9]*")):
        return "cuda"
    return "rocm" if (dev / "kfd").exists() else "cpu"


def device_of(group: Group) -> Device:
    assert group.device
    return DEVICES[group.device]


def node_share(config: Config, group: Group) -> dict[str, Any]:
    """What a pod takes of each of its nodes, as the options of a Ray actor."""
    options: dict[str, Any] = {"num_cpus": 0}
    resources = dict(group.resources)
    count = devices_per_node(group.flags) / config.pods_per_gpu
    if device_of(group).resource == "GPU":
        options["num_gpus"] = count
    elif resource := device_of(group).resource:
        resources[resource] = count
    return options | ({"resources": resources} if resources else {})


def actor_options(config: Config, group: Group) -> dict[str, Any]:
    if nodes_per_pod(group.flags) > 1:
        return node_share(config, group)  # its placement group chooses the nodes
    return node_share(config, group) | {"label_selector": _label_selector(group)}


def placement_options(config: Config, group: Group) -> dict[str, Any]:
    """Of a Serve deployment. Ray reserves all of a pod's nodes, or none."""
    nodes = nodes_per_pod(group.flags)
    share = node_share(config, group)
    if nodes == 1:
        return {}
    bundle = share.get("resources", {}) | ({"GPU": share["num_gpus"]} if "num_gpus" in share else {})
    return {
        "placement_group_bundles": [bundle or {"CPU": 0.001}] * nodes,  # Ray refuses an empty one
        "placement_group_bundle_label_selector": [_label_selector(group)] * nodes,
        "placement_group_strategy": "STRICT_SPREAD",
    }


def _label_selector(group: Group) -> dict[str, str]:
    """Ruling the other devices out, rather than asking for this one, also admits the nodes that carry no label."""
    others = ",".join(name for name in DEVICES if name != group.device)
    return {DEVICE_LABEL: f"!in({others})"}


def profile(group: Group, node_pods: int = 1, pods_per_gpu: int = 1) -> Profile:
    """Raises if the device refuses one of the group's settings. `node_pods` share a CPU's cores."""
    check_nodes(group, devices_per_pod(group.flags), data_parallel_size(group.flags))
    if group.device == "cpu":
        return _cpu_profile(group, node_pods)
    ranks = devices_per_pod(group.flags) // data_parallel_size(group.flags)
    flags = (["--distributed-executor-backend", "mp"] if ranks > 1 else []) + group.flags
    environment = {}
    if pods_per_gpu > 1 and MEMORY_SHARE_FLAG not in flag_names(flags):  # vLLM's default is all or nearly all
        flags = [MEMORY_SHARE_FLAG, f"{SHARED_MEMORY_SHARE / pods_per_gpu:.3g}", *flags]
    if pods_per_gpu > 1 and CACHE_BYTES_FLAG not in flag_names(flags):
        environment[SHARED_DEVICE_VARIABLE] = "1"
    if group.device != "310p":
        return Profile(flags, environment)
    for reason in ascend.refusals_of_310p(flags, _model_settings(group.model), ranks):
        raise WarmpodError(f"The pods `{group.name}` cannot start on an Ascend 310P, which {reason}")
    notes = ascend.warnings_for_310p(flags)
    return Profile(ascend.flags_for_310p(flags, ranks), environment, fine_unit=False, notes=notes)


def _model_settings(model: str) -> dict[str, Any]:
    """Only a folder's are known before launch."""
    try:
        settings = json.loads(Path(model, "config.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return dict(settings | (settings.get("text_config") or {}))


def _cpu_profile(group: Group, node_pods: int) -> Profile:
    given = flag_names(group.flags)
    defaults = []
    environment: dict[str, str] = {}
    if not given & {"--enforce-eager", "--no-enforce-eager"}:
        defaults += ["--enforce-eager"]  # compiling takes minutes on a CPU, and needs a C++ compiler
    if "--no-enforce-eager" not in given:
        # Even then, the first request for logprobs would compile a function, and stop all others for half a minute.
        environment["TORCH_COMPILE_DISABLE"] = "1"
    if not given & {MEMORY_SHARE_FLAG, CACHE_BYTES_FLAG}:
        defaults += [CACHE_BYTES_FLAG, str(CPU_CACHE_BYTES)]
    if "VLLM_CPU_OMP_THREADS_BIND" in os.environ | group.env:
        return Profile(defaults + group.flags, environment=environment)
    environment |= {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # by default every engine binds its threads to the same cores
        "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // (node_pods * devices_per_node(group.flags)), 1)),
        # A single worker gets a process of its own only to bind threads (platforms/cpu.py), and that costs 1 GB.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    return Profile(defaults + group.flags, environment=environment)


def devices_per_pod(flags: list[str]) -> int:
    return prod(_size(flags, spellings) for spellings in RANK_FLAGS)


def data_parallel_size(flags: list[str]) -> int:
    """The number of a pod's caches. Each has a scheduler, and devices of its own."""
    return _size(flags, DATA_PARALLEL_FLAG)


def _size(flags: list[str], spellings: tuple[str, str]) -> int:
    value = flag_value(flags, *spellings) or "1"
    if not value.isdecimal() or int(value) < 1:
        raise WarmpodError(f"{spellings[0]} must be a positive whole number, not {value}")
    return int(value)


def devices_per_node(flags: list[str]) -> int:
    return max(devices_per_pod(flags) // nodes_per_pod(flags), 1)


def node_memory_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's, or the container's if that is less."""
    limits = (cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")
    texts = [limit.read_text().strip() for limit in limits if limit.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdecimal())])


def host_tier_bytes(config: Config, group: Group, node_resources: dict[str, float], node_pods: int) -> int:
    """For all of the pod's nodes together. Its part of a node's memory is its part of the devices."""
    device = device_of(group)
    node_devices = node_resources.get(device.resource or "")
    part = devices_per_node(group.flags) / config.pods_per_gpu / node_devices if node_devices else 1 / node_pods
    return int(group.host_memory or node_memory_bytes() * device.host_tier_share * part * nodes_per_pod(group.flags))
