"""A Redis that answers, and yet cannot keep the index."""

import asyncio
import signal
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import uvicorn
from msgspec import msgpack
from redis import Redis
from starlette.requests import Request
from starlette.responses import Response

from cluster.config.settings import Config
from cluster.index import leases, mirror
from cluster.launch.processes import free_port
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.protocol.pod_api import SIGNATURE_HEADER, TOKEN_HEADER, token_for
from cluster.router import discovery
from cluster.router.router_lease import NO_LEASE
from tests.support.fake import NAMES, FakeCluster, eventually, info, settled, status
from tests.support.stub_engine import SECRET

WARM = "a warm prefix, and quite a long one too"
ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture(autouse=True)
def _short_leases(monkeypatch):
    monkeypatch.setattr("cluster.index.leases.renew.__defaults__", (2,))
    monkeypatch.setattr(mirror, "FAILED_WRITE_KEPT_S", 1.5)
    monkeypatch.setattr(discovery, "POLL_S", 0.1)


async def ask(http, prompt="x"):
    reply = await http.post("/v1/completions", json={"prompt": prompt})
    assert reply.status_code == 200, reply.text
    return reply.headers["x-warmpod-pod"], int(reply.headers["x-warmpod-predicted-tokens"])


async def ask_past_the_grace(fleet, http):
    """Until the pods' leases have been gone for longer than a router waits for them."""
    async with leases.connect(fleet.redis_url) as redis, asyncio.timeout(20):
        while await redis.exists(NAMES.key("pods", "a"), NAMES.key("pods", "b")):
            await ask(http)
    for _ in range(14):
        await ask(http)
        await asyncio.sleep(mirror.GRACE_S / 10)


def make_replica(redis):
    redis.replicaof("127.0.0.1", free_port())


FAULTS = {
    "read-only": (make_replica, lambda redis: redis.replicaof("NO", "ONE")),
    "out of memory": (lambda redis: redis.config_set("maxmemory", 1), lambda redis: redis.config_set("maxmemory", 0)),
    "good replicas": (
        lambda redis: redis.config_set("min-replicas-to-write", 1),
        lambda redis: redis.config_set("min-replicas-to-write", 0),
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
async def test_no_request_fails_while_redis_refuses_writes_and_status_names_the_cause(fleet, pods, cause):
    begin, end = FAULTS[cause]
    in_ray = [pod.url for pod in pods]
    http = await fleet.add_router(pods=2, find_pods=lambda: in_ray)
    await settled(http)
    with Redis.from_url(fleet.redis_url) as redis:
        begin(redis)
        await ask_past_the_grace(fleet, http)
        answer = await status(http)
        assert answer["state"] == "degraded"
        assert "Redis" in answer["problems"][0] and cause in answer["problems"][0]

        in_ray.append((await fleet.add_pod("c")).url)
        late_router = await fleet.add_router(pods=2, find_pods=lambda: in_ray)
        await eventually(lambda: all(len(router.fleet.mirror.ready_pods()) == 3 for router in fleet.routers))
        await ask(late_router)
        pods[1].hold(WARM)
        end(redis)
    answer = await settled(http)
    assert answer["problems"] == [] and not [event for event in answer["events"] if event["kind"] == "lost"]
    assert await ask(http, WARM) == ("b", 36)


class MovingAddress:
    """As a managed Redis's name does, it leads new connections to `port`, and leaves the old ones where they are."""

    def __init__(self, port):
        self.port = port

    async def forward(self, from_client, to_client):
        async def copy(reader, writer):
            with suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    writer.write(data)
            writer.close()

        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client))


async def test_pods_and_routers_follow_a_failover_although_the_old_primary_keeps_their_connections(
    redis_server, tmp_path
):
    old = urlsplit(redis_server.url)
    new_url, new_server = start_redis(ensure_redis(print), tmp_path)
    with Redis.from_url(new_url) as redis:
        redis.config_set("requirepass", old.password)
    address = MovingAddress(old.port)
    listener = await asyncio.start_server(address.forward, "127.0.0.1")
    url = f"redis://:{old.password}@127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    async with FakeCluster(url) as fleet:
        for end in (listener.close, new_server.wait, new_server.kill):
            fleet.callback(end)
        pod = await fleet.add_pod("a")
        await settled(http := await fleet.add_router())
        address.port = urlsplit(new_url).port
        with Redis.from_url(redis_server.url) as redis:
            make_replica(redis)
        pod.hold(WARM)

        async def is_predicted():
            return await ask(http, WARM) == ("a", 36) and (await status(http))["settled"]

        await eventually(is_predicted)
        assert (await settled(http))["problems"] == []


async def test_a_pod_that_answers_is_kept_without_its_lease_and_one_that_does_not_is_lost(fleet, http, pods):
    for pod in pods:
        pod.publishing.cancel()
    await ask_past_the_grace(fleet, http)
    assert (await status(http))["problems"] == [NO_LEASE.format("a"), NO_LEASE.format("b")]
    await pods[0].stop()
    await eventually(lambda: list(fleet.routers[0].fleet.mirror.pods) == ["b"])


async def test_a_router_that_starts_without_redis_refuses_a_key_that_was_taken_away(fleet, redis_server):
    pod = await fleet.add_pod("a", control_number=0)
    settings = {"admin_key": "admin", "tenants": {"one": "old"}, "find_pods": lambda: [pod.url]}
    await settled(first := await fleet.add_router(**settings), **ADMIN)
    launched = fleet.runtime.config
    fleet.runtime.config = Config(model="fake", admin_key="admin", tenants={"one": "new"})
    (await first.post("/warmpod/reload?grace_s=0", headers=ADMIN)).raise_for_status()
    fleet.runtime.config = launched
    control = fleet.routers[0].lease.control_sync.control
    await eventually(lambda: fleet.runtime.kept.get(control.key) == control.record_of(control.current))

    redis_server.send_signal(signal.SIGSTOP)
    http = await fleet.add_router(**settings)
    await eventually(fleet.routers[1].fleet.mirror.ready_pods)
    replies = [await http.post("/v1/completions", json={}, headers={"x-api-key": key}) for key in ("old", "new")]
    redis_server.send_signal(signal.SIGCONT)
    assert [reply.status_code for reply in replies] == [401, 200]


async def test_a_stranger_at_a_dead_pods_address_learns_nothing_of_use_and_gets_no_request(fleet, redis_server):
    living, port, seen = await fleet.add_pod("a"), free_port(), []
    url = f"http://127.0.0.1:{port}"

    async def stranger(scope, receive, send):
        seen.append(Request(scope))
        echoed = {SIGNATURE_HEADER: seen[-1].headers[TOKEN_HEADER]}
        await Response(msgpack.encode(info("stranger", url=url)), headers=echoed)(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(stranger, port=port, lifespan="off", log_level="critical"))
    serving = asyncio.create_task(server.serve())
    redis_server.kill()
    http = await fleet.add_router(find_pods=lambda: [url, living.url])
    await eventually(lambda: len(seen) >= 3 and fleet.routers[0].fleet.mirror.ready_pods())
    assert {await ask(http, f"{number}") for number in range(4)} == {("a", 0)}
    server.should_exit = True
    await serving
    assert {request.method for request in seen} == {"GET"}
    assert not any(SECRET in value for request in seen for value in request.headers.values())
    stolen = {TOKEN_HEADER: seen[0].headers[TOKEN_HEADER]}
    assert stolen == {TOKEN_HEADER: token_for(SECRET, url)}
    assert (await http.post(f"{living.url}/warmpod/drain", headers=stolen)).status_code == 401


async def test_a_request_moves_on_from_an_address_that_another_clusters_pod_has_taken(http, pods):
    pods[0].hold(WARM)
    await pods[0].publisher.flush()
    await settled(http)
    pods[0].front._token = token_for("another secret", pods[0].url)
    assert await ask(http, WARM) == ("b", 0)
