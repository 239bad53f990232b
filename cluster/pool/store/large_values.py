"""Redis's GET and SET for values of many megabytes, which go straight between a buffer and the socket.

redis-py copies a whole value in one call to hiredis, which holds the GIL. No step of the model can start meanwhile.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from redis import exceptions as redis_errors
from redis.connection import DefaultParser

from cluster.pool.buffers import new_buffer

T = TypeVar("T")
END = b"\r\n"
NO_VALUE = (b"$-1\r\n", b"_\r\n")  # in RESP2, and in RESP3, which a URL may ask for
MAX_LINE_BYTES = 4096


def get_value(redis: Any, key: str) -> memoryview | None:
    def get(connection: Any) -> memoryview | None:
        connection.send_command("GET", key)
        try:
            with connection._sock.makefile("rb") as reply:
                return _read_value(reply)
        except TimeoutError as error:
            raise redis_errors.TimeoutError("Timeout reading from socket") from error
        except OSError as error:
            raise redis_errors.ConnectionError(f"Error while reading from socket: {error}") from error

    return _on_a_connection(redis, get)


def set_value(redis: Any, key: str, value: memoryview, then: tuple[str, ...]) -> None:
    """The command `then` goes in the same round trip, and runs even if the server refuses the value."""
    start = b"*3\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n" % (len(key.encode()), key.encode(), len(value))

    def set_(connection: Any) -> None:
        connection.send_packed_command([start, value, b"".join([END, *connection.pack_command(*then)])])
        try:
            connection.read_response()
        except redis_errors.ResponseError:
            connection.read_response()
            raise
        connection.read_response()

    _on_a_connection(redis, set_)


def _on_a_connection(redis: Any, exchange: Callable[[Any], T]) -> T:
    """With the client's own rule for retries."""
    connection = redis.connection_pool.get_connection()
    try:
        result: T = connection.retry.call_with_retry(lambda: exchange(connection), lambda _: connection.disconnect())
        return result
    except BaseException:
        connection.disconnect()  # a part of the reply may be unread
        raise
    finally:
        redis.connection_pool.release(connection)


def _read_value(reply: Any) -> memoryview | None:
    line = reply.readline(MAX_LINE_BYTES)
    if not line.endswith(END):
        raise redis_errors.ConnectionError("Connection closed by server.")
    if line in NO_VALUE:
        return None
    kind = line[:1]
    text = line[1:].removesuffix(END)
    if kind == b"-":
        raise DefaultParser.parse_error(text.decode(errors="replace"))
    if kind != b"$" or not text.isdigit():
        raise redis_errors.InvalidResponse(f"Protocol error: {line[:80]!r}")
    value = new_buffer(int(text))
    if reply.readinto(value) < len(value) or reply.read(len(END)) != END:
        raise redis_errors.ConnectionError("Connection closed by server.")
    return value
