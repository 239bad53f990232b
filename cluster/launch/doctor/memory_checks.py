"""The node's memory: how much a pod may take, whether it can be pinned or locked, and /dev/shm."""

import os
import re
import shutil
from collections.abc import Iterator

import psutil

from cluster.config.devices import DEVICES, GIB, devices_per_pod, node_memory_bytes
from cluster.config.nodes import nodes_per_pod
from cluster.launch.doctor.findings import Examined, Finding, failure, ok, warning
from cluster.launch.doctor.network_checks import active_rdma_ports
from cluster.launch.doctor.probe import PIN_TRIAL_BYTES, Steps
from cluster.launch.preflight import ENGINE_BYTES

MIB = 1 << 20
# Each worker of a pod with several ranks wants this much free (device_communicators/shm_broadcast.py).
WORKER_QUEUE_BYTES = 240 * MIB
CAP_IPC_LOCK = 14  # its bit among a process's capabilities


def check_memory(node: Examined, steps: Steps) -> Iterator[Finding]:
    yield _amount(node)
    if "pin" in steps and not steps["device"].error:
        yield _pinning(node, steps["pin"].error)
    if node.has_peers:
        yield _lock_limit(node)
    yield _shared_memory(node)


def _host_tier_bytes(node: Examined) -> int:
    """Of the smallest pod. Where the config gives no size, that of all the node's pods together."""
    if not node.has_pool:
        return 0
    share = int(node_memory_bytes(node.root / "sys/fs/cgroup") * DEVICES[node.device].host_tier_share)
    return min((group.host_memory or 0) // nodes_per_pod(group.flags) or share for group in node.groups)


def _amount(node: Examined) -> Finding:
    machine = psutil.virtual_memory()
    limit_bytes = node_memory_bytes(node.root / "sys/fs/cgroup")
    free_bytes = min(machine.available, limit_bytes)
    tier_bytes = _host_tier_bytes(node)
    free = f"{free_bytes / GIB:.1f} GiB are free"
    fix = "Stop other programs, or use a larger machine."
    if limit_bytes < machine.total:
        free += f" under a cgroup limit of {limit_bytes / GIB:.1f} GiB"
        fix = "Raise the container's memory limit."
    if free_bytes < ENGINE_BYTES:
        return failure("memory", f"{free}, and an engine needs {ENGINE_BYTES / GIB:.1f} GiB beside its model.", fix)
    if free_bytes < ENGINE_BYTES + tier_bytes:
        # The default is for all of the node's pods together, so one pod may still fit.
        problem = failure if all(group.host_memory for group in node.groups) else warning
        detail = f"{free}, which is too little for an engine and {tier_bytes / GIB:.1f} GiB of pooled cache."
        return problem("memory", detail, f"Set a lower `host_memory`. Or: {fix}")
    return ok("memory", f"{free}, and the pooled cache would take {tier_bytes / GIB:.1f} GiB.")


def _pinning(node: Examined, error: str) -> Finding:
    if not error:
        return ok("pinned memory", f"The driver has pinned a trial of {PIN_TRIAL_BYTES // MIB} MiB.")
    fix = "Lift the limit on locked memory, with `ulimit -l unlimited` or a container's `--ulimit memlock=-1`."
    if node.is_ascend:
        fix += " Ascend also needs Linux 5.11 or later."
    return warning("pinned memory", error.removeprefix("OSError: "), fix)


def _lock_limit(node: Examined) -> Finding:
    """An RDMA adapter's registration of the pooled cache counts against this limit. TCP needs none."""
    limit = re.search(r"^Max locked memory\s+(\d+)", node.read("proc/self/limits"), re.MULTILINE)
    capabilities = re.search(r"^CapEff:\s+(\w+)", node.read("proc/self/status"), re.MULTILINE)
    if not limit or (capabilities and int(capabilities[1], 16) >> CAP_IPC_LOCK & 1):
        return ok("memlock", "No limit applies to locked memory.")
    stated = f"A process may lock {int(limit[1]) / MIB:,.1f} MiB"
    if not active_rdma_ports(node):
        return ok("memlock", f"{stated}, which matters only with RDMA.")
    if int(limit[1]) >= _host_tier_bytes(node):
        return ok("memlock", f"{stated}, which holds the pooled cache.")
    return warning(
        "memlock",
        f"{stated}, so the RDMA adapter cannot register the pooled cache, and pods would use TCP.",
        "Set `memlock unlimited` in /etc/security/limits.conf, or LimitMEMLOCK=infinity in systemd. A container needs "
        "`--ulimit memlock=-1` or the capability IPC_LOCK.",
    )


def _shared_memory(node: Examined) -> Finding:
    folder = node.root / "dev/shm"
    fix = "Give a container `--shm-size=8g` or, on Kubernetes, an emptyDir with `medium: Memory` at /dev/shm."
    if not os.access(folder, os.W_OK):
        return failure("/dev/shm", "It is missing or read-only, and vLLM's processes need it.", fix)
    free_bytes = shutil.disk_usage(folder).free
    free = f"{free_bytes // MIB:,} MiB are free"
    if free_bytes >= WORKER_QUEUE_BYTES:
        return ok("/dev/shm", f"{free}.")
    problem = failure if all(devices_per_pod(group.flags) > 1 for group in node.groups) else warning
    return problem("/dev/shm", f"{free}, and a pod with several ranks needs {WORKER_QUEUE_BYTES // MIB} or more.", fix)
