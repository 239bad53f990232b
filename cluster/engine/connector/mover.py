"""The connector's worker side. It owns this rank's host memory, and moves entries on threads beside the model's."""

import hashlib
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

from cluster.engine.connector.work import Outcome, PinProblem, RankMemory, Work
from cluster.pool import pieces
from cluster.pool.loader import LoadAttempt, Loader, PieceSources
from cluster.pool.moves import Copy, DiskWork, Tier
from cluster.pool.pages import Pages
from cluster.pool.peer_disk import PeerDisk
from cluster.pool.peer_reader import PeerReader
from cluster.pool.peers import PeerClient
from cluster.pool.slab import Slab
from cluster.pool.slots import SlotPages
from cluster.pool.store.backends import open_backend
from cluster.pool.transport import Transport, TransportFault, open_transport
from cluster.pool.views import GroupViews, describe_pages
from cluster.protocol.reports import PoolSettings

# Each tier has its own, so that a slow store or peer never delays a restore from a faster tier.
LOAD_THREADS: dict[Tier, int] = {"host": 2, "disk": 2, "peer": 4, "store": 2}
BATCH_BYTES = 32 << 20  # read from a peer or the store, then copied to the device while the next is on its way
MAX_PEER_DISKS = 32  # each has threads and connections of its own
PROGRESS_EVERY_S = 0.05  # how often the evictor hears of a list of writes that has not ended

log = logging.getLogger(__name__)


class Mover:
    def __init__(
        self,
        settings: PoolSettings,
        kv_caches: dict[str, Any],
        config: Any,
        rank: int,
        ranks: int,
        backends: dict[str, str],
        on_scheduler_node: bool,
    ) -> None:
        """`backends` names the attention back end that vLLM chose for each layer."""
        layers = [group.layer_names for group in config.kv_cache_groups]
        page_bytes = [GroupViews(kv_caches, names, config.num_blocks).block_bytes for names in layers]
        slot_bytes = max(page_bytes)
        slots = settings.host_bytes // ranks // slot_bytes
        batch_slots = max(BATCH_BYTES // slot_bytes, len(layers))
        areas = LOAD_THREADS["peer"] if settings.peer_host else 0
        if settings.store:
            areas += LOAD_THREADS["store"]
        if settings.disk_folder:
            areas += LOAD_THREADS["disk"]
        staging = [range(slots + area * batch_slots, slots + (area + 1) * batch_slots) for area in range(areas)]
        slab_bytes = max(slots + areas * batch_slots, 1) * slot_bytes
        slab = Slab(slab_bytes, _device_of(kv_caches), PinProblem(settings.folder).write)
        self._pages = SlotPages(slab, Pages(kv_caches, layers, config.num_blocks, slab), page_bytes)

        pages = [describe_pages(kv_caches, names, config.num_blocks) for names in layers]
        pages_digest = hashlib.sha256(repr((pages, sorted(backends.items()))).encode()).hexdigest()
        memory = RankMemory(slots, slot_bytes, pages_digest)
        reader = None
        self._transport: Transport | None = None
        if settings.peer_host:
            try:
                self._transport = open_transport(slab, settings, rank, on_scheduler_node)
                memory.transport = self._transport.engine
                memory.address = self._transport.address
                memory.rdma_fault = self._transport.rdma_fault
                reader = PeerReader(self._transport, PeerClient(settings.peer_key), self._pages, rank)
            except TransportFault as fault:
                memory.transport_fault = str(fault)
        memory.write(settings.folder, rank)

        self._held: dict[str, Copy] = {}
        backend = open_backend(settings.store) if settings.store else None
        self._pieces = pieces.Pieces(backend, self._pages, self._held, rank, ranks) if backend else None

        @cache
        def disk(folder: str) -> pieces.Pieces:
            return pieces.Pieces(open_backend(folder), self._pages, self._held, rank, ranks, pieces.DISK)

        @lru_cache(MAX_PEER_DISKS)
        def peer_disk(address: str) -> pieces.PieceReader:
            get = PeerDisk(settings.peer_key, address).get
            return pieces.PieceReader(get, self._pages, rank, ranks, pieces.PEER_DISK)

        self._disk = disk
        self._loader = Loader(self._pages, reader, PieceSources(self._pieces, disk, peer_disk), staging)
        # Apart, so that a slow store never holds device blocks, and a queue of writes never delays a restore.
        self._saving = ThreadPoolExecutor(1, "warmpod-save")
        self._writing = ThreadPoolExecutor(1, "warmpod-write")
        self._writing_to_disk = ThreadPoolExecutor(1, "warmpod-write-disk")
        self._loading = {tier: ThreadPoolExecutor(n, f"warmpod-load-{tier}") for tier, n in LOAD_THREADS.items()}
        self._lock = threading.Lock()
        self._outcome = Outcome()
        self._restored: dict[str, bool] = {}
        self._unreleased: list[LoadAttempt] = []
        self._progress_taken_at = 0.0

    def start_loads(self, work: Work) -> None:
        """Call it before the step's pass is queued. That pass touches no block of a load, so they run side by side.

        A load still waits for all that was queued earlier: an earlier pass or its drafter may write to a block that
        has been freed since.
        """
        for entry in work.drops:
            self._held.pop(entry, None)
        if not work.loads:
            return
        fence = self._pages.fence()
        for load in work.loads:
            self._loading[load.tier].submit(self._load, LoadAttempt(load, fence))

    def start_saves(self, work: Work) -> None:
        if work.saves or work.writes or work.disk:
            self._saving.submit(self._save, work, self._pages.fence())

    def take_restored(self) -> dict[str, bool]:
        """The requests whose loads have ended, with whether each succeeded."""
        with self._lock:
            restored = self._restored
            self._restored = {}
        return restored

    def take_outcome(self) -> Outcome | None:
        with self._lock:
            waiting = self._unreleased
            self._unreleased = []
            for attempt in waiting:
                self._release(attempt)
            outcome = self._outcome
            self._outcome = Outcome()
        if self._pieces and (outcome.written or time.monotonic() - self._progress_taken_at >= PROGRESS_EVERY_S):
            outcome.stored = self._pieces.take_progress()
            self._progress_taken_at = time.monotonic()
        return outcome if any(vars(outcome).values()) else None

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def _save(self, work: Work, fence: Any) -> None:
        if work.saves:
            succeeded = False
            try:
                self._pages.save(work.saves, fence)
                self._held.update((copy.entry, copy) for copy in work.saves)
                succeeded = True
            except Exception:
                log.exception("Cannot copy cache blocks to host memory")
            with self._lock:
                self._outcome.saved.append((work.number, succeeded))
        for entries in work.writes:
            self._writing.submit(self._write, entries, time.monotonic() + (work.write_s or pieces.WRITE_S))
        if work.disk:
            self._writing_to_disk.submit(self._write_to_disk, work.number, work.disk, time.monotonic() + pieces.WRITE_S)

    def _write_to_disk(self, number: int, work: DiskWork, deadline: float) -> None:
        disk = self._disk(work.folder)
        disk.delete(work.drops)
        written = disk.write(work.writes, deadline)
        disk.take_progress()  # only a store's evictor needs it
        with self._lock:
            self._outcome.on_disk.append((number, written))

    def _write(self, entries: list[str], deadline: float) -> None:
        assert self._pieces
        written = self._pieces.write(entries, deadline)
        with self._lock:
            self._outcome.written.append(written)

    def _load(self, attempt: LoadAttempt) -> None:
        load = attempt.load
        loaded = self._loader.run(attempt)
        if loaded.succeeded:
            self._held.update((copy.entry, copy) for copy in load.kept)
        with self._lock:
            self._outcome.loaded.append(loaded)
            if load.request_id is not None:
                self._restored[load.request_id] = loaded.succeeded
            self._release(attempt)

    def _release(self, attempt: LoadAttempt) -> None:
        if self._loader.release(attempt):
            self._outcome.released.append(attempt.load.number)
        else:
            self._unreleased.append(attempt)


def _device_of(kv_caches: dict[str, Any]) -> Any:
    cache = next(iter(kv_caches.values()))
    return cache[0].device  # Ascend gives a layer's tensors in a tuple
