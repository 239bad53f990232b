"""The variables of a pod's processes on this node."""

import os
import tempfile
from pathlib import Path

import psutil
import ray

from cluster.config.credentials import HF_TOKEN
from cluster.config.devices import Profile
from cluster.config.keys import without_secrets
from cluster.config.nodes import nodes_per_pod
from cluster.config.settings import Group
from cluster.errors import WarmpodError
from cluster.launch.cuda_home import compiler_variables
from cluster.launch.vllm_metadata import add_vllm_metadata, unnamed_build

# Left alone, vLLM reports its use, and finds its address by a route outwards.
ENGINE_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def engine_environment(group: Group, device: Profile, token: str | None) -> dict[str, str]:
    address = ray.util.get_node_ip_address() if nodes_per_pod(group.flags) > 1 else "127.0.0.1"
    inherited = ENGINE_DEFAULTS | network_variables(address) | without_secrets(os.environ)
    environment = inherited | device.environment | ({HF_TOKEN: token} if token else {}) | group.env
    if group.device == "cuda":
        environment |= compiler_variables(environment)
    if group.device == "cpu" and (build := unnamed_build()):  # as `pip install warmpod[cpu]` leaves it
        site = tempfile.mkdtemp(prefix="site-", dir=environment.get("VLLM_RPC_BASE_PATH"))
        add_vllm_metadata(build, Path(site))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), site]))
    return environment


def network_variables(address: str) -> dict[str, str]:
    """Left alone, gloo goes by the host's name, which may mean any address, and NCCL takes any interface."""
    interface = _interface_with(address)
    return {
        "VLLM_HOST_IP": address,
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",  # without the sign it is a prefix, and eth1 would admit eth10
        "HCCL_IF_IP": address,
    }


def _interface_with(address: str) -> str:
    for name, assigned in psutil.net_if_addrs().items():
        if any(each.address == address for each in assigned):
            return name
    raise WarmpodError(f"Ray knows this node as {address}, but none of its network interfaces has that address")
