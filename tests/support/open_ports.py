"""Calls at every port that a real cluster's processes listen on, with no key and no secret."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil

from cluster.pool import peer_port, peers
from cluster.pool.transport.link import Fetch
from cluster.protocol import pod_api
from tests.support.passing import cmdline_of
from tests.support.prompts import tokens

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
SILENCE_S = 1.0  # then a port has said all that it will
# The processes whose ports are Ray's, by their command line. docs/security.md has the same list.
RAYS_OWN = {
    "the head's server": r"/gcs_server ",
    "the autoscaler's monitor": r"/autoscaler/_private/monitor\.py ",
    "the dashboard's head": r"/dashboard/dashboard\.py ",
    "the raylet": r"/raylet ",
    "the node's agents": r"^ray::(DashboardAgent|RuntimeEnvAgent)",
    "Serve's HAProxy": r"^\S*haproxy ",
    "a worker": r"^ray::",
    "the driver": r"/warmpod serve ",
}
ROUTES = [
    *(("POST", path) for path in (pod_api.RESET_PATH, pod_api.DRAIN_PATH, pod_api.TAKE_OVER_PATH)),
    *(("POST", path) for path in ("/v1/completions", "/reset_prefix_cache")),
    *(("GET", path) for path in (pod_api.INFO_PATH, pod_api.GAUGES_PATH, "/warmpod/status", "/v1/models")),
]
HTTP_CALLS = [
    f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 0\r\n\r\n".encode()
    for method, path in ROUTES
]
NO_PROOF = bytes(peer_port.CHALLENGE_BYTES + peer_port.PROOF_BYTES)
READ_SLAB = peer_port.encode(peers.Attach(0)) + peer_port.encode(Fetch([(0, 4096)], with_bytes=True))
REDIS_CALL = b"KEYS *\r\nQUIT\r\n"
# PyTorch's store: the greeting with its magic number, and a ping, which it echoes (c10d/TCPStoreBackend.hpp).
STORE_CALL = b"\x00\xce\xf7\x85\x3c" + b"\x0decho"
CALLS = [*HTTP_CALLS, READ_SLAB, NO_PROOF + READ_SLAB, REDIS_CALL, STORE_CALL]


class Port(NamedTuple):
    pid: int
    command: str
    host: str
    number: int


def listening(processes):
    ports = {}
    for process in sorted(processes, key=lambda process: process.create_time()):  # a child's claim to a port wins
        with suppress(psutil.NoSuchProcess):
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN:
                    ports[each.laddr] = Port(process.pid, " ".join(cmdline_of(process)), *each.laddr)
    return list(ports.values())


def answer_to(port, call):
    host = "127.0.0.1" if port.host in ("0.0.0.0", "::") else port.host
    answer = b""
    with socket.create_connection((host, port.number), 30) as connection, suppress(OSError):
        connection.settimeout(SILENCE_S)
        connection.sendall(call)
        while part := connection.recv(65536):
            answer += part
    return answer


def guard_of(answers):
    """What stands in a stranger's way at one of the cluster's own ports, or None if it said more than a refusal."""
    said = {call: answer for call, answer in answers.items() if answer}
    if not said:
        return "silent"
    if all(len(answer) == peer_port.CHALLENGE_BYTES for answer in said.values()):
        return "challenge"
    if all(re.match(rb"HTTP/1\.[01] 40[01] ", answer) for answer in said.values()):
        return "http"
    if all(answer.startswith((b"-NOAUTH", b"-ERR")) for answer in said.values()):
        return "redis"
    return None


def check_every_port(cluster):
    """Returns the guards of each pod's ports, by the pod's process."""
    prompt, rows = tokens(840, "strangers"), cluster.pods()
    cluster.complete(prompt, pod=rows[0]["id"])
    before = cluster.settle()["totals"]["requests"]
    ports = listening(cluster.command.processes())
    with ThreadPoolExecutor(64) as threads:
        calls = {port: {call: threads.submit(answer_to, port, call) for call in CALLS} for port in ports}
    servers = {row["pid"]: psutil.Process(row["pid"]) for row in rows}
    pod_of = {each.pid: pid for pid, server in servers.items() for each in (server, *server.children(recursive=True))}
    guards = {pid: [] for pid in servers}
    for port in ports:
        answers = {call: future.result() for call, future in calls[port].items()}
        rays = next((name for name, pattern in RAYS_OWN.items() if re.search(pattern, port.command)), None)
        print(f"{port.host}:{port.number}", rays, guard_of(answers), port.command[:70].strip(), sep=" | ")
        if port.pid in pod_of or not rays:
            assert port.host in LOOPBACK and guard_of(answers), (port, answers)
        else:
            assert not any(re.match(rb"HTTP/1\.[01] 2", answers[call]) for call in HTTP_CALLS), (port, answers)
        if port.pid in pod_of:
            guards[pod_of[port.pid]].append(guard_of(answers))

    status = cluster.settle()
    assert [(row["id"], row["state"]) for row in status["pods"]] == [(row["id"], "ready") for row in rows]
    assert status["totals"]["requests"] == before
    assert [cluster.complete(prompt, pod=row["id"]).cached for row in rows] == [832] * len(rows)
    after = cluster.settle()["totals"]
    assert after["hbm"]["hit_tokens"] - status["totals"]["hbm"]["hit_tokens"] == 832, "the cache was reset"
    return [sorted(each) for each in guards.values()]
