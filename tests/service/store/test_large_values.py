"""No call that holds the GIL is given a whole piece. `scripts.bench_lock` times what these tests count."""

import mmap
import socket
import threading
import tracemalloc
from random import Random

import pytest
from redis import Redis
from redis import exceptions as redis_errors

from cluster.pool.store.backends import RedisBackend, open_backend
from cluster.pool.store.large_values import get_value
from tests.support.tls import tls_redis

LARGE = Random(0).randbytes(1000) * 50_000
MAX_COPIED_BYTES = 256 << 10


@pytest.fixture(params=["redis", "rediss", "resp3", "folder"])
def backend(request, tmp_path):
    if request.param == "rediss":
        with tls_redis(tmp_path) as server:
            yield open_backend(server.tls_url)
    elif request.param == "folder":
        yield open_backend(str(tmp_path))
    else:
        yield open_backend(request.getfixturevalue("redis_server").url + "?protocol=3" * (request.param == "resp3"))


def test_a_piece_of_50_mb_is_never_copied_into_or_out_of_an_object_of_pythons(backend):
    """Python and hiredis allocate what they copy to, and Python frees it, with the GIL held."""
    backend.put("first-00", memoryview(b"connected"))
    tracemalloc.start()
    try:
        backend.put("large-00", memoryview(LARGE))
        piece = backend.get("large-00")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < MAX_COPIED_BYTES
    assert isinstance(piece.obj, mmap.mmap) and bytes(piece) == LARGE


def test_values_of_any_content_come_back_whole_one_after_another(backend):
    values = [b"", b"\r\n", b"$-1\r\n", b"-ERR\r\n" * 5000, LARGE[:8190], LARGE[:8192]]
    for number, value in enumerate(values):
        backend.put(f"value{number}-00", memoryview(value))
    assert backend.get("absent-00") is None
    assert [backend.get(f"value{number}-00") for number in range(len(values))] == values
    assert backend.has(["value0-00", "absent-00"]) == [True, False]


def test_a_piece_is_the_plain_string_that_any_client_reads_and_writes(redis_server):
    backend, redis = RedisBackend(redis_server.url), Redis.from_url(redis_server.url)
    redis.set("warmpod:store:old-00", LARGE[:100_000])
    backend.put("new-00", backend.get("old-00"))
    assert redis.get("warmpod:store:new-00") == LARGE[:100_000]
    assert set(redis.keys()) == {b"warmpod:store:old-00", b"warmpod:store:new-00"}  # and no reservation


def test_a_servers_refusal_is_raised_and_the_next_read_works(redis_server):
    backend = RedisBackend(redis_server.url)
    Redis.from_url(redis_server.url).rpush("warmpod:store:list-00", "item")
    with pytest.raises(redis_errors.ResponseError, match="WRONGTYPE"):
        backend.get("list-00")
    assert backend.get("absent-00") is None


@pytest.mark.parametrize(
    ("reply", "hangs_up", "error"),
    [
        (b"$100\r\nshort", True, redis_errors.ConnectionError),
        (b"$10", True, redis_errors.ConnectionError),
        (b"$100\r\nshort", False, redis_errors.TimeoutError),
        (b"+OK\r\n", False, redis_errors.InvalidResponse),
    ],
)
def test_a_reply_that_is_not_a_whole_value_is_an_error_and_ends_its_connection(reply, hangs_up, error):
    def answer():
        with listener.accept()[0] as connection:
            connection.recv(1000)
            connection.sendall(reply)
            if not hangs_up:
                connection.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=answer, daemon=True)
        server.start()
        url = f"redis://127.0.0.1:{listener.getsockname()[1]}"
        redis = Redis.from_url(url, socket_timeout=10 if hangs_up else 1, protocol=2, driver_info=None)
        with pytest.raises(error):
            get_value(redis, "key")
        server.join(10)
        assert not server.is_alive()
