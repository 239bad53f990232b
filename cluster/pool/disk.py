"""A scheduler's folder on a local disk, and the table of what it holds. The ranks read and write the pieces.

Pods of one node each lock a folder of their own. It outlives its pod, and the next pod with the same space takes it.
"""

import fcntl
import logging
import os
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TextIO

from cluster.pool.moves import DiskWork
from cluster.pool.store.backends import FolderBackend
from cluster.pool.store.names import Piece, group_and_key, is_purged
from cluster.pool.table import Slots, TierTable
from cluster.prefix.layout import Layout
from cluster.protocol.reports import PARTIAL_SUFFIX
from cluster.protocol.tenancy import Purges

LOCK_FILE = "lock"  # it holds the space of the folder's entries
FILE_OVERHEAD_BYTES = 4096  # a piece's checksum takes another block of the file system

log = logging.getLogger(__name__)


@dataclass
class _RunningWrite:
    paths: list[list[str]]
    slots: dict[str, Slots]  # of the entries that are new
    answers: list[set[str]] = field(default_factory=list)  # from each rank, those that it has written


class Disk:
    def __init__(self, root: str, size_bytes: int, slot_bytes: int, space: str, layout: Layout, ranks: int) -> None:
        """`slot_bytes` is over all ranks. Raises `OSError` if the folder cannot be used."""
        self._lock_file = _claim_folder(Path(root).expanduser(), space)
        self.folder = Path(self._lock_file.name).parent
        self.backend = FolderBackend(self.folder)
        self._slot_bytes = slot_bytes + ranks * FILE_OVERHEAD_BYTES
        self.table = TierTable(size_bytes // self._slot_bytes)
        self._layout = layout
        self._ranks = ranks
        self._writes: dict[int, _RunningWrite] = {}  # by the number of their work
        self._swept_ms = 0
        self._list_stored(space)

    @property
    def used_bytes(self) -> int:
        return self.table.used_slots * self._slot_bytes

    @property
    def busy(self) -> bool:
        return bool(self._writes or self.table.drops)

    def plan(self, number: int, paths: list[list[str]], host: TierTable) -> DiskWork | None:
        """Each path is a prompt's entries from its start. Each rank deletes before it writes, and so keeps the size."""
        table = self.table
        for path in paths:
            table.use(reversed(path))
        entries = dict.fromkeys(entry for path in paths for entry in path)
        lacking = [entry for entry in entries if entry not in table.entries and entry not in table.arriving]
        lacking = [entry for entry in lacking if entry in host.entries or entry in host.arriving]
        slots = dict(zip(lacking, table.allocate(list(map(self._count_slots, lacking))), strict=False))
        if not (slots or table.drops):
            return None
        table.arriving.update(slots)
        self._writes[number] = _RunningWrite(paths, slots)
        work = DiskWork(str(self.folder), table.drops, list(slots))
        table.drops = []
        return work

    def receive(self, number: int, written: Iterable[str]) -> None:
        """One rank's answer."""
        write = self._writes[number]
        write.answers.append(set(written))
        if len(write.answers) < self._ranks:
            return
        del self._writes[number]
        for entry, slots in write.slots.items():
            if all(entry in answer for answer in write.answers):
                self.table.add(entry, slots)
            else:
                self.table.abandon(entry)
                self.table.free(slots)
        for path in write.paths:
            self.table.use(reversed(path))  # its end leaves before its start, which it needs

    def announce(self) -> None:
        """Has the index told of every entry."""
        self.table.changes[:] = [("store", entry) for entry in sorted(self.table.entries)]

    def purge_unclaimed_folders(self, purges: Purges) -> None:
        """Those of this node that no pod has now. The pod's own entries go through its table."""
        if purges.latest_ms > self._swept_ms:
            self._swept_ms = purges.latest_ms
            threading.Thread(target=_sweep, args=[self.folder.parent, purges], name="warmpod-purge").start()

    def close(self) -> None:
        self._lock_file.close()

    def _count_slots(self, entry: str) -> int:
        group, _ = group_and_key(entry)
        return len(self._layout.groups[group].engine_groups)

    def _list_stored(self, space: str) -> None:
        """Takes an earlier pod's whole entries into the table, and deletes all else."""
        for partial in self.folder.glob(f"*/*/*{PARTIAL_SUFFIX}"):
            partial.unlink()
        names = list(self.backend.scan())
        pieces = Counter(piece.entry for piece in map(Piece.parse, names) if piece and piece.ranks == self._ranks)
        for entry, found in pieces.items():
            if found == self._ranks and entry.startswith(space):
                for slots in self.table.allocate([self._count_slots(entry)]):
                    self.table.add(entry, slots)
        kept = {str(Piece(entry, rank, self._ranks)) for entry in self.table.entries for rank in range(self._ranks)}
        self.backend.delete([name for name in names if name not in kept])
        self.table.drops.clear()


def _claim_folder(root: Path, space: str) -> TextIO:
    """A free folder of this space, or else of another, or else a new one. It is ours until the file is closed."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # prompts can be recovered from their cache
    if root.stat().st_uid != os.geteuid():
        raise PermissionError(f"{root} belongs to another user")
    known = sorted(root.glob(f"*/{LOCK_FILE}"), key=lambda path: (path.read_text() != space, path))
    new = (root / str(number) / LOCK_FILE for number in count())
    lock_file = next(filter(None, map(_try_lock, known)), None) or next(filter(None, map(_try_lock, new)))
    lock_file.truncate(0)
    lock_file.write(space)
    lock_file.flush()
    return lock_file


def _try_lock(path: Path) -> TextIO | None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    lock_file = path.open("a")
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock_file.close()
        return None
    return lock_file


def _sweep(root: Path, purges: Purges) -> None:
    for path in root.glob(f"*/{LOCK_FILE}"):
        try:
            if lock_file := _try_lock(path):
                lock_file.close()  # a pod that starts meanwhile may have the folder
                backend = FolderBackend(path.parent)
                pieces = filter(None, map(Piece.parse, backend.scan()))
                backend.delete([str(piece) for piece in pieces if is_purged(piece.entry, purges)])
        except OSError as error:
            log.error("Cannot purge %s: %s", path.parent, error)
