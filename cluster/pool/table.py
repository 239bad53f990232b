"""What a pod's host memory or its disk holds, and what leaves it first.

Each rank's slab is cut into slots of one device block. An entry takes a slot for each engine group that it spans, and
has the same slots on every rank. On a disk, slots only count the room.
This table lives with the scheduler, and other threads read it for look-ups and peers.
"""

import heapq
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from cluster.config.classes import BATCH_CACHE_SHARE
from cluster.pool.shortfall import Shortfall

Slots = tuple[int, ...]
Change = tuple[Literal["store", "remove"], str]
Queue = OrderedDict[str, "Entry"]  # from the first to leave

WANTED_S = 5.0  # an entry that a look-up found this recently is probably about to be read


@dataclass(slots=True)
class Entry:
    slots: Slots
    used_ns: int  # by the wall clock, since pods compare it
    queue: Queue | None = None  # in none while a restore reads it
    readers: int = 0
    wanted_until: float = 0
    is_batch: bool = False  # only batch work has used it


class TierTable:
    def __init__(self, slots: int) -> None:
        self.entries: dict[str, Entry] = {}
        self.arriving: set[str] = set()  # being copied here, from the device or from elsewhere
        self.changes: list[Change] = []  # for the index
        self.drops: list[str] = []  # for the workers
        self.used_slots = 0
        self.shortfall = Shortfall(slots)
        # It counts evictions. Starting from the time keeps it above the count of an earlier pod at the same address.
        self.clock = time.time_ns()
        self._freed_at = [self.clock] * slots
        self._free = list(range(slots))  # a heap, since consecutive slots copy fastest
        self._spare: Queue = OrderedDict()  # a peer has a newer copy, or they are of no more use
        self._inherited: Queue = OrderedDict()  # from a pod that drained, and not used since
        self._own: Queue = OrderedDict()
        self._batch: Queue = OrderedDict()  # they leave before other classes' entries, down to their share
        self._batch_slots = 0
        self._kept_batch_slots = BATCH_CACHE_SHARE * slots
        self._lock = threading.RLock()

    # On the scheduler's thread.

    def allocate(self, counts: list[int], used_before_ns: Iterable[float] | None = None) -> list[Slots]:
        """Slots for as many of some entries as there is room for, from the first. `counts` are their sizes in slots.

        An entry evicts the spare ones, batch work's, and those last used before its `used_before_ns`.
        """
        needed = 0
        fitting = []
        with self._lock:
            for count, before_ns in zip(counts, used_before_ns or [math.inf] * len(counts), strict=True):
                if not self._make_room(needed + count, before_ns):
                    break
                needed += count
                fitting.append(count)
            slots = iter([heapq.heappop(self._free) for _ in range(needed)])
        return [tuple(islice(slots, count)) for count in fitting]

    def free(self, slots: Slots) -> None:
        """For allocated slots that got no entry, once nothing writes to them."""
        for slot in slots:
            heapq.heappush(self._free, slot)

    def add(self, name: str, slots: Slots, is_batch: bool = False) -> None:
        with self._lock:
            self.arriving.discard(name)
            entry = self.entries[name] = Entry(slots, time.time_ns(), is_batch=is_batch)
            self._move(name, entry, self._batch if is_batch else self._own)
            self._batch_slots += len(slots) * is_batch
            self.used_slots += len(slots)
            self.shortfall.note_added(name)
            self.changes.append(("store", name))

    def abandon(self, name: str) -> None:
        """Its copy failed, perhaps on only some of the ranks."""
        self.arriving.discard(name)
        self.drops.append(name)

    def use(self, names: Iterable[str]) -> int:
        """The last one will leave last. Returns the time that they now have."""
        now_ns = time.time_ns()
        with self._lock:
            for name in names:
                if entry := self.entries.get(name):
                    entry.used_ns = now_ns
                    self._move(name, entry, self._batch if entry.is_batch else self._own)
        return now_ns

    def claim(self, names: Iterable[str]) -> None:
        """These are no longer batch work's alone."""
        if not self._batch_slots:
            return
        with self._lock:
            for name in names:
                if (entry := self.entries.get(name)) and entry.is_batch:
                    entry.is_batch = False
                    self._batch_slots -= len(entry.slots)
                    self.use([name])

    def inherit(self, name: str, used_ns: int) -> None:
        """An entry that a draining pod handed over keeps its age. Give them from the most recently used."""
        with self._lock:
            entry = self.entries[name]
            entry.used_ns = used_ns
            self._move(name, entry, self._inherited, first=True)

    def keep_as_last_copy(self, name: str, used_ns: int) -> None:
        """The draining pod's copy of an entry that is here already is about to go."""
        with self._lock:
            entry = self.entries[name]
            if entry.queue is self._spare:
                self.inherit(name, max(used_ns, entry.used_ns))

    def pin(self, name: str) -> Slots | None:
        """Keeps an entry until `unpin`, if it is here."""
        with self._lock:
            entry = self.entries.get(name)
            if entry is None:
                return None
            entry.readers += 1
            self._move(name, entry, None)
            return entry.slots

    def unpin(self, name: str) -> None:
        with self._lock:
            self.entries[name].readers -= 1
            self.use([name])

    def discard(self, name: str) -> bool:
        """Returns false if the entry is being read, and so must stay for now."""
        with self._lock:
            entry = self.entries.get(name)
            if entry and not entry.readers:
                self._evict(name, entry)
            return name not in self.entries

    def by_worth(self, with_spare: bool) -> list[str]:
        """The entries from the last to leave."""
        with self._lock:
            being_read = [name for name, entry in self.entries.items() if entry.queue is None]
            queues = reversed(self._own.items()), reversed(self._inherited.items())
            kept = [name for name, _ in heapq.merge(*queues, key=lambda item: -item[1].used_ns)]
            return being_read + kept + list(reversed(self._batch)) + (list(reversed(self._spare)) if with_spare else [])

    # On any thread.

    def find(self, names: Iterable[str]) -> dict[str, Slots]:
        """Those that are here. If one of them is next to leave in the coming moments, it counts as used instead."""
        found = {}
        wanted_until = time.monotonic() + WANTED_S
        for name in names:
            if entry := self.entries.get(name):
                entry.wanted_until = wanted_until
                found[name] = entry.slots
        return found

    def unchanged(self, slots: Iterable[int], clock: int) -> bool:
        """Whether these slots still hold what `find` said after `clock` was read.

        A slot is freed here before any worker is told to write to it. So a yes after a read vouches for its bytes.
        """
        return all(0 <= slot < len(self._freed_at) and self._freed_at[slot] <= clock for slot in slots)

    def spare(self, names: Iterable[str], used_before_ns: float = math.inf) -> None:
        """Of two pods that tell each other at once, the time lets only one give its copy up."""
        with self._lock:
            for name in names:
                entry = self.entries.get(name)
                if entry and entry.used_ns < used_before_ns:
                    self._move(name, entry, self._spare)

    def _move(self, name: str, entry: Entry, queue: Queue | None, first: bool = False) -> None:
        if entry.queue is not None:
            del entry.queue[name]
        entry.queue = None if entry.readers else queue
        entry.wanted_until = 0
        if entry.queue is not None:
            entry.queue[name] = entry
            entry.queue.move_to_end(name, last=not first)

    def _make_room(self, slots: int, used_before_ns: float) -> bool:
        while len(self._free) < slots:
            name = self._next_to_leave()
            if name is None:
                return False
            entry = self.entries[name]
            if entry.wanted_until > time.monotonic():
                self.use([name])
            elif entry.queue is self._spare or entry.is_batch:
                self._evict(name, entry)
            elif entry.used_ns < used_before_ns:
                self.shortfall.note_evicted(name, len(entry.slots))
                self._evict(name, entry)
            else:
                return False
        return True

    def _next_to_leave(self) -> str | None:
        if self._spare:
            return next(iter(self._spare))
        if self._batch and self._batch_slots > self._kept_batch_slots:
            return next(iter(self._batch))
        firsts = (next(iter(queue)) for queue in (self._inherited, self._own, self._batch) if queue)
        return min(firsts, key=lambda name: self.entries[name].used_ns, default=None)

    def _evict(self, name: str, entry: Entry) -> None:
        self._move(name, entry, None)
        del self.entries[name]  # before the clock moves, or a peer could find it and read a clock that vouches for it
        self.clock += 1
        for slot in entry.slots:
            self._freed_at[slot] = self.clock
        self.free(entry.slots)
        self.used_slots -= len(entry.slots)
        self._batch_slots -= len(entry.slots) * entry.is_batch
        self.drops.append(name)
        self.changes.append(("remove", name))
