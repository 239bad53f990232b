"""Real pods' writers and the real evictor, on a real server with a `maxmemory`."""

import asyncio
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import count, cycle

import pytest
from redis import Redis

from cluster.launch.local import REDIS_OWN_BYTES
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.pool import pieces
from cluster.pool.moves import Copy
from cluster.pool.store import evictor, room
from cluster.pool.store.backends import REDIS_FILL, RedisBackend, open_backend
from cluster.pool.store.names import entry_name
from cluster.protocol.reports import StoreNews
from tests.service.store.test_evictor import Store
from tests.support.fake import NAMES, eventually, running

KIB, MIB = 1 << 10, 1 << 20
LIMIT_BYTES = 96 * MIB
CLASSES = [(4 + quarter) << doubling for doubling in range(12, 20) for quarter in range(4)]  # 16 KiB to 3.5 MiB
# Of pages. Each gets a checksum of 32 bytes.
SIZES = {
    "powers of two": [1 << power for power in range(15, 22)],
    "just over each size class": [size_bytes - 31 for size_bytes in CLASSES],
    "just under each size class": [size_bytes - 33 for size_bytes in CLASSES],
    "tiny": [1, 16, 64, 96, 224, 480, 1024],
    "large": [8 * MIB, 10 * MIB, 16 * MIB],
    "mixed": [1, 512, 32 * KIB, 64 * KIB, MIB, 2 * MIB, 3 * MIB, 8 * MIB],
}
# The server's `maxmemory` for a given scale, and the `store_size`.
SERVERS = {
    "maxmemory alone": lambda limit: (limit, None),
    "a store_size below it": lambda limit: (limit, limit * 3 // 4),
    "a store_size above it": lambda limit: (limit, 2 * limit),
    "started by serve": lambda limit: (int(limit / REDIS_FILL) + REDIS_OWN_BYTES, limit),
}


class Writer:
    """One rank's writes, from a stand-in for its host memory."""

    numbers = count()

    def __init__(self, url, page_sizes):
        self._sizes, self._held = cycle(page_sizes), {}
        self.pieces = pieces.Pieces(open_backend(url), self, self._held, 0, 1)
        self.faults, self.written_bytes = Counter(), 0

    def gather(self, copy, extra_bytes):
        return memoryview(bytearray(copy.slots[0] + extra_bytes))

    def write(self, total_bytes):
        """As one list, like a long prompt's."""
        self._held.clear()
        wanted_bytes = self.written_bytes + total_bytes
        while self.written_bytes < wanted_bytes:
            entry, size_bytes = entry_name("0" * 32, 0, next(self.numbers).to_bytes(32)), next(self._sizes)
            self._held[entry] = Copy(entry, (0,), slots=(size_bytes,))
            self.written_bytes += size_bytes + room.KEY_BYTES
        return self.pieces.write(list(self._held), time.monotonic() + 600)

    async def write_and_report(self, store, total_bytes):
        thread = ThreadPoolExecutor(1)  # the loop's own are few, and the evictor needs them
        writing, ended = asyncio.wrap_future(thread.submit(self.write, total_bytes)), False
        while not ended:
            ended, _ = await asyncio.wait([writing], timeout=0.05)
            if progress := self.pieces.take_progress():
                await store.tell(StoreNews(progress))
        self.faults += writing.result().faults
        await store.tell(StoreNews(writing.result().used))


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "WRITE_S", 60)  # a pause of this process is no fault of the store
    started = []

    def start(limit_bytes, *settings):
        url, server = start_redis(ensure_redis(print), tmp_path, f"maxmemory {limit_bytes}", *settings)
        started.append(server)
        return url, Redis.from_url(url, protocol=2)

    yield start
    for server in started:
        server.kill()
        server.wait()


@asynccontextmanager
async def kept(index, url, store_size=None):
    store = Store(index.url, open_backend(url), None)
    async with running(evictor.StoreEvictor(store.redis, NAMES, store.backend, store_size).run()):
        await eventually(store.state)
        yield store


async def settle(store):
    async def inbox_is_empty():
        return not await store.redis.xlen(NAMES.store_inbox)

    await eventually(inbox_is_empty)


async def overfill(index, url, server, store_size, page_sizes, writers=4, times=3):
    """The writers all start at once, and together write the server's limit several times over."""
    limit_bytes = server.info("memory")["maxmemory"]
    pods = [Writer(url, random.Random(seed).sample(page_sizes, len(page_sizes))) for seed in range(writers)]
    async with kept(index, url, store_size) as store:
        await asyncio.gather(*(pod.write_and_report(store, times * limit_bytes // writers) for pod in pods))
        await settle(store)
        state = await store.state()
    info = server.info()
    assert sum((pod.faults for pod in pods), Counter()) == {}
    assert info["used_memory_peak"] <= limit_bytes
    assert (info.get("errorstat_OOM"), info["evicted_keys"]) == (None, 0)  # Redis itself refused and evicted nothing
    assert state.used_bytes <= state.budget_bytes
    return state


def cases():
    usual = {("maxmemory alone", "powers of two"), ("started by serve", "just over each size class")}
    for kind in SERVERS:
        for sizes in SIZES:
            if (kind, sizes) != ("started by serve", "tiny"):  # its 64 MiB of slack would take a million writes
                yield pytest.param(kind, sizes, marks=[] if (kind, sizes) in usual else pytest.mark.long)


@pytest.mark.parametrize(("kind", "sizes"), list(cases()))
async def test_a_store_stays_under_its_maxmemory_and_no_write_fails(serve, redis_server, kind, sizes):
    limit_bytes, store_size = SERVERS[kind](4 * MIB if sizes == "tiny" else LIMIT_BYTES)
    url, server = serve(limit_bytes)
    await overfill(redis_server, url, server, store_size, SIZES[sizes], times=1 if sizes == "tiny" else 3)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["maxmemory alone", "started by serve"])
async def test_eight_ranks_write_gigabytes_at_once_and_the_store_ends_well_filled(serve, redis_server, kind):
    limit_bytes, store_size = SERVERS[kind](1024 * MIB)
    url, server = serve(limit_bytes)
    state = await overfill(redis_server, url, server, store_size, [2 * MIB], writers=8)
    assert state.used_bytes > limit_bytes // 2


@pytest.mark.long
async def test_a_server_that_would_evict_by_itself_never_has_to(serve, redis_server):
    url, server = serve(LIMIT_BYTES, "maxmemory-policy allkeys-lru")
    await overfill(redis_server, url, server, None, SIZES["mixed"])


@pytest.mark.long
async def test_the_servers_other_data_is_allowed_for_and_left_alone(serve, redis_server):
    url, server = serve(LIMIT_BYTES)
    server.mset({f"other:{number}": bytes(20_000) for number in range(2000)})
    await overfill(redis_server, url, server, None, SIZES["powers of two"])
    assert len(server.keys("other:*")) == 2000


async def test_a_store_that_an_earlier_release_filled_to_the_brim_makes_room_for_new_pieces(serve, redis_server):
    url, server = serve(0)
    old_keys = [f"{RedisBackend.PREFIX}{entry_name('1' * 32, 0, number.to_bytes(32))}-0of1" for number in range(100)]
    for key in old_keys:
        server.set(key, bytes(128 * KIB + pieces.CHECKSUM_BYTES))
    server.config_set("maxmemory", server.info("memory")["used_memory"] - MIB)
    pod = Writer(url, [128 * KIB])
    async with kept(redis_server, url) as store:
        await pod.write_and_report(store, 4 * MIB)
        await settle(store)
    assert pod.faults == {}
    assert len(server.keys(f"{RedisBackend.PREFIX}{'0' * 32}-*")) == 32
    assert 0 < server.exists(*old_keys) < len(old_keys)


def test_a_pieces_footprint_is_what_the_server_allocates(serve):
    url, server = serve(0)
    backend = open_backend(url)
    backend.spare_bytes()
    for size_bytes in [33, 1000, 4096 + 32, *(each + 1 for each in CLASSES), *(each - 64 for each in CLASSES)]:
        backend.put(name := f"{entry_name('0' * 32, 0, bytes(32))}-0of1", memoryview(bytes(size_bytes)))
        allocated_bytes = server.memory_usage(backend.PREFIX + name)
        assert 0 <= backend.footprint_bytes(name, size_bytes) - allocated_bytes <= room.KEY_BYTES + room.PAGE_BYTES


def test_with_no_evictor_writes_are_dropped_before_the_server_is_full(serve):
    url, server = serve(16 * MIB)
    backend = open_backend(url)
    with pytest.raises(room.StoreFull):
        for number in range(16):
            backend.put(str(number), memoryview(bytes(MIB)))
    writer = Writer(url, [MIB])
    writer._held["entry"] = Copy("entry", (0,), slots=(2 * MIB,))
    assert +writer.pieces.write(["entry"], time.monotonic() + 0.1).faults == {"dropped_writes": 1}
    assert server.info("memory")["used_memory_peak"] < 16 * MIB


def test_room_that_a_killed_writer_reserved_comes_back(serve):
    url, server = serve(16 * MIB)
    now_s, _ = server.time()
    server.zadd(room.RESERVATIONS_KEY, {f"{16 * MIB}:killed": now_s + 600})
    with pytest.raises(room.StoreFull):
        open_backend(url).put("piece", memoryview(b"page"))
    server.zadd(room.RESERVATIONS_KEY, {f"{16 * MIB}:killed": now_s})
    open_backend(url).put("piece", memoryview(b"page"))
    assert not server.exists(room.RESERVATIONS_KEY)


def test_a_piece_that_can_never_fit_is_refused_by_name(serve, caplog):
    caplog.set_level("WARNING")
    url, server = serve(8 * MIB)
    assert Writer(url, [4 * MIB]).write(1).faults == {"store_errors": 1, "dropped_writes": 1}
    assert "maxmemory is too small for a piece of 4,194,336 bytes" in caplog.text
    assert not server.exists(room.WANTED_KEY)


def test_an_account_that_may_not_ask_for_info_can_still_write(serve):
    url, server = serve(16 * MIB)
    server.execute_command("ACL", "SETUSER", "default", "-info")
    backend = open_backend(url)
    backend.put("piece", memoryview(b"page"))
    assert (backend.get("piece"), backend.spare_bytes()) == (b"page", {})


async def test_a_server_that_others_have_filled_is_named_until_it_has_room(serve, redis_server, monkeypatch):
    monkeypatch.setattr(evictor, "FULL_FOR_S", 0)
    url, server = serve(0)
    server.set("other", bytes(16 * MIB))
    server.config_set("maxmemory", 16 * MIB)
    async with kept(redis_server, url) as store:
        assert "has no room" in (await store.state()).problem
        server.delete("other")

        async def is_mended():
            return not (await store.state()).problem

        await eventually(is_mended)
