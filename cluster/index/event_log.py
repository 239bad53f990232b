"""The last things that happened to the cluster, from the newest."""

import time
from typing import Literal

from msgspec import Struct, field, msgpack

from cluster.index import leases
from cluster.index.history import decode_all
from cluster.index.schema import RECORDS_KEPT_S, Names

KEPT_EVENTS = 200
ENDED_KEPT_S = 600  # until every router has seen that the pod is gone
EventKind = Literal["ready", "drained", "died", "lost", "scaled", "command", "router_stopped", "proxy_restarted"]


class ClusterEvent(Struct):
    kind: EventKind
    message: str
    pod: str | None = None
    group: str | None = None
    at: float = field(default_factory=time.time)


async def add_event(
    redis: leases.Client, names: Names, kind: EventKind, message: str, pod: str | None = None, group: str | None = None
) -> None:
    if kind in ("drained", "died", "lost"):
        # Each router notices a lost pod, and some notice it after its actor has said how it ended.
        is_news = await redis.set(names.key("pods", pod or "", "ended"), kind, nx=True, ex=ENDED_KEPT_S)
        if kind == "lost" and not is_news:
            return
    pipe = redis.pipeline().lpush(names.events, msgpack.encode(ClusterEvent(kind, message, pod, group)))
    await pipe.ltrim(names.events, 0, KEPT_EVENTS - 1).expire(names.events, RECORDS_KEPT_S).execute()


async def read_events(redis: leases.Client, names: Names) -> list[ClusterEvent]:
    records = await redis.lrange(names.events, 0, -1)
    return list(decode_all(dict(enumerate(records)), ClusterEvent).values())
