"""Which Redis servers are taken, and which are refused.

To run these on another release, such as Ubuntu 22.04's 6.0, put its `redis-server` first on the PATH.
"""

import itertools
import json
import os
import socket
import socketserver
import threading
from contextlib import ExitStack

import pytest
from redis import Redis

from cluster.errors import WarmpodError
from cluster.index import redis_support
from cluster.launch import node, redis_server
from cluster.launch.processes import find_marked, free_port, kill_marked
from tests.support.fake import FakeCluster, eventually, running
from tests.support.ports import CLUSTER_BUS_OFFSET, free_cluster_port
from tests.support.real import ROOT


@pytest.fixture
def start(tmp_path):
    def start(*settings):
        url, server = redis_server.start_redis(redis_server.ensure_redis(print), tmp_path, *settings)
        stack.callback(server.wait)
        stack.callback(server.kill)
        return url

    with ExitStack() as stack:
        yield start


@pytest.fixture
def cluster_mode(start, monkeypatch):
    monkeypatch.setattr(redis_server, "free_port", free_cluster_port)
    return start("cluster-enabled yes")


@pytest.fixture
def redis_5():
    """It answers as 5.0 does, which no current system packages."""

    class Replies(socketserver.StreamRequestHandler):
        def handle(self):
            info = b"# Server\r\nredis_version:5.0.7\r\nredis_mode:standalone\r\n"
            replies = {b"PING": b"+PONG", b"INFO": b"$%d\r\n%s" % (len(info), info)}
            while header := self.rfile.readline():
                lines = [self.rfile.readline().strip() for _ in range(2 * int(header[1:]))]
                self.wfile.write(replies.get(lines[1], b"-ERR unknown command") + b"\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Replies) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"redis://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_a_redis_that_is_too_old_is_refused(redis_5):
    with pytest.raises(WarmpodError, match=r"is version 5\.0\.7, which is too old\. Use Redis 6\.0 or later"):
        redis_server.check_redis(redis_5, print)


def test_cluster_mode_is_refused_with_a_database_or_without_the_right_to_info(cluster_mode):
    with Redis.from_url(cluster_mode) as redis:
        redis.execute_command("ACL", "SETUSER", "limited", "on", ">hunter2", "~*", "+@all", "-@dangerous")
    address = cluster_mode.partition("@")[2]
    for url in (cluster_mode, f"{cluster_mode}/1", f"redis://limited:hunter2@{address}"):
        with pytest.raises(WarmpodError, match=rf"^Redis at {address}(/1)? is in cluster mode"):
            redis_server.check_redis(url, print)


@pytest.mark.parametrize("holder", ["a server", "a reservation"])
def test_cluster_mode_gets_a_port_whose_bus_port_is_nobody_elses(monkeypatch, holder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        taken = server.getsockname()[1] if holder == "a server" else free_port()
        unusable = [taken - CLUSTER_BUS_OFFSET, 65_535]
        offered = itertools.chain(unusable, iter(free_port, None))
        monkeypatch.setattr("tests.support.ports.free_port", lambda: next(offered))
        port = free_cluster_port()
    assert port not in unusable
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port + CLUSTER_BUS_OFFSET))


def test_a_sentinel_is_refused(tmp_path):
    port, config = free_port(), tmp_path / "sentinel.conf"
    config.write_text(f"bind 127.0.0.1\nport {port}\n")
    url, sentinel = (
        f"redis://127.0.0.1:{port}",
        redis_server.launch([redis_server.ensure_redis(print), config, "--sentinel"]),
    )
    try:
        redis_server._wait_for(url, sentinel, config.with_suffix(".log"))
        with pytest.raises(WarmpodError, match="is a sentinel"):
            redis_server.check_redis(url, print)
    finally:
        sentinel.kill()
        sentinel.wait()


def test_a_server_that_will_not_give_its_version_is_taken(start):
    said = []
    redis_server.check_redis(start('rename-command INFO ""'), said.append)
    assert said == []


@pytest.mark.parametrize("role", ["index", "store"])
def test_ray_up_refuses_cluster_mode_before_it_starts_ray(start, cluster_mode, tmp_path, monkeypatch, role):
    monkeypatch.setenv("WARMPOD_HOME", str(tmp_path))
    monkeypatch.setenv("BAD_URL", cluster_mode)
    monkeypatch.setattr(node, "_has_joined", lambda *_: pytest.fail("it went on to start Ray"))
    servers = {"redis": "${BAD_URL}"} if role == "index" else {"tier": [start(), "${BAD_URL}"]}
    with pytest.raises(WarmpodError, match="is in cluster mode"):
        node.start_head("", "", json.dumps({"model": "m", "fleet": {"hosts": ["127.0.0.1"]}} | servers))


def test_ray_up_says_what_to_do_when_the_systems_redis_has_rays_port(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPOD_HOME", str(tmp_path))
    monkeypatch.setattr(node, "_start_ray", lambda *_: pytest.fail("it went on to start Ray"))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(WarmpodError, match="systemctl disable"):
        monkeypatch.setattr(node, "RAY_PORT", taken.getsockname()[1])
        node.start_head("", "", json.dumps({"model": "m", "fleet": {"hosts": ["127.0.0.1"]}}))


async def test_the_watch_names_each_unusable_server_and_no_other(start, cluster_mode, redis_5):
    watch = redis_support.RedisWatch([start(), f"redis://127.0.0.1:{free_port()}", cluster_mode, redis_5])
    async with running(watch.run()):
        await eventually(lambda: len(watch.problems) == 2)
    assert "cluster mode" in watch.problems[0] and "too old" in watch.problems[1]


@pytest.mark.parametrize("role", ["redis", "tier"])
async def test_status_names_a_server_in_cluster_mode_where_no_launcher_has_checked(start, cluster_mode, role):
    async with FakeCluster(start()) as fleet:
        http = await fleet.add_router(**{role: cluster_mode})

        async def is_named():
            problems = (await http.get("/warmpod/status")).json()["problems"]
            return any("is in cluster mode" in problem for problem in problems)

        await eventually(is_named)


def write_program(file, script):
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)
    return str(file)


def test_a_binary_that_is_too_old_is_passed_over_or_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/first:{tmp_path}/second")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    old = write_program(tmp_path / "first/redis-server", "echo Redis server v=5.0.7 sha=00000000:0")
    with pytest.raises(WarmpodError, match=rf"{old} is version 5\.0\.7, which is too old"):
        redis_server.ensure_redis(print)
    ubuntus = write_program(tmp_path / "second/redis-server", "echo Redis server v=6.0.16 sha=00000000:0")
    assert redis_server.ensure_redis(print) == ubuntus


def test_the_service_that_apt_starts_on_rays_port_is_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    write_program(tmp_path / "sudo", 'shift; "$@"')
    write_program(tmp_path / "apt-get", f'case "$*" in *install*) /bin/cp /bin/true {tmp_path}/redis-server;; esac')
    write_program(tmp_path / "systemctl", f'echo "$*" > {tmp_path}/asked')
    assert redis_server.ensure_redis(print) == f"{tmp_path}/redis-server"
    assert (tmp_path / "asked").read_text() == "disable --now redis-server\n"


async def test_a_heads_redis_6_0_starts_comes_back_and_stops_although_it_hides_its_environment(tmp_path, monkeypatch):
    """Told that it is 6.0, we leave `set-proc-title` out, and any release then behaves as 6.0 does."""
    script = f'[ "$1" = --version ] && echo v=6.0.16 || exec {redis_server.ensure_redis(print)} "$@"'
    write_program(tmp_path / "bin/redis-server", script)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    url, mark = f"redis://:secret@127.0.0.1:{free_port()}", ("WARMPOD_TEST_REDIS", str(tmp_path))
    try:
        redis_server.keep_redis(url, tmp_path, os.environ | dict([mark], PYTHONPATH=str(ROOT)), print)
        assert "set-proc-title" not in (tmp_path / "redis.conf").read_text()
        [supervisor] = find_marked(*mark)
        [first] = supervisor.children()
        first.kill()
        await eventually(lambda: set(supervisor.children()) - {first} and redis_server.answers(url))
        assert find_marked(*mark) == [supervisor]
    finally:
        kill_marked(*mark)
    await eventually(lambda: not redis_server.answers(url))
