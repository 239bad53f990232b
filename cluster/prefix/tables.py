"""Tables from a key to the pods that hold it, as a bit mask.

Python rebuilds a dict in one call whenever enough keys have been added, even if as many were removed. For millions of
keys that would stop a router for tenths of a second. So a table that has grown large is split into many small dicts.
"""

from collections.abc import Iterable, Sequence
from itertools import repeat

MAX_WHOLE_KEYS = 690_000  # the rebuild of a dict with no more than this takes 40 MB, and about 30 ms
SHARDS = 127  # a prime, so that the keys of a shard do not share their low bits, by which a dict places them
SPLIT_PACE = 2  # old keys that move to the shards, for each one that is added


class WholeTable(dict[int, int]):
    """Its loops run for every block that the fleet stores or evicts, so they are left to C."""

    def setdefault_each(self, keys: Sequence[int], default: int) -> list[int]:
        return list(map(self.setdefault, keys, repeat(default)))

    def pop_each(self, keys: Sequence[int], default: int) -> list[int]:
        return list(map(self.pop, keys, repeat(default)))

    def present(self, keys: Sequence[int]) -> set[int]:
        return self.keys() & keys

    def with_room(self, more_keys: int) -> "Table":
        """Call it before adding keys, and use the table that it returns from then on."""
        return self if len(self) + more_keys <= MAX_WHOLE_KEYS else SplittingTable(self)


class ShardedTable:
    """It answers as a `WholeTable` does, a little more slowly."""

    def __init__(self) -> None:
        self.shards: list[dict[int, int]] = [{} for _ in range(SHARDS)]

    def __len__(self) -> int:
        return sum(map(len, self.shards))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, int) and key in self.shards[key % SHARDS]

    def get(self, key: int, default: int, /) -> int:
        return self.shards[key % SHARDS].get(key, default)

    def update(self, pairs: Iterable[tuple[int, int]]) -> None:
        for key, mask in pairs:
            self.shards[key % SHARDS][key] = mask

    def setdefault_each(self, keys: Sequence[int], default: int) -> list[int]:
        return [self.shards[key % SHARDS].setdefault(key, default) for key in keys]

    def pop_each(self, keys: Sequence[int], default: int) -> list[int]:
        return [self.shards[key % SHARDS].pop(key, default) for key in keys]

    def present(self, keys: Sequence[int]) -> set[int]:
        return {key for key in keys if key in self.shards[key % SHARDS]}

    def with_room(self, more_keys: int) -> "Table":
        return self


class SplittingTable:
    """A whole table on its way to shards, a few keys at a time. Each key is in one of the two."""

    def __init__(self, whole: WholeTable) -> None:
        self._whole = whole
        self._sharded = ShardedTable()

    def __len__(self) -> int:
        return len(self._whole) + len(self._sharded)

    def __contains__(self, key: object) -> bool:
        return key in self._whole or key in self._sharded

    def get(self, key: int, default: int, /) -> int:
        return self._whole.get(key) or self._sharded.get(key, default)

    def update(self, pairs: Iterable[tuple[int, int]]) -> None:
        masks = dict(pairs)
        self._move(list(masks))
        self._sharded.update(masks.items())

    def setdefault_each(self, keys: Sequence[int], default: int) -> list[int]:
        self._move(keys)
        return self._sharded.setdefault_each(keys, default)

    def pop_each(self, keys: Sequence[int], default: int) -> list[int]:
        self._move(keys)
        return self._sharded.pop_each(keys, default)

    def present(self, keys: Sequence[int]) -> set[int]:
        return self._whole.present(keys) | self._sharded.present(keys)

    def with_room(self, more_keys: int) -> "Table":
        moving = min(SPLIT_PACE * more_keys, len(self._whole))
        self._sharded.update(self._whole.popitem() for _ in range(moving))
        return self if self._whole else self._sharded

    def _move(self, keys: Sequence[int]) -> None:
        self._sharded.update((key, self._whole.pop(key)) for key in self._whole.present(keys))


Table = WholeTable | SplittingTable | ShardedTable
