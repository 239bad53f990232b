"""A cache that the renderer's threads can share."""

import threading
from collections.abc import Iterable
from typing import Any, TypeVar

from cachetools import LRUCache

K = TypeVar("K")
V = TypeVar("V")


class SharedCache(LRUCache[K, V]):
    """Read it with `get`: between two calls, another thread may evict."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lock = threading.RLock()

    def get(self, key: K, default: Any = None) -> Any:
        with self._lock:
            try:
                return self[key]  # a long chat asks a hundred times, and the library's `get` looks twice
            except KeyError:
                return default

    def take_first(self, keys: Iterable[K]) -> V | None:
        with self._lock:
            return next((self.pop(key) for key in keys if key in self), None)

    def __setitem__(self, key: K, value: V) -> None:
        with self._lock:
            super().__setitem__(key, value)
