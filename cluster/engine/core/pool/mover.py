"""The connector's worker side. It owns this rank's host memory, and moves entries on threads beside the model's.

Host memory is ordinary memory of this process, so it is returned however the process ends.
"""

import hmac
import logging
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from blake3 import blake3

from cluster.engine.core.pool.guard import Guard, StoreFault
from cluster.engine.core.pool.pages import Pages
from cluster.engine.core.pool.work import Copy, Load, Outcome, Restore, Work
from cluster.store.backends import Backend
from cluster.store.names import Piece

CHECKSUM_BYTES = 32  # they follow a piece's pages, in host memory too
READ_AHEAD = 4
# A restore is given up when it falls this far behind a speed that any recompute would beat.
LOAD_GRACE_S, SLOWEST_BYTES_PER_S = 2.0, 20e6
WRITE_S = 10.0  # writes still waiting after this long are dropped
MEASURED_FROM_TOKENS = 512  # a shorter restore mostly measures overhead

log = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


class BadPiece(Exception):
    """Its argument is the counter to raise."""


class Mover:
    def __init__(self, pages: Pages, backend: Backend | None, rank: int, ranks: int) -> None:
        self._pages, self._backend, self._rank, self._ranks = pages, backend, rank, ranks
        self._host: dict[str, torch.Tensor] = {}
        # Apart, so that a slow store never holds device blocks, and a queue of writes never delays a restore.
        self._saving, self._writing = ThreadPoolExecutor(1, "warmpod-save"), ThreadPoolExecutor(1, "warmpod-write")
        self._loading = ThreadPoolExecutor(2, "warmpod-load")
        self._reads, self._writes = Guard(READ_AHEAD), Guard(1)
        self._lock = threading.Lock()
        self._outcome: Outcome | None = None
        self._loads: dict[str, Future[bool]] = {}

    def submit(self, work: Work) -> None:
        if not (work.loads or work.drops or work.saves or work.writes):
            return
        fence = self._pages.fence()
        for load in work.loads:
            held = {copy.entry: self._host.get(copy.entry) for copy in load.copies or ()}
            self._loads[load.request_id] = self._loading.submit(self._load, load, held, fence)
        self._saving.submit(self._save, work, fence)

    def take_loads(self) -> dict[str, bool]:
        """The loads that have ended, with whether each succeeded."""
        return {key: self._loads.pop(key).result() for key, load in list(self._loads.items()) if load.done()}

    def take_outcome(self) -> Outcome | None:
        with self._lock:
            outcome, self._outcome = self._outcome, None
        return outcome

    @contextmanager
    def _reporting(self) -> Iterator[Outcome]:
        with self._lock:
            self._outcome = self._outcome or Outcome()
            yield self._outcome

    def _piece(self, entry: str) -> str:
        return str(Piece(entry, self._rank, self._ranks))

    def _save(self, work: Work, fence: Any) -> None:
        for entry in work.drops:
            self._host.pop(entry, None)
        if work.saves:
            sizes = [0] * len(work.saves)
            try:
                with self._pages.copying(fence):
                    buffers = [self._copy_out(copy) for copy in work.saves]
                self._host.update(zip((copy.entry for copy in work.saves), buffers, strict=True))
                sizes = [len(buffer) for buffer in buffers]
            except Exception:
                log.exception("Cannot copy cache blocks to host memory")
            with self._reporting() as outcome:
                outcome.saved.append((work.number, sizes))
        for entries in work.writes:
            self._writing.submit(self._write, entries, time.monotonic() + (work.write_s or WRITE_S))

    def _copy_out(self, copy: Copy) -> torch.Tensor:
        buffer = torch.empty(self._pages.size_bytes(copy.blocks) + CHECKSUM_BYTES, dtype=torch.uint8, device="cpu")
        self._pages.read(copy.blocks, buffer)
        return buffer

    def _write(self, entries: list[str], deadline: float) -> None:
        assert self._backend
        names = [self._piece(entry) for entry in entries]
        stored: list[bool] = [False] * len(names)
        sizes: dict[str, int] = {}
        faults = 0
        try:
            if time.monotonic() < deadline:
                stored = self._writes.call(time.monotonic() + WRITE_S, self._backend.has, names)
            for entry, name, there in zip(entries, names, stored, strict=True):
                if not there and time.monotonic() < deadline and (buffer := self._host.get(entry)) is not None:
                    data = memoryview(buffer.numpy())
                    data[-CHECKSUM_BYTES:] = _checksum(name, data)
                    self._writes.call(time.monotonic() + WRITE_S, self._backend.put, name, data)
                    sizes[name] = len(data)
        except StoreFault:
            faults = 1
        finally:
            # The last to be used is the last to be evicted, and the others are of no use without the first.
            used = [
                (name, sizes.get(name, 0)) for name, there in zip(names, stored, strict=True) if there or name in sizes
            ]
            with self._reporting() as outcome:
                outcome.used += reversed(used)
                outcome.faults.update(dropped_writes=len(names) - len(used), store_errors=faults)
                outcome.written += 1

    def _load(self, load: Load, held: dict[str, torch.Tensor | None], fence: Any) -> bool:
        if load.copies is None:
            return False
        try:
            with self._pages.copying(fence):
                started = time.monotonic()
                fetched = self._fetch([copy for copy in load.copies if held[copy.entry] is None])
                for copy in load.copies:
                    buffer = held[copy.entry]
                    self._pages.write(copy.blocks, next(fetched) if buffer is None else buffer)
        except (StoreFault, BadPiece) as fault:
            with self._reporting() as outcome:
                outcome.faults[fault.args[0] if fault.args else "store_errors"] += 1
            return False
        except Exception:
            log.exception("Cannot restore cache blocks")
            return False
        if load.tokens >= MEASURED_FROM_TOKENS:
            from_store = any(buffer is None for buffer in held.values())
            with self._reporting() as outcome:
                outcome.restores.append(Restore(from_store, load.tokens / (time.monotonic() - started)))
        return True

    def _fetch(self, copies: list[Copy]) -> Iterator[torch.Tensor]:
        """Yields checked pieces in order, with a few more on their way."""
        deadline = time.monotonic() + LOAD_GRACE_S
        waiting = deque(copies)
        reading: deque[Future[torch.Tensor]] = deque()
        for copy in copies:
            while waiting and len(reading) < READ_AHEAD:
                reading.append(self._reads.start(self._read, waiting.popleft()))
            deadline += self._pages.size_bytes(copy.blocks) / SLOWEST_BYTES_PER_S
            yield self._reads.finish(reading.popleft(), deadline)

    def _read(self, copy: Copy) -> torch.Tensor:
        name = self._piece(copy.entry)
        data = self._backend.get(name) if self._backend else None
        whole = data is not None and len(data) == self._pages.size_bytes(copy.blocks) + CHECKSUM_BYTES
        if data and whole and hmac.compare_digest(data[-CHECKSUM_BYTES:], _checksum(name, memoryview(data))):
            return torch.frombuffer(data, dtype=torch.uint8)
        with self._reporting() as outcome:
            outcome.lost.append(name)
        if data is None or self._backend is None:
            raise BadPiece("missing_entries")
        self._backend.delete([name])  # so that the recompute writes a good one
        raise BadPiece("corrupt_entries")


def _checksum(name: str, data: memoryview) -> bytes:
    """It covers the name, so a piece that is whole but in the wrong place fails too."""
    return blake3(name.encode()).update(data[:-CHECKSUM_BYTES]).digest()
