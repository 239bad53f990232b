"""Names in the store.

An *entry* is one block, or one Mamba state, of one group of a layout. Each parallel rank stores its own *piece* of it.
A *space* is a digest of all that decides those bytes but the prompt, so pods restore from each other within a space.
"""

import hashlib
import re
from functools import cache
from typing import NamedTuple

from cluster.protocol.tenancy import TAG_BYTES, Purges

FORMAT = 2  # part of every space: raise it with any change to a piece's bytes, or to what a space covers
_PIECE = re.compile(r"(?P<entry>[0-9a-f]{32}-\d+-[0-9a-f]{64})-(?P<rank>\d+)of(?P<ranks>\d+)")


class Piece(NamedTuple):
    entry: str
    rank: int
    ranks: int

    def __str__(self) -> str:
        return f"{self.entry}-{self.rank}of{self.ranks}"

    @classmethod
    def parse(cls, name: str) -> "Piece | None":
        match = _PIECE.fullmatch(name)
        return cls(match["entry"], int(match["rank"]), int(match["ranks"])) if match else None


def entry_name(space: str, group: int, block_hash: bytes) -> str:
    return f"{space}-{group}-{block_hash.hex()}"


def with_owner(tag: bytes, block_hash: bytes) -> bytes:
    """What names an entry: its owner's tag in place of the start of its hash. The index's key is at the other end."""
    return tag + block_hash[TAG_BYTES:]


def is_purged(entry: str, purges: Purges) -> bool:
    return purges.cover(bytes.fromhex(entry[-64:])[:TAG_BYTES])


def peer_space_of(space: str, wire_formats: set[str]) -> str:
    """Peers need the same wire format as well as the same space."""
    return "+".join([space, *sorted(wire_formats)])


def space_in(peer_space: str) -> str:
    return peer_space.partition("+")[0]


def group_and_key(entry: str) -> tuple[int, int]:
    return int(entry.split("-")[1]), int(entry[-16:], 16)


@cache
def namespace(space: str, group: int) -> int:
    """The index lists the store as one set of numbers: each entry's key, XOR this."""
    return int.from_bytes(hashlib.sha256(f"{space}-{group}".encode()).digest()[:8])


def listed_key(entry: str) -> int:
    group, key = group_and_key(entry)
    return key ^ namespace(entry.partition("-")[0], group)


@cache
def namespaces(space: str | None, groups: int) -> tuple[int, ...]:
    return tuple(namespace(space, group) for group in range(groups)) if space else ()
