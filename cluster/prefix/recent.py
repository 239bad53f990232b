"""A set of bounded size."""

from collections.abc import Iterable


class Recent:
    """Holds the last `max_keys / 2` keys that were added, and up to as many before them."""

    def __init__(self, max_keys: int) -> None:
        self._generation_keys = max_keys // 2
        self._new: set[int] = set()
        self._old: set[int] = set()

    def __contains__(self, key: object) -> bool:
        return key in self._new or key in self._old

    def __len__(self) -> int:
        return len(self._new) + len(self._old)

    def is_new(self, key: int) -> bool:
        """Adding it again would change nothing."""
        return key in self._new

    def add(self, keys: Iterable[int]) -> None:
        self._new.update(keys)
        if len(self._new) >= self._generation_keys:
            self._old = self._new
            self._new = set()
