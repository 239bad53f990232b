"""The routers that share this one's work. Their number changes with their load."""

import asyncio
from contextlib import suppress

from redis import RedisError

from cluster.index import leases
from cluster.index.history import decode_all
from cluster.index.schema import LEASE_S, RENEW_S, Names, RouterState

SILENT_S = 3 * RENEW_S  # a dead router's lease lasts longer, and its successor must not wait for that


class RouterCount:
    def __init__(self, redis: leases.Client, names: Names, own_id: str, least: int) -> None:
        self._redis = redis
        self._names = names
        self._own_id = own_id
        self._least = least
        self.ready_others = 0

    def __call__(self) -> int:
        """With this one. A router that is missing from the least will soon be back, and keeps its share."""
        return max(self.ready_others + 1, self._least)

    async def read(self) -> None:
        with suppress(RedisError, OSError):  # the mirror reports it
            routers = decode_all(await leases.read(self._redis, self._names, "routers"), RouterState)
            pipe = self._redis.pipeline()
            for name in (name for name, each in routers.items() if each.ready and name != self._own_id):
                pipe.pttl(self._names.key("routers", name))
            self.ready_others = sum(LEASE_S - left_ms / 1000 < SILENT_S for left_ms in await pipe.execute())

    async def run(self) -> None:
        while leases.not_cancelled():
            await asyncio.sleep(RENEW_S)
            await self.read()
