"""What the store holds, from the least recently used entry to the most."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping

from cluster.pool.store.names import Piece, listed_key
from cluster.prefix.holdings import Holdings
from cluster.protocol.reports import StoreNews

PLACES_KEPT_S = 600


class Catalog:
    """Keeps `holdings` equal to the entries that have all their pieces.

    An entry that is lost keeps its place in the order for a while, since a server that timed out still holds it.
    """

    def __init__(self, holdings: Holdings, server_of: Callable[[str], str]) -> None:
        self.used_bytes: Counter[str] = Counter()  # by server
        self._holdings = holdings
        self._server_of = server_of
        self._servers: dict[str, str] = {}  # by entry
        self._entries: OrderedDict[str, dict[Piece, int]] = OrderedDict()  # a lost one has no pieces
        self._lost_at: dict[str, float] = {}
        self._evicted_at: dict[str, float] = {}  # their deletion may have failed

    def __len__(self) -> int:
        return len(self._servers)

    def apply(self, news: StoreNews) -> None:
        for name in news.lost:
            self._lose(name)
        for name, size_bytes in news.used:
            self._use(name, size_bytes)
        for entry in filter(self._entries.__contains__, news.superseded):
            self._entries.move_to_end(entry, last=False)

    def apply_scan(self, found: Mapping[str, int]) -> None:
        """`found` has the size of each piece in the store. Being found is no use, so it moves no known entry."""
        known = self.names()
        for name in known - found.keys():
            self._lose(name)
        for name, size_bytes in found.items():
            if name not in known and size_bytes and (piece := Piece.parse(name)):
                was_evicted = piece.entry in self._evicted_at
                self._add(piece, size_bytes)
                if was_evicted:
                    self._entries.move_to_end(piece.entry, last=False)
        long_ago = time.monotonic() - PLACES_KEPT_S
        for entry in [entry for entry, at in self._lost_at.items() if at <= long_ago]:
            del self._entries[entry], self._lost_at[entry]
        self._evicted_at = {entry: at for entry, at in self._evicted_at.items() if at > long_ago}

    def _use(self, name: str, size_bytes: int) -> None:
        """A size of 0 stands for a piece that was there already."""
        piece = Piece.parse(name)
        if piece is None:
            return
        if size_bytes and piece not in self._entries.get(piece.entry, ()):
            self._add(piece, size_bytes)
        if piece.entry in self._entries:
            self._entries.move_to_end(piece.entry)

    def _add(self, piece: Piece, size_bytes: int) -> None:
        self._lost_at.pop(piece.entry, None)
        self._evicted_at.pop(piece.entry, None)
        pieces = self._entries.setdefault(piece.entry, {})
        pieces[piece] = size_bytes
        server = self._servers.setdefault(piece.entry, self._server_of(str(piece)))
        self.used_bytes[server] += size_bytes
        if len(pieces) == piece.ranks:
            self._holdings.store(0, [listed_key(piece.entry)])

    def _lose(self, name: str) -> None:
        piece = Piece.parse(name)
        if piece and piece in (pieces := self._entries.get(piece.entry, {})):
            if len(pieces) == piece.ranks:
                self._holdings.remove(0, [listed_key(piece.entry)])
            self.used_bytes[self._servers[piece.entry]] -= pieces.pop(piece)
            if not pieces:
                del self._servers[piece.entry]
                self._lost_at[piece.entry] = time.monotonic()

    def recount(self) -> None:
        """Call it when a server has left or come back, since entries then belong elsewhere."""
        self.used_bytes.clear()
        for entry in self._servers:
            pieces = self._entries[entry]
            server = self._servers[entry] = self._server_of(str(next(iter(pieces))))
            self.used_bytes[server] += sum(pieces.values())

    def evict(self, budgets_bytes: Mapping[str, int]) -> list[str]:
        """Forgets the oldest entries until each server's rest fits its budget, and returns the pieces to delete.

        They go from all servers alike: a prefix is spread over them, and one with gaps is of little use.
        """
        evicted: list[str] = []
        while any(self.used_bytes[server] > budget_bytes for server, budget_bytes in budgets_bytes.items()):
            entry, pieces = next(iter(self._entries.items()))
            for name in list(map(str, pieces)):
                self._lose(name)
                evicted.append(name)
            del self._entries[entry], self._lost_at[entry]
            self._evicted_at[entry] = time.monotonic()
        return evicted

    def lose_all(self) -> None:
        for name in self.names():
            self._lose(name)

    def names(self) -> set[str]:
        return {str(piece) for entry in self._servers for piece in self._entries[entry]}
