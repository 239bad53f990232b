"""vLLM's cache events, turned into ours."""

import time
from typing import Any

from vllm.distributed.kv_events import KVEventBatch

from cluster.config.patching import replace_name
from cluster.engine.inspect import pool_snapshot
from cluster.errors import Unsupported
from cluster.prefix.keys import short_key
from cluster.protocol.reports import Event


class EventTap:
    """Stands in for the scheduler's event publisher, and passes everything on to it.

    vLLM's own publisher can drop events, has no snapshot, and is not ordered with the answers.
    """

    def __init__(self, scheduler: Any) -> None:
        self._manager = scheduler.kv_cache_manager
        if not self._manager.block_pool.enable_kv_cache_events:
            raise Unsupported("KV cache events are off")
        pool_snapshot(self._manager.block_pool)  # tries its private names now, not in the middle of a step
        self.waiting: list[Any] = []
        self._publisher = replace_name(scheduler, "kv_event_publisher", self)

    def publish(self, batch: Any) -> None:
        self.waiting += batch.events
        self._publisher.publish(batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._publisher, name)

    def take(self) -> tuple[list[Event], int]:
        """Also returns how many could not be read. The device's contents are then taken from the pool itself."""
        events = []
        unreadable = 0
        for raw in self.waiting:
            try:
                events += self._read(raw)
            except (AttributeError, KeyError, TypeError):
                unreadable += 1
        self.waiting.clear()
        return events + (self.snapshot() if unreadable else []), unreadable

    def snapshot(self) -> list[Event]:
        # It covers the events that still wait in the pool, so only other readers get those.
        if covered := self._manager.take_events():
            self._publisher.publish(KVEventBatch(ts=time.time(), events=covered))
        return pool_snapshot(self._manager.block_pool)

    def _read(self, raw: Any) -> list[Event]:
        name = type(raw).__name__
        if name == "AllBlocksCleared":  # it names no tier, but the pool's own never gets here: a reset takes a snapshot
            return [Event("clear", medium="connector")]
        action: Any = {"BlockStored": "store", "BlockRemoved": "remove"}[name]
        keys = [short_key(block_hash) for block_hash in raw.block_hashes]
        if raw.medium == "GPU":  # on every platform
            return [Event(action, int(raw.group_idx), keys)] if keys else []
        every_group = range(len(self._manager.kv_cache_config.kv_cache_groups))
        groups = every_group if raw.group_idx is None else [int(raw.group_idx)]
        return [Event(action, group, keys, str(raw.medium).lower()) for group in groups]
