"""The keys that one pod holds, kept so that its removal or reload need not search the whole fleet's."""

from array import array
from collections.abc import Generator, Iterator, Sequence
from itertools import compress
from typing import NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
# Long work is a generator that yields after each step, so that its caller can let other work run.
Steps: TypeAlias = Generator[None, None, T]
Keys: TypeAlias = "array[int]"

STEP_KEYS = 8192  # a few milliseconds of work
BUCKET_STEPS = 6  # a bucket may have this many times a step's keys, since its work stays in the CPU's cache
MAX_GROWTH = 4  # of a log, between two compactions
ADDED = b"\1"
REMOVED = b"\0"


class _Bucket(NamedTuple):
    keys: Keys
    added: bytearray  # for each of them, whether it was added or removed

    def held(self) -> set[int]:
        """A key's last entry counts."""
        if REMOVED not in self.added:
            return set(self.keys)
        latest = dict(zip(self.keys, self.added, strict=True))
        return set(compress(latest, latest.values()))


class KeyLog:
    """Every key that a pod gained or lost in one group of one tier, in order.

    A set would need no compaction, but it takes 50 bytes for a key where this takes 9, and it would slow every event.
    """

    def __init__(self) -> None:
        self._keys = array("Q")
        self._added = bytearray()
        self._compacted_keys = 0

    def add(self, keys: list[int]) -> None:
        self._keys.fromlist(keys)
        self._added += ADDED * len(keys)

    def remove(self, keys: list[int]) -> None:
        self._keys.fromlist(keys)
        self._added += REMOVED * len(keys)

    @property
    def overgrown(self) -> bool:
        return len(self._keys) > MAX_GROWTH * self._compacted_keys + STEP_KEYS

    def mark_compact(self) -> None:
        self._compacted_keys = len(self._keys)

    def held(self) -> Steps[Keys]:
        """The keys that the pod held at the first step."""
        held = array("Q")
        for bucket in (yield from self._spread(_count_buckets(self._keys))):
            held.fromlist(list(bucket.held()))
            yield
        return held

    def compact(self) -> Steps[None]:
        """Drops repeats, and keys that the pod has lost. Keys may be added and removed between steps."""
        end = len(self._keys)
        held = yield from self.held()
        self._added = bytearray(ADDED) * len(held) + self._added[end:]
        held.extend(self._keys[end:])
        self._keys = held
        self.mark_compact()

    def compare(self, wanted: "KeyLog") -> Steps[list[tuple[list[int], list[int]]]]:
        """The keys to add and to remove for the pod to hold `wanted`, in parts that each take about a step."""
        buckets = max(_count_buckets(self._keys), _count_buckets(wanted._keys))
        logged_buckets = yield from self._spread(buckets)
        wanted_buckets = yield from wanted._spread(buckets)
        parts: list[tuple[list[int], list[int]]] = []
        for logged_bucket, wanted_bucket in zip(logged_buckets, wanted_buckets, strict=True):
            old = logged_bucket.held()
            new = wanted_bucket.held()
            parts += [([], removed) for removed in in_steps(list(old - new))]
            parts += [(added, []) for added in in_steps(list(new - old))]
            yield
        return parts

    def _spread(self, count: int) -> Steps[list[_Bucket]]:
        """Equal keys land in the same bucket, so small sets can stand in for one that is slow to grow and to free."""
        if count == 1:
            return [_Bucket(self._keys[:], self._added[:])]
        # A compaction leaves these as they are.
        keys = self._keys
        added = self._added
        end = len(keys)
        buckets = [_Bucket(array("Q"), bytearray()) for _ in range(count)]
        for start in range(0, end, STEP_KEYS):
            part = slice(start, min(start + STEP_KEYS, end))
            for key, was_added in zip(keys[part], added[part], strict=True):
                bucket = buckets[key % count]
                bucket.keys.append(key)
                bucket.added.append(was_added)
            yield
        return buckets


def in_steps(keys: Sequence[int]) -> Iterator[list[int]]:
    return (list(keys[start : start + STEP_KEYS]) for start in range(0, len(keys), STEP_KEYS))


def _count_buckets(keys: Keys) -> int:
    return 1 + len(keys) // (BUCKET_STEPS * STEP_KEYS)
