"""What a pod needs from each kind of device."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from cluster.config import Config, PodGroup, flag_names, flag_value
from cluster.errors import WarmpodError

GIB = 1 << 30
CPU_CACHE_BYTES = 1 * GIB  # vLLM's own default claims 92% of the machine for each engine
# Of a node's memory, for the host tiers of all its pods. On a CPU the models and their caches live there too.
HOST_TIER_SHARE = {"cpu": 0.15, "cuda": 0.4}


@dataclass(frozen=True)
class Profile:
    resources: dict[str, float] = field(default_factory=dict)  # Ray actor options
    flags: list[str] = field(default_factory=list)  # defaults: the operator's flags follow them and win
    environment: dict[str, str] = field(default_factory=dict)


def profile(config: Config, group: PodGroup) -> Profile:
    flags, pods = config.vllm_flags + group.vllm_flags, config.wanted_pods
    if config.device == "cuda":
        return Profile(resources={"num_gpus": devices_per_pod(flags) / config.pods_per_gpu})
    given, defaults = flag_names(flags), []
    if not given & {"--enforce-eager", "--no-enforce-eager"}:
        defaults += ["--enforce-eager"]  # compiling takes minutes on a CPU, and needs a C++ compiler
    if not given & {"--gpu-memory-utilization", "--kv-cache-memory-bytes"}:
        defaults += ["--kv-cache-memory-bytes", str(CPU_CACHE_BYTES)]
    if "VLLM_CPU_OMP_THREADS_BIND" in os.environ:
        return Profile(flags=defaults)
    environment = {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # by default every engine binds its threads to the same cores
        "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // (pods * devices_per_pod(flags)), 1)),
        # A single worker gets a process of its own only to bind threads (platforms/cpu.py), and that costs 1 GB.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    return Profile(flags=defaults, environment=environment)


def devices_per_pod(flags: list[str]) -> int:
    devices = 1
    for spellings in (("--tensor-parallel-size", "-tp"), ("--pipeline-parallel-size", "-pp")):
        value = flag_value(flags, *spellings) or "1"
        if not value.isdecimal() or int(value) < 1:
            raise WarmpodError(f"{spellings[0]} must be a positive whole number, not {value}")
        devices *= int(value)
    return devices


def node_memory_bytes() -> int:
    """The machine's, or the container's if that is less."""
    limits = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    texts = [limit.read_text().strip() for limit in limits if limit.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdecimal())])


def host_tier_bytes(config: Config, group: PodGroup, node_gpus: float) -> int:
    """A pod's part of the node is its part of the GPUs, or more when there are too few pods to fill the node."""
    assert config.device
    gpus = profile(config, group).resources.get("num_gpus")
    part = max(gpus / node_gpus if gpus and node_gpus else 0, 1 / config.wanted_pods)
    return config.host_memory or int(node_memory_bytes() * HOST_TIER_SHARE[config.device] * part)
