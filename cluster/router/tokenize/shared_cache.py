"""A cache that the renderer's threads can share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class SharedCache(Generic[K, V]):
    """It evicts the least recently used. A long chat reads it a thousand times, for which cachetools is too slow."""

    def __init__(self, max_size: int, size_of: Callable[[V], int] = lambda value: 1) -> None:
        self._max_size = max_size
        self._size_of = size_of
        self._size = 0
        self._entries: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        with self._lock:
            if (value := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return value

    def __setitem__(self, key: K, value: V) -> None:
        """A value that is larger than the whole cache is not kept."""
        if self._size_of(value) > self._max_size:
            return
        with self._lock:
            if key in self._entries:
                self._size -= self._size_of(self._entries.pop(key))
            self._entries[key] = value
            self._size += self._size_of(value)
            while self._size > self._max_size:
                self._size -= self._size_of(self._entries.popitem(last=False)[1])

    def update(self, entries: Mapping[K, V]) -> None:
        for key, value in entries.items():
            self[key] = value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._size = 0
