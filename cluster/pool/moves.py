"""The copies that a scheduler asks of each rank, and what a rank answers."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from cluster.pool.peers import Source
from cluster.pool.table import Slots

Tier = Literal["host", "disk", "peer", "store"]


class Copy(Struct, gc=False):  # a long prompt has thousands, made on the scheduler's thread
    """One entry. Each tuple has an item for each engine group that it spans."""

    entry: str
    groups: tuple[int, ...]
    blocks: tuple[int, ...] = ()  # on the device; none if it goes only to host memory
    slots: Slots = ()  # in this pod's host memory; none if it only passes through
    peer_slots: Slots = ()


@dataclass
class Load:
    """A restore, or a part of what another pod offers."""

    number: int
    request_id: str | None = None
    tokens: int = 0
    possible: bool = True  # one that is not must still be reported by the workers, as a failure
    from_host: list[Copy] = field(default_factory=list)
    disk_folder: str = ""
    from_disk: list[Copy] = field(default_factory=list)
    from_peers: list[tuple[Source, list[Copy]]] = field(default_factory=list)
    from_peer_disks: list[tuple[Source, list[Copy]]] = field(default_factory=list)
    from_store: list[Copy] = field(default_factory=list)

    @property
    def tier(self) -> Tier:
        """The slowest that it reads."""
        if self.from_store:
            return "store"
        if self.from_peers or self.from_peer_disks:
            return "peer"
        return "disk" if self.from_disk else "host"

    @property
    def from_other_pods(self) -> list[Copy]:
        return [copy for _, copies in self.from_peers + self.from_peer_disks for copy in copies]

    @property
    def kept(self) -> list[Copy]:
        """What it brings to this pod's host memory."""
        return [copy for copy in self.from_disk + self.from_other_pods + self.from_store if copy.slots]


@dataclass
class Loaded:
    number: int
    succeeded: bool = False
    seconds: float = 0
    peer_bytes: int = 0
    lost: list[str] = field(default_factory=list)  # pieces that the store turned out not to hold
    disk_failed: bool = False
    faults: Counter[str] = field(default_factory=Counter)  # by the field of `Counters`


class DiskWork(NamedTuple):
    folder: str
    drops: list[str]  # entries to delete
    writes: list[str]  # and then, from host memory


class Written(NamedTuple):
    used: list[tuple[str, int]]  # as in `StoreNews`; it sets the order of use, and the sizes went ahead of it
    faults: Counter[str]
