import asyncio
from contextlib import AsyncExitStack

import pytest
from msgspec import msgpack

from cluster.index import leases
from cluster.index.mirror import Mirror
from cluster.index.publisher import Publisher
from cluster.index.schema import STORE_LAYOUT, EvictorState
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.pool.store import catalog, evictor
from cluster.pool.store.backends import FolderBackend, open_backend
from cluster.pool.store.names import Piece, entry_name, listed_key
from cluster.prefix.holdings import Holdings
from cluster.protocol.reports import StoreNews
from tests.support.fake import NAMES, eventually, info, running


def entry(number):
    return entry_name("0" * 32, 0, bytes([number]) * 32)


class Store(AsyncExitStack):
    def __init__(self, index_url, backend, empty):
        super().__init__()
        self.redis, self.backend, self.empty = leases.connect(index_url), backend, empty
        self.index_url = index_url
        self.mirror = Mirror(self.redis, NAMES.of_store, print)

    async def keep(self, pieces=3):
        self.backend.spare_bytes()  # so that it knows its servers' allocators
        self.piece_bytes = self.backend.footprint_bytes(f"{entry(0)}-0of1", 100)
        budget_bytes = pieces and pieces * self.piece_bytes
        for work in (evictor.StoreEvictor(self.redis, NAMES, self.backend, budget_bytes).run(), self.mirror.run()):
            await self.enter_async_context(running(work))
        await eventually(self.state)

    async def state(self):
        records = await leases.read(self.redis, NAMES, "evictors")
        return next((msgpack.decode(record, type=EvictorState) for record in records.values()), None)

    async def has_problem(self, words):
        async def is_named():
            problem = (await self.state()).problem
            return words in (problem or "") if words else problem is None

        await eventually(is_named)

    async def write(self, number, rank=0, ranks=1):
        name = str(Piece(entry(number), rank, ranks))
        self.backend.put(name, memoryview(bytes(100)))
        await self.tell(StoreNews([(name, 100)]))

    async def tell(self, news):
        await self.redis.xadd(NAMES.store_inbox, {"news": msgpack.encode(news)})

    async def lists(self, *numbers):
        wanted = {listed_key(entry(number)) for number in numbers}
        holders = self.mirror.holders
        await eventually(lambda: STORE_LAYOUT in holders and holders[STORE_LAYOUT].masks[0][0].keys() == wanted)


@pytest.fixture(params=["redis", "folder"])
async def store(request, redis_server, tmp_path, monkeypatch):
    monkeypatch.setattr(evictor, "UNLIST_AFTER_S", 0)
    url, server = start_redis(ensure_redis(print), tmp_path)
    backend = open_backend(url if request.param == "redis" else str(tmp_path))
    async with Store(redis_server.url, backend, lambda: backend.delete(list(backend.scan()))) as started:
        yield started
    server.kill()
    server.wait()


async def test_the_least_recently_used_entries_leave_to_keep_the_budget(store):
    await store.keep()
    for number in (1, 2, 3):
        await store.write(number)
    await store.tell(StoreNews([(f"{entry(1)}-0of1", 0)]))
    await store.write(4)
    await store.lists(1, 3, 4)
    assert store.backend.has([f"{entry(number)}-0of1" for number in (1, 2, 3, 4)]) == [True, False, True, True]
    assert store.backend.get(f"{entry(2)}-0of1") is None


async def test_an_entry_is_listed_only_while_every_rank_has_its_piece(store):
    await store.keep()
    await store.write(1, 0, 2)
    await store.write(2)
    await store.lists(2)
    await store.write(1, 1, 2)
    await store.lists(1, 2)
    await store.tell(StoreNews(lost=[f"{entry(1)}-0of2"]))
    await store.lists(2)


async def test_a_new_evictor_finds_what_is_stored_and_notices_an_emptied_store(store):
    await store.write(1)
    await store.redis.flushall()
    await store.redis.xadd(NAMES.store_inbox, {"news": b"unreadable"})
    await store.keep(pieces=None)
    await store.lists(1)
    assert (await store.state()).budget_bytes > 1 << 20
    store.empty()
    await store.lists()


async def test_a_failing_store_is_reported_and_listed_again_when_it_is_back(store, monkeypatch):
    await store.keep()
    await store.write(1)
    await store.lists(1)

    def fail(names):
        raise OSError("unplugged")

    with monkeypatch.context() as patch:
        patch.setattr(store.backend, "has", fail)
        await store.lists()
        await asyncio.sleep(0.3)
        assert "unplugged" in (await store.state()).problem
    await store.lists(1)


def time_out(*_):
    raise TimeoutError("timed out")


async def fill(store):
    """From the least recently used: 4, 2, 6, 1, 5, 3."""
    await store.keep(pieces=6)
    for number in (4, 2, 6, 1, 5, 3):
        await store.write(number)
    await store.lists(1, 2, 3, 4, 5, 6)


async def expect_evictions(store, *numbers):
    held = set(numbers)
    await store.lists(*held)
    for new, evicted in enumerate(numbers[:-1], 10):
        await store.write(new)
        held ^= {new, evicted}
        await store.lists(*held)


@pytest.mark.parametrize("fault", ["all of it times out", "one server times out"])
async def test_the_order_of_use_outlasts_a_timeout_of_the_store(store, monkeypatch, fault):
    monkeypatch.setattr(evictor, "SCAN_EVERY_S", 0)
    await fill(store)
    with monkeypatch.context() as patch:
        if fault == "all of it times out":
            patch.setattr(store.backend, "has", time_out)
            await store.lists()
        else:
            patch.setattr(store.backend, "scan", lambda: {f"{entry(number)}-0of1": 100 for number in (1, 2, 3)})
            await store.lists(1, 2, 3)
        await store.tell(StoreNews([(f"{entry(6)}-0of1", 0)]))
    await expect_evictions(store, 4, 2, 1, 5, 3, 6)


async def test_an_entry_whose_deletion_timed_out_is_still_the_first_to_go(store, monkeypatch):
    monkeypatch.setattr(evictor, "SCAN_EVERY_S", 0)
    await fill(store)
    delete = store.backend.delete

    def time_out_unseen(names):
        """As one server of several does."""
        store.backend.delete = delete

    store.backend.delete = time_out_unseen
    await store.write(7)
    await eventually(lambda: store.backend.has([f"{entry(4)}-0of1"]) == [False])
    await expect_evictions(store, 2, 6, 1, 5, 3, 7)


async def test_a_use_during_a_timeout_of_the_index_still_counts(store):
    await fill(store)
    pod = Publisher(leases.connect(store.index_url), NAMES, info("a"))
    pipeline = pod._redis.pipeline

    def failing_pipeline():
        pipe, pod._redis.pipeline = pipeline(), pipeline
        pipe.execute = time_out
        return pipe

    pod._redis.pipeline = failing_pipeline
    pod.store_news.append(StoreNews([(f"{entry(4)}-0of1", 0)]))
    async with running(pod.run()):
        await pod.flush()
    await expect_evictions(store, 2, 6, 1, 5, 3, 4)


def test_what_is_lost_or_evicted_for_good_is_forgotten(monkeypatch):
    monkeypatch.setattr(catalog, "PLACES_KEPT_S", 0)
    listing, names = catalog.Catalog(Holdings(STORE_LAYOUT), lambda name: ""), [f"{entry(n)}-0of1" for n in range(3)]
    listing.apply_scan(dict.fromkeys(names, 100))
    assert listing.evict({"": 200}) == names[:1]
    listing.apply_scan({names[2]: 100})
    listing.apply_scan({names[2]: 100, names[1]: 100, names[0]: 100})  # written anew by another cluster
    assert listing.evict({"": 0}) == names[::-1]


def test_a_folders_other_files_are_neither_counted_nor_deleted(tmp_path):
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab" / "thesis.txt").write_text("mine")
    backend = FolderBackend(tmp_path)
    backend.put(name := f"{entry(1)}-0of1", memoryview(b"page"))
    assert backend.scan() == {name: 4}
    backend.delete([name, "thesis.txt"])
    assert backend.scan() == {} and (tmp_path / "ab" / "thesis.txt").read_text() == "mine"


async def test_one_slow_answer_unlists_nothing(store, monkeypatch):
    monkeypatch.setattr(evictor, "UNLIST_AFTER_S", 600)
    await fill(store)
    has, scans = store.backend.has, []

    def time_out_once(names):
        store.backend.has = has
        time_out()

    monkeypatch.setattr(store.backend, "scan", lambda: scans.append(1) or {})
    store.backend.has = time_out_once
    await eventually(lambda: store.backend.has is has)
    await expect_evictions(store, 4, 2, 6, 1, 5, 3)
    assert not scans
