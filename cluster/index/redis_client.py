"""Every client of Redis, for the index and for the store. They fail soon, and follow a failover.

A primary that is demoted may keep its connections open, while its name now leads to another server. So a client
that is told READONLY closes its connections, and its next call looks the name up again.
"""

from typing import Any

import redis
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

Client = Any  # redis-py types each reply as bytes or text, whichever the client gives; ours give bytes


class ReplicaError(redis.ConnectionError):
    """The server was read-only. It is no `ResponseError`, after which a pipeline would read on from the connection."""


def async_client(url: str, timeout_s: float) -> Client:
    """It never repeats a command, since its callers know how to recover."""
    client = _client(redis.asyncio.Redis, url, timeout_s, redis.asyncio.retry.Retry(NoBackoff(), 0))
    pool = client.connection_pool

    class FollowsFailover(pool.connection_class):  # type: ignore[misc, name-defined]
        async def read_response(self, *args: Any, **options: Any) -> Any:
            try:
                return await super().read_response(*args, **options)
            except redis.ResponseError as error:
                if not _is_read_only(error):
                    raise
                await self.disconnect(nowait=True)
                await pool.disconnect(inuse_connections=False)
                raise ReplicaError("it is a read-only replica") from error

    pool.connection_class = FollowsFailover
    return client


def blocking_client(url: str, timeout_s: float, retries: int = 0) -> Client:
    """A command is repeated only if its connection fails, and never after a timeout."""
    retry = redis.retry.Retry(NoBackoff(), retries, supported_errors=(redis.ConnectionError,))
    client = _client(redis.Redis, url, timeout_s, retry)
    pool = client.connection_pool

    class FollowsFailover(pool.connection_class):  # type: ignore[misc, name-defined]
        def read_response(self, *args: Any, **options: Any) -> Any:
            try:
                return super().read_response(*args, **options)
            except redis.ResponseError as error:
                if not _is_read_only(error):
                    raise
                self.disconnect()
                pool.disconnect(inuse_connections=False)
                raise ReplicaError("it is a read-only replica") from error

    pool.connection_class = FollowsFailover
    return client


def _client(kind: Any, url: str, timeout_s: float, retry: object) -> Client:
    """A server older than 6.0 would refuse the greeting of protocol 3, and could then not be named as too old."""
    return kind.from_url(url, socket_timeout=timeout_s, socket_connect_timeout=timeout_s, retry=retry, protocol=2)


def _is_read_only(error: redis.ResponseError) -> bool:
    """Before 7.0, Redis wraps the error of a script's command in one of its own."""
    return isinstance(error, redis.ReadOnlyError) or "-READONLY" in str(error)
