"""What the connector's scheduler side asks of its workers, and what they answer."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from msgspec import Struct, msgpack
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

from cluster.pool.moves import Copy, DiskWork, Load, Loaded, Written
from cluster.protocol.reports import PIN_PROBLEM_FILE, RANK_FILE, write_whole

log = logging.getLogger(__name__)


@dataclass
class Work(KVConnectorMetadata):  # type: ignore[misc]
    number: int
    drops: list[str] = field(default_factory=list)  # from host memory; their slots may be in the loads and saves
    loads: list[Load] = field(default_factory=list)
    saves: list[Copy] = field(default_factory=list)  # from the device to host memory
    writes: list[list[str]] = field(default_factory=list)  # to the store if it lacks them, the most useful first
    write_s: float | None = None  # time allowed for them, when that is not the usual
    disk: DiskWork | None = None


@dataclass
class Outcome(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Each rank answers each work's saves, its disk's part and each list of writes once.

    It ends each load, then releases it.
    """

    saved: list[tuple[int, bool]] = field(default_factory=list)  # a work's number, and whether its saves succeeded
    stored: list[tuple[str, int]] = field(default_factory=list)  # pieces, before the end of their list of writes
    written: list[Written] = field(default_factory=list)
    on_disk: list[tuple[int, Written]] = field(default_factory=list)  # by the number of the work
    loaded: list[Loaded] = field(default_factory=list)
    released: list[int] = field(default_factory=list)  # loads that can no longer write to their slots

    def aggregate(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class RankMemory(Struct):
    """A rank's host memory. It goes by a file in the pod's private folder.

    The scheduler needs it while it is being built, and vLLM's own handshake comes only after that (v1/engine/core.py).
    """

    slots: int
    slot_bytes: int
    pages: str  # a digest of how its tensors hold a block
    transport: str = ""  # the name of its wire format
    address: str = ""  # of its own port, if it is not on the scheduler's node
    transport_fault: str = ""
    rdma_fault: str = ""

    def write(self, folder: str, rank: int) -> None:
        write_whole(Path(folder, RANK_FILE.format(rank)), msgpack.encode(self))

    @classmethod
    def read(cls, folder: str, rank: int, wait_s: float = 0) -> Self:
        path = Path(folder, RANK_FILE.format(rank))
        deadline = time.monotonic() + wait_s
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return msgpack.decode(path.read_bytes(), type=cls)


class PinProblem:
    """A rank's failure to pin its memory. It goes by a file too, since it can come while the engine runs no step."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder, PIN_PROBLEM_FILE)

    def write(self, problem: str) -> None:
        """A pod's ranks fail alike, so one speaks for all."""
        log.warning(problem)
        write_whole(self._path, problem.encode())

    def read(self) -> str | None:
        return self._path.read_text() if self._path.exists() else None
