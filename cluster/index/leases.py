"""Membership: a set of ids, and for each a record that expires unless it is renewed."""

import asyncio
from typing import Literal

from msgspec import Struct, msgpack
from redis import OutOfMemoryError
from redis.asyncio.client import Pipeline

from cluster.index.redis_client import Client as Client
from cluster.index.redis_client import ReplicaError, async_client
from cluster.index.schema import LEASE_S, Failure, Names

Kind = Literal["pods", "starting", "failures", "routers", "evictors"]
TIMEOUT_S = 2.0
BUSY_S = 2
FAILURE_KEPT_S = 600


def connect(url: str) -> Client:
    return async_client(url, TIMEOUT_S)


def describe(error: Exception) -> str:
    """Why Redis cannot be used, for status."""
    if isinstance(error, ReplicaError):
        return "it is read-only, as a replica is. Its address must lead to the primary."
    if isinstance(error, OutOfMemoryError):
        return "it is out of memory, and refuses writes. Raise its `maxmemory`, or free some."
    return str(error) or type(error).__name__


def not_cancelled() -> bool:
    """The condition of a loop that calls Redis: on Python 3.11, redis-py's `wait_for` can swallow a cancellation."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    return True


def renew(pipe: Pipeline, names: Names, kind: Kind, member: str, record: Struct, lease_s: int = LEASE_S) -> Pipeline:
    pipe.set(names.key(kind, member), msgpack.encode(record), ex=lease_s)
    pipe.sadd(names.key(kind), member)
    pipe.expire(names.key(kind), lease_s)
    return pipe


async def renew_failure(redis: Client, names: Names, member: str, failure: Failure) -> None:
    """For a problem that lapses unless it is renewed. The list of failures is kept for longer."""
    pipe = renew(redis.pipeline(), names, "failures", member, failure, FAILURE_KEPT_S)
    pipe.expire(names.key("failures", member), LEASE_S)
    await pipe.execute()


def extend_pod(pipe: Pipeline, names: Names, pod: str) -> Pipeline:
    """For the actor of a pod that is too busy to write. It keeps what the pod last wrote, and marks the pod as busy."""
    pipe.set(names.key("busy", pod), b"", ex=BUSY_S)
    for key in (names.key("pods"), names.key("pods", pod), names.snapshot(pod), names.updates(pod)):
        pipe.expire(key, LEASE_S)
    return pipe


async def is_busy(redis: Client, names: Names, pod: str) -> bool:
    return bool(await redis.exists(names.key("busy", pod)))


async def read(redis: Client, names: Names, kind: Kind) -> dict[str, bytes]:
    """The live members' records. It also takes expired members off the list."""
    members = sorted(member.decode() for member in await redis.smembers(names.key(kind)))
    if not members:
        return {}
    records = dict(zip(members, await redis.mget([names.key(kind, member) for member in members]), strict=True))
    if expired := [member for member, record in records.items() if record is None]:
        await redis.srem(names.key(kind), *expired)
    return {member: record for member, record in records.items() if record is not None}
