import asyncio
from contextlib import AsyncExitStack

import pytest
from msgspec import msgpack

from cluster.index import leases
from cluster.index.mirror import Mirror
from cluster.index.schema import STORE_LAYOUT, KeeperState, StoreNews
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.store import keeper
from cluster.store.backends import FolderBackend, open_backend
from cluster.store.names import Piece, entry_name, listed_key
from tests.support.fake import NAMES, eventually, running


def entry(number):
    return entry_name("0" * 32, 0, bytes([number]) * 32)


class Store(AsyncExitStack):
    def __init__(self, index_url, backend, empty):
        super().__init__()
        self.redis, self.backend, self.empty = leases.connect(index_url), backend, empty
        self.mirror = Mirror(self.redis, NAMES.of_store, print)

    async def keep(self, budget_bytes=300):
        for work in (keeper.Keeper(self.redis, NAMES, self.backend, budget_bytes).run(), self.mirror.run()):
            await self.enter_async_context(running(work))
        await eventually(self.state)

    async def state(self):
        records = await leases.read(self.redis, NAMES, "keepers")
        return next((msgpack.decode(record, type=KeeperState) for record in records.values()), None)

    async def write(self, number, rank=0, ranks=1):
        name = str(Piece(entry(number), rank, ranks))
        self.backend.put(name, memoryview(bytes(100)))
        await self.tell(StoreNews([(name, 100)]))

    async def tell(self, news):
        await self.redis.rpush(NAMES.store_inbox, msgpack.encode(news))

    async def lists(self, *numbers):
        wanted = {listed_key(entry(number)) for number in numbers}
        holders = self.mirror.holders
        await eventually(lambda: STORE_LAYOUT in holders and holders[STORE_LAYOUT].masks[0][0].keys() == wanted)


@pytest.fixture(params=["redis", "folder"])
async def store(request, redis_server, tmp_path):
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


async def test_a_new_keeper_finds_what_is_stored_and_notices_an_emptied_store(store):
    await store.write(1)
    await store.redis.flushall()
    await store.redis.rpush(NAMES.store_inbox, b"unreadable")
    await store.keep(budget_bytes=None)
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


def test_a_folders_other_files_are_neither_counted_nor_deleted(tmp_path):
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab" / "thesis.txt").write_text("mine")
    backend = FolderBackend(tmp_path)
    backend.put(name := f"{entry(1)}-0of1", memoryview(b"page"))
    assert backend.scan() == {name: 4}
    backend.delete([name, "thesis.txt"])
    assert backend.scan() == {} and (tmp_path / "ab" / "thesis.txt").read_text() == "mine"
