"""The routers that share this one's work. Their number changes with their load."""

import asyncio
from contextlib import suppress

from redis import RedisError

from cluster.index import leases
from cluster.index.history import decode_all
from cluster.index.schema import RENEW_S, Names, RouterState


class RouterCount:
    def __init__(self, redis: leases.Client, names: Names, own_id: str, least: int) -> None:
        self._redis, self._names, self._own_id, self._least = redis, names, own_id, least
        self.ready_others = 0

    def __call__(self) -> int:
        """With this one. A router that is missing from the least will soon be back, and keeps its share."""
        return max(self.ready_others + 1, self._least)

    async def read(self) -> None:
        with suppress(RedisError, OSError):  # the mirror reports it
            routers = decode_all(await leases.read(self._redis, self._names, "routers"), RouterState)
            self.ready_others = sum(each.ready for name, each in routers.items() if name != self._own_id)

    async def run(self) -> None:
        while leases.not_cancelled():
            await asyncio.sleep(RENEW_S)
            await self.read()
