import pytest

from tests.support.fake import FakeCluster, settled


@pytest.fixture
async def fleet(redis_server):
    async with FakeCluster(redis_server.url) as cluster:
        yield cluster


@pytest.fixture
async def pods(fleet):
    return [await fleet.add_pod("a"), await fleet.add_pod("b")]


@pytest.fixture
async def http(fleet, pods):
    client = await fleet.add_router(pods=2)
    await settled(client)
    return client
