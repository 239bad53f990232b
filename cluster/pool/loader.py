"""Carries a load out on one rank: from disks, peers and the store into slots, and from slots to the device."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from msgspec.structs import replace

from cluster.pool.moves import Copy, Load, Loaded
from cluster.pool.peer_reader import PeerReader, SlotReused
from cluster.pool.peers import PeerFault
from cluster.pool.pieces import DISK, STORE, PieceReader, ReadFault
from cluster.pool.slots import SlotPages
from cluster.pool.transport import Read

log = logging.getLogger(__name__)


@dataclass
class LoadAttempt:
    """A load on this rank. Its slots and its staging area may be written to until its reads have ended."""

    load: Load
    fence: Any
    reads: list[Read] = field(default_factory=list)
    staging: range | None = None


class PieceSources(NamedTuple):
    store: PieceReader | None
    disk: Callable[[str], PieceReader]  # by its folder
    peer_disk: Callable[[str], PieceReader]  # by its pod's address


class Loader:
    """`staging` has runs of slots, one batch long, for the entries that host memory has no room to keep."""

    def __init__(self, pages: SlotPages, peers: PeerReader | None, pieces: PieceSources, staging: list[range]) -> None:
        self._pages = pages
        self._peers = peers
        self._pieces = pieces
        self._batch_slots = len(staging[0]) if staging else 0
        self._staging: SimpleQueue[range] = SimpleQueue()
        for area in staging:
            self._staging.put(area)

    def run(self, attempt: LoadAttempt) -> Loaded:
        load = attempt.load
        started = time.monotonic()
        loaded = Loaded(load.number)
        if not load.possible:
            return loaded
        try:
            for batch in self._ready_batches(attempt):
                self._pages.restore(batch, attempt.fence)
        except ReadFault as fault:
            loaded.faults[fault.counter] = 1
            loaded.disk_failed = fault.place == DISK
            if fault.place == STORE and fault.lost:
                loaded.lost.append(fault.lost)
        except PeerFault:
            loaded.faults["peer_errors"] = 1
        except SlotReused:
            loaded.faults["reused_slots"] = 1
        except Exception:
            log.exception("Cannot restore cache blocks")
        else:
            loaded.succeeded = True
            loaded.seconds = time.monotonic() - started
            loaded.peer_bytes = self._pages.size_bytes(load.from_other_pods)
        for read in attempt.reads:
            read.cancel()
        return loaded

    def release(self, attempt: LoadAttempt) -> bool:
        """Call it after `run`, until it says that nothing can write to the load's slots any more.

        Only a late read over RDMA outlasts `run`, since NIXL cannot cancel it.
        """
        if not all(read.ended for read in attempt.reads):
            return False
        if attempt.staging:
            self._staging.put(attempt.staging)
        return True

    def _ready_batches(self, attempt: LoadAttempt) -> Iterator[list[Copy]]:
        """Yields copies whose slots hold their bytes. A staged batch is overwritten by the next."""
        load = attempt.load
        if load.from_disk:
            yield from self._from_pieces(self._pieces.disk(load.disk_folder), load.from_disk, attempt)
        if load.from_peers:
            yield from self._from_peers(attempt)
        for source, copies in load.from_peer_disks:
            yield from self._from_pieces(self._pieces.peer_disk(source.address), copies, attempt)
        if load.from_store:
            assert self._pieces.store
            yield from self._from_pieces(self._pieces.store, load.from_store, attempt)
        yield load.from_host

    def _from_peers(self, attempt: LoadAttempt) -> Iterator[list[Copy]]:
        assert self._peers
        batches = [(source, batch) for source, copies in attempt.load.from_peers for batch in self._batches(copies)]
        kept = [(source, batch) for source, batch in batches if batch[0].slots]
        yield from self._peers.read(kept, attempt.reads)
        for source, batch in batches:
            if not batch[0].slots:
                yield from self._peers.read([(source, self._staged(batch, attempt))], attempt.reads)

    def _from_pieces(self, reader: PieceReader, copies: list[Copy], attempt: LoadAttempt) -> Iterator[list[Copy]]:
        pieces = reader.fetch(copies)
        for batch in self._batches(copies):
            placed = batch if batch[0].slots else self._staged(batch, attempt)
            for copy in placed:
                self._pages.scatter(copy, next(pieces))
            yield placed

    def _batches(self, copies: list[Copy]) -> Iterator[list[Copy]]:
        """In order. Either all of a batch have slots or none has."""
        batch: list[Copy] = []
        slots = 0
        for copy in copies:
            if batch and (slots + len(copy.groups) > self._batch_slots or bool(copy.slots) != bool(batch[0].slots)):
                yield batch
                batch = []
                slots = 0
            batch.append(copy)
            slots += len(copy.groups)
        if batch:
            yield batch

    def _staged(self, batch: list[Copy], attempt: LoadAttempt) -> list[Copy]:
        try:
            attempt.staging = attempt.staging or self._staging.get_nowait()
        except Empty:  # there is one for each thread, so the others wait for late reads over RDMA to end
            raise PeerFault from None
        slots = iter(attempt.staging)
        return [replace(copy, slots=tuple(next(slots) for _ in copy.groups)) for copy in batch]
