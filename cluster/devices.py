"""What a pod needs from each kind of device."""

import os
from dataclasses import dataclass, field

from cluster.config import Config, PodGroup, flag_names, flag_value
from cluster.errors import WarmpodError

GIB = 1 << 30
CPU_CACHE_BYTES = 1 * GIB  # vLLM's own default claims 92% of the machine for each engine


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
