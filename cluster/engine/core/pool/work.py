"""What the connector's scheduler side asks of its workers, and what they answer."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata


class Copy(NamedTuple):
    entry: str
    blocks: tuple[tuple[int, int], ...]  # (engine group, block id) for each of the groups that the entry spans


class Load(NamedTuple):
    request_id: str
    tokens: int
    copies: list[Copy] | None  # None if the load cannot be made, which the workers must report as a failure


@dataclass
class Work(KVConnectorMetadata):  # type: ignore[misc]
    number: int
    loads: list[Load] = field(default_factory=list)
    drops: list[str] = field(default_factory=list)  # from host memory
    saves: list[Copy] = field(default_factory=list)  # from the device to host memory
    writes: list[list[str]] = field(default_factory=list)  # to the store if it lacks them, the most useful first
    write_s: float | None = None  # time allowed for them, when that is not the usual


class Restore(NamedTuple):
    from_store: bool
    tokens_per_s: float


@dataclass
class Outcome(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Each rank answers each work's saves once, and each list of writes once."""

    saved: list[tuple[int, list[int]]] = field(default_factory=list)  # a work's number, and its saves' sizes in bytes
    written: int = 0
    used: list[tuple[str, int]] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)  # by the field of `Counters`

    def aggregate(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})
