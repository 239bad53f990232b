"""One rank's checked pieces, in the shared store or on a pod's disk."""

import hmac
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from blake3 import blake3

from cluster.pool.guard import Guard, StoreFault
from cluster.pool.moves import Copy, Written
from cluster.pool.slots import SlotPages
from cluster.pool.store.backends import Backend
from cluster.pool.store.names import Piece
from cluster.pool.store.room import StoreFull

CHECKSUM_BYTES = 32  # they follow a piece's pages
READ_AHEAD = 4
PARALLEL_WRITES = 4
# A restore is given up when it falls this far behind a speed that any recompute would beat.
LOAD_GRACE_S = 2.0
SLOWEST_BYTES_PER_S = 20e6
WRITE_S = 10.0  # writes still waiting after this long are dropped
ROOM_POLL_S = 0.02

log = logging.getLogger(__name__)


class Place(NamedTuple):
    name: str
    fault_counter: str  # of `Counters`


STORE = Place("The shared store", "store_errors")
DISK = Place("The disk cache", "disk_errors")
PEER_DISK = Place("Another pod's disk", "peer_errors")


class ReadFault(Exception):
    def __init__(self, place: Place, counter: str, lost: str | None = None) -> None:
        """`lost` is a piece that is missing or damaged."""
        self.place = place
        self.counter = counter
        self.lost = lost


class PieceReader:
    def __init__(
        self, get: Callable[[str], memoryview | None], pages: SlotPages, rank: int, ranks: int, place: Place
    ) -> None:
        self._get = get
        self._pages = pages
        self._rank = rank
        self._ranks = ranks
        self._place = place
        self._reads = Guard(READ_AHEAD, place.name)

    def fetch(self, copies: list[Copy]) -> Iterator[memoryview]:
        """Yields checked pieces in order, with a few more on their way. Raises `ReadFault`."""
        waiting = deque(copies)
        reading: deque[Future[memoryview]] = deque()
        slack_s = LOAD_GRACE_S
        try:
            for copy in copies:
                while waiting and len(reading) < READ_AHEAD:
                    reading.append(self._reads.start(self._read, waiting.popleft()))
                deadline = time.monotonic() + slack_s + self._pages.size_bytes([copy]) / SLOWEST_BYTES_PER_S
                piece = self._reads.finish(reading.popleft(), deadline)
                slack_s = max(deadline - time.monotonic(), 0)  # the caller's time with a piece does not count
                yield piece
        except StoreFault as fault:
            raise ReadFault(self._place, self._place.fault_counter) from fault

    def _read(self, copy: Copy) -> memoryview:
        name = self._name(copy.entry)
        piece = self._get(name)
        if piece is None:
            raise ReadFault(self._place, "missing_entries", name)
        whole = len(piece) == self._pages.size_bytes([copy]) + CHECKSUM_BYTES
        if not (whole and hmac.compare_digest(piece[-CHECKSUM_BYTES:], _checksum(name, piece))):
            self._discard(name)
            raise ReadFault(self._place, "corrupt_entries", name)
        return piece

    def _discard(self, name: str) -> None:
        """Another pod finds its own damaged piece when it reads it."""

    def _name(self, entry: str) -> str:
        return str(Piece(entry, self._rank, self._ranks))


class Pieces(PieceReader):
    def __init__(
        self, backend: Backend, pages: SlotPages, held: Mapping[str, Copy], rank: int, ranks: int, place: Place = STORE
    ) -> None:
        """An entry leaves `held` before its slots are written to again."""
        super().__init__(lambda name: backend.get(name), pages, rank, ranks, place)
        self._backend = backend
        self._held = held
        self._writes = Guard(PARALLEL_WRITES, place.name)
        self._progress: deque[tuple[str, int]] = deque()

    def take_progress(self) -> list[tuple[str, int]]:
        """The pieces written or found since the last call, as in `StoreNews`.

        The evictor must hear of them while a long list is still being written, or it could not make room for the rest.
        """
        return [self._progress.popleft() for _ in range(len(self._progress))]

    def delete(self, entries: list[str]) -> None:
        """It waits as long as the disk does, since a piece that stays is past the size or under a purge."""
        try:
            self._backend.delete(list(map(self._name, entries)))
        except OSError as error:
            log.error("%s cannot delete: %s", self._place.name, error)

    def write(self, entries: list[str], deadline: float) -> Written:
        """Writes those that the store lacks, from the first, and begins none after the deadline."""
        names = [self._name(entry) for entry in entries]
        in_store: set[str] = set()
        faults: Counter[str] = Counter()
        try:
            if time.monotonic() < deadline:
                stored = self._writes.call(time.monotonic() + WRITE_S, self._backend.has, names)
                found = [name for name, there in zip(names, stored, strict=True) if there]
                in_store.update(found)
                lacking = [entry for entry, there in zip(entries, stored, strict=True) if not there]
                if lacking:  # the room for these must not be made by evicting the prompt's own start
                    self._progress.extend((name, 0) for name in reversed(found))
                for name in self._put_all(lacking, deadline):
                    in_store.add(name)
        except StoreFault:
            faults[self._place.fault_counter] = 1
        except Exception:  # the scheduler waits for an answer, whatever happens
            log.exception("%s cannot be written to", self._place.name)
        faults["dropped_writes"] = len(names) - len(in_store)
        # The last to be used is the last to be evicted, and the others are of no use without the first.
        return Written([(name, 0) for name in reversed(names) if name in in_store], faults)

    def _put_all(self, entries: list[str], deadline: float) -> Iterator[str]:
        waiting = deque(entries)
        writing: deque[tuple[str, Future[bool]]] = deque()
        while writing or (waiting and time.monotonic() < deadline):
            if waiting and len(writing) < PARALLEL_WRITES and time.monotonic() < deadline:
                entry = waiting.popleft()
                writing.append((self._name(entry), self._writes.start(self._put, entry, deadline)))
            elif writing:
                name, future = writing.popleft()
                if self._writes.finish(future, time.monotonic() + WRITE_S):
                    yield name

    def _put(self, entry: str, deadline: float) -> bool:
        """It gives up on an entry that has left host memory. So a slow store never holds a slot."""
        copy = self._held.get(entry)
        if copy is None:
            return False
        piece = self._pages.gather(copy, CHECKSUM_BYTES)
        if self._held.get(entry) is not copy:
            return False
        name = self._name(entry)
        piece[-CHECKSUM_BYTES:] = _checksum(name, piece)
        if not self._put_when_there_is_room(name, piece, deadline):
            return False
        self._progress.append((name, len(piece)))
        return True

    def _put_when_there_is_room(self, name: str, piece: memoryview, deadline: float) -> bool:
        deadline = min(deadline, time.monotonic() + WRITE_S / 2)  # before the guard takes the wait for a fault
        while True:
            try:
                self._backend.put(name, piece)
                return True
            except StoreFull:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(ROOM_POLL_S)

    def _discard(self, name: str) -> None:
        self._backend.delete([name])  # so that the recompute writes a good one


def _checksum(name: str, piece: memoryview) -> bytes:
    """It covers the name, so a piece that is whole but in the wrong place fails too."""
    return blake3(name.encode()).update(piece[:-CHECKSUM_BYTES]).digest()
