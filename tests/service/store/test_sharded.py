import signal
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from redis import Redis

from cluster.launch.processes import free_port
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.pool.guard import Guard
from cluster.pool.store import evictor
from cluster.pool.store.backends import open_backend
from tests.service.store.test_evictor import Store, entry
from tests.support.fake import eventually

NAMES = [f"{entry(number)}-0of1" for number in range(120)]


@pytest.fixture
def servers(tmp_path):
    started = dict(start_redis(ensure_redis(print), tmp_path) for _ in range(3))
    yield started
    for server in started.values():
        server.kill()
        server.wait()


def fill(backend):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: backend.put(name, memoryview(name.encode())), NAMES))


def test_entries_spread_over_the_servers_whatever_their_order(servers):
    urls = list(servers)
    fill(open_backend(",".join(urls)))
    shares = [open_backend(url).scan() for url in urls]
    assert min(map(len, shares)) > 10 and sorted(name for share in shares for name in share) == NAMES
    reordered = open_backend(",".join(reversed(urls)))
    assert [reordered.get(name) for name in NAMES] == [name.encode() for name in NAMES]
    assert open_backend(",".join(urls[:2])).has(NAMES) == [name not in shares[2] for name in NAMES]
    reordered.delete(NAMES)
    assert not reordered.scan()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_server_costs_its_share_once_and_trips_no_breaker(servers, fault, caplog):
    caplog.set_level("WARNING")
    backend, url = open_backend(",".join(servers)), next(iter(servers))
    fill(backend)
    share = open_backend(url).scan()
    servers[url].send_signal(fault)
    assert Guard(1).call(time.monotonic() + 2, backend.has, NAMES) == [name not in share for name in NAMES]
    fill(backend)
    assert all(backend.has(NAMES))
    assert str(urlsplit(url).port) in caplog.text and urlsplit(url).password not in caplog.text


def test_a_store_with_no_server_left_fails(servers):
    for server in servers.values():
        server.kill()
        server.wait()
    with pytest.raises(OSError, match="none of its servers"):
        open_backend(",".join(servers)).put(NAMES[0], memoryview(b"page"))


async def test_the_evictor_holds_each_server_to_the_budget(servers, redis_server):
    async with Store(redis_server.url, open_backend(",".join(servers)), None) as store:
        await store.keep(pieces=10)
        for number in range(60):
            await store.write(number)
        shares = [open_backend(url) for url in servers]
        await eventually(lambda: max(sum(share.has(NAMES)) for share in shares) == 10)
        kept = [number for number, there in enumerate(store.backend.has(NAMES)) if there]
        assert len(kept) > 10 and kept == list(range(kept[0], 60))
        await store.lists(*kept)
        assert (await store.state()).budget_bytes == 30 * store.piece_bytes


async def test_the_evictor_names_a_frozen_server_and_lists_its_share_again_when_it_thaws(
    servers, redis_server, monkeypatch
):
    monkeypatch.setattr(evictor, "UNLIST_AFTER_S", 0)
    location, url = ",".join(servers), next(iter(servers))
    async with Store(redis_server.url, open_backend(location), None) as store:
        await store.keep(pieces=1000)
        for number in range(40):
            await store.write(number)
        await store.lists(*range(40))
        share = [number for number, there in enumerate(open_backend(url).has(NAMES)) if there]

        servers[url].send_signal(signal.SIGSTOP)
        await store.lists(*set(range(40)) - set(share))

        async def is_named():
            return f"127.0.0.1:{urlsplit(url).port}" in ((await store.state()).problem or "")

        await eventually(is_named)
        await store.write(share[0])
        await store.lists(*set(range(40)) - set(share[1:]))

        servers[url].send_signal(signal.SIGCONT)
        await store.lists(*range(40))
        assert sum(sum(open_backend(each).has(NAMES)) for each in servers) == 40


async def test_a_server_that_is_silent_for_a_moment_stays_listed(servers, redis_server, monkeypatch):
    monkeypatch.setattr(evictor, "UNLIST_AFTER_S", 600)
    async with Store(redis_server.url, open_backend(",".join(servers)), None) as store:
        await store.keep(pieces=1000)
        for number in range(40):
            await store.write(number)
        next(iter(servers.values())).send_signal(signal.SIGSTOP)
        await store.has_problem("no answer")
        await store.lists(*range(40))
        assert (await store.state()).entries == 40


async def test_a_server_that_became_a_replica_is_named_and_the_others_take_its_writes(servers, redis_server):
    location, url = ",".join(servers), next(iter(servers))
    async with Store(redis_server.url, open_backend(location), None) as store:
        await store.keep(pieces=1000)
        Redis.from_url(url).replicaof("127.0.0.1", free_port())
        pod = open_backend(location)
        fill(pod)
        assert all(pod.has(NAMES))
        await store.has_problem(f"read-only on 127.0.0.1:{urlsplit(url).port}")
        Redis.from_url(url).replicaof("no", "one")
        await store.has_problem(None)
