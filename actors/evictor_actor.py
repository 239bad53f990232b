"""The shared store's evictor: one Serve replica, which takes no requests."""

import asyncio

from cluster.config.settings import Config
from cluster.index import leases
from cluster.index.schema import Names
from cluster.pool.store import evictor
from cluster.pool.store.backends import open_backend


class EvictorActor:
    async def __init__(self, config: Config, secret: str) -> None:  # type: ignore[misc]
        assert config.redis and config.store
        work = evictor.StoreEvictor(
            leases.connect(config.redis), Names(config.name), open_backend(config.store), config.store_size, secret
        )
        self._running = asyncio.create_task(work.run())

    def check_health(self) -> None:
        if self._running.done():
            self._running.result()
