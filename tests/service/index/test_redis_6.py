"""The index and the store ask nothing of Redis that Ubuntu 22.04's 6.0 lacks."""

import pytest
from redis import Redis

from cluster.index import leases
from cluster.index.redis_support import parse_version
from cluster.pool.store.backends import open_backend
from cluster.pool.store.evictor import StoreEvictor
from tests.support.fake import NAMES, FakeCluster, eventually, running, settled


def release(url):
    with Redis.from_url(url) as redis:
        return parse_version(redis.info("server")["redis_version"])


def later_words(entry, word, inside_a_later_one=False):
    """The words that came after 6.0, in an entry of COMMAND DOCS and its arguments."""
    is_later = inside_a_later_one or parse_version(entry.get("since", "1.0")) > (6, 0)
    inner = (later_words(each, each.get("token"), is_later) for each in entry.get("arguments", []))
    return ({word} if is_later else set()).union(*inner)


async def test_pods_routers_the_store_and_its_evictor_send_no_command_or_option_that_came_after_6_0(redis_server):
    url = redis_server.url
    if release(url) < (7, 0):
        pytest.skip("COMMAND DOCS came with Redis 7")
    redis = Redis.from_url(url, protocol=3, decode_responses=True)
    redis.config_set("slowlog-log-slower-than", 0, "slowlog-max-len", 100_000)  # it then records every command
    async with FakeCluster(url) as fleet:
        await fleet.add_pod("a")
        http = await fleet.add_router(pods=1)
        await http.post("/v1/completions", json={"model": "fake", "prompt": "x" * 64})
        await settled(http)
        await http.get("/metrics")
    store = open_backend(url)
    store.put("piece", memoryview(b"data"))
    store.has(list(store.scan()))
    store.delete(["piece"])
    async with leases.connect(url) as index, running(StoreEvictor(index, NAMES, store, None).run()):
        await eventually(lambda: leases.read(index, NAMES, "evictors"))

    with Redis.from_url(url) as undecoded:
        sent = [each["command"].decode(errors="replace").split() for each in undecoded.slowlog_get(100_000)]
    names = {words[0].upper() for words in sent}
    assert {"XTRIM", "XREAD", "EVAL"} <= names
    redis.response_callbacks.pop("COMMAND")
    for name, entry in redis.execute_command("COMMAND", "DOCS", *names).items():
        used = {word.upper() for words in sent if words[0].upper() == name.upper() for word in words}
        assert not used & later_words(entry, name.upper()), name
