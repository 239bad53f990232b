import socket
from urllib.parse import urlsplit

import pytest
from redis import Redis

from cluster.index.redis_client import ReplicaError
from cluster.launch.processes import free_port
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.pool.store.backends import RedisBackend, open_backend
from tests.service.store.test_evictor import Store, entry

NAME, PAGE = f"{entry(1)}-0of1", memoryview(b"page")


@pytest.fixture(params=["maxmemory 0", "maxmemory 100mb"])  # with a limit, the first write is a script's
def pair(request, tmp_path):
    started = dict(start_redis(ensure_redis(print), tmp_path, request.param) for _ in range(2))
    yield list(started)
    for server in started.values():
        server.kill()
        server.wait()


def demote(url):
    Redis.from_url(url).replicaof("127.0.0.1", free_port())


def test_writes_follow_the_address_to_a_new_primary(pair, monkeypatch):
    old, new = map(urlsplit, pair)
    Redis.from_url(pair[1]).config_set("requirepass", old.password)
    backend, look_up = open_backend(pair[0]), socket.getaddrinfo
    backend.put(NAME, PAGE)
    demote(pair[0])
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, port, *rest: look_up(host, new.port, *rest))
    backend.put(NAME, memoryview(b"later"))
    assert backend.get(NAME) == b"later"
    monkeypatch.undo()
    assert Redis.from_url(pair[0]).get(RedisBackend.PREFIX + NAME) == PAGE


def test_a_write_to_a_replica_fails_by_name(pair):
    demote(pair[0])
    with pytest.raises(ReplicaError):
        open_backend(pair[0]).put(NAME, PAGE)


async def test_a_read_only_store_is_named_and_stays_listed(pair, redis_server):
    async with Store(redis_server.url, open_backend(pair[0]), None) as store:
        await store.keep()
        await store.write(1)
        demote(pair[0])
        await store.has_problem("The shared store is read-only")
        await store.lists(1)
        Redis.from_url(pair[0]).replicaof("no", "one")
        await store.has_problem(None)
