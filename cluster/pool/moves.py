"""The copies that a scheduler asks of each rank, and what a rank answers."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from cluster.pool.host import Slots
from cluster.pool.peers import Source

Tier = Literal["host", "peer", "store"]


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
    from_peers: list[tuple[Source, list[Copy]]] = field(default_factory=list)
    from_store: list[Copy] = field(default_factory=list)

    @property
    def tier(self) -> Tier:
        """The slowest that it reads."""
        if self.from_store:
            return "store"
        return "peer" if self.from_peers else "host"

    @property
    def kept(self) -> list[Copy]:
        """What it brings to this pod's host memory."""
        fetched = [copy for _, copies in self.from_peers for copy in copies] + self.from_store
        return [copy for copy in fetched if copy.slots]


@dataclass
class Loaded:
    number: int
    succeeded: bool = False
    seconds: float = 0
    peer_bytes: int = 0
    lost: list[str] = field(default_factory=list)  # pieces that the store turned out not to hold
    faults: Counter[str] = field(default_factory=Counter)  # by the field of `Counters`


class Written(NamedTuple):
    used: list[tuple[str, int]]  # as in `StoreNews`; it sets the order of use, and the sizes went ahead of it
    faults: Counter[str]
