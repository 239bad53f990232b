"""RDMA adapters, and the ports whose numbers are fixed."""

import ctypes.util
import errno
import os
import socket
from collections.abc import Iterator

from cluster.config.nodes import nodes_per_pod
from cluster.launch.doctor.findings import Examined, Finding, failure, ok, warning
from cluster.launch.node import RAY_PORT, REDIS_PORT

OVER_TCP = "so pods would restore from each other over TCP"


def check_network(node: Examined) -> Iterator[Finding]:
    if node.has_peers:
        yield _rdma(node)
    spans_nodes = any(nodes_per_pod(group.flags) > 1 for group in node.groups)
    if spans_nodes and node.device in ("cuda", "rocm") and not active_rdma_ports(node):
        fix = "Keep each tensor-parallel group within a node, and cross nodes with --pipeline-parallel-size."
        yield warning("nodes", "No RDMA port is active, so a pod's nodes would exchange every step over TCP.", fix)
    config = node.config
    is_fleet = config.fleet.hosts or config.fleet.aws
    host = "0.0.0.0" if is_fleet and "host" not in config.model_fields_set else config.host
    yield _port(host, config.port, "the endpoint", "Set another `port`, or stop what listens there")
    head = config.fleet.hosts[0] if config.fleet.hosts else None
    if head and _is_own_address(head):
        yield _port(head, RAY_PORT, "Ray's head", "Stop what listens there, which is often the system's own Redis")
        if not config.redis:
            yield _port(head, REDIS_PORT, "the fleet's Redis", "Set `redis`, or stop what listens there")


def active_rdma_ports(node: Examined) -> list[str]:
    ports = sorted(node.root.glob("sys/class/infiniband/*/ports/*"))
    return [f"{port.parents[1].name}:{port.name}" for port in ports if node.read(f"{port}/state").endswith("ACTIVE")]


def _rdma(node: Examined) -> Finding:
    if not any(node.root.glob("sys/class/infiniband/*")):
        fix = "If the node has an InfiniBand, RoCE or EFA adapter, install its driver. Otherwise nothing is needed."
        return warning("rdma", f"There is no RDMA adapter, {OVER_TCP}.", fix)
    ports = active_rdma_ports(node)
    if not ports:
        fix = "Check the cable and the link with `ibstat`. InfiniBand also needs a subnet manager."
        return warning("rdma", f"No port of an RDMA adapter is active, {OVER_TCP}.", fix)
    if not any(os.access(file, os.R_OK | os.W_OK) for file in node.root.glob("dev/infiniband/uverbs*")):
        fix = "Run `modprobe ib_uverbs`. A container needs --device=/dev/infiniband, or an RDMA device plugin."
        return warning("rdma", f"/dev/infiniband is missing or closed to this user, {OVER_TCP}.", fix)
    if not ctypes.util.find_library("ibverbs"):
        fix = "Install rdma-core, or on Debian and Ubuntu libibverbs1 and ibverbs-providers."
        return warning("rdma", f"The library libibverbs is missing, {OVER_TCP}.", fix)
    return ok("rdma", f"These ports are active: {', '.join(ports)}.")


def _bind(host: str, port: int) -> OSError | None:
    """It does not listen, so no connection can come."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as servers do
            trial.bind((host, port))
    except OSError as error:
        return error
    return None


def _is_own_address(host: str) -> bool:
    return _bind(host, 0) is None


def _port(host: str, port: int, user: str, fix_if_busy: str) -> Finding:
    name = f"port {port}"
    error = _bind(host, port)
    if error is None:
        return ok(name, f"It is free on {host}, for {user}.")
    if error.errno == errno.EADDRINUSE:
        fix = f"{fix_if_busy}. `ss -ltnp sport = :{port}` names it. If it is this cluster, nothing is wrong."
        return failure(name, f"It is in use on {host}, and {user} needs it.", fix)
    fix = "Set `host` to an address of this node, and `port` to 1024 or above."
    return failure(name, f"It cannot be opened on {host}, for {user}: {error.strerror}.", fix)
