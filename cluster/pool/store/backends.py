"""Where pieces live: one or several Redis or Valkey servers, or a folder."""

from pathlib import Path

from cluster.config.store_urls import store_urls
from cluster.pool.store.room import REDIS_FILL
from cluster.pool.store.servers import Backend, FolderBackend, RedisBackend
from cluster.pool.store.sharded import ShardedBackend

__all__ = ["REDIS_FILL", "Backend", "FolderBackend", "RedisBackend", "open_backend"]


def open_backend(location: str) -> Backend:
    urls = store_urls(location)
    if len(urls) > 1:
        return ShardedBackend(urls)
    return RedisBackend(location) if urls else FolderBackend(Path(location))
