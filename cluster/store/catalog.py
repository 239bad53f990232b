"""What the store holds, from the least recently used entry to the most."""

from collections import OrderedDict

from cluster.index.schema import StoreNews
from cluster.prefix.holdings import Holdings
from cluster.store.names import Piece, listed_key


class Catalog:
    """Keeps `holdings` equal to the entries that have all their pieces."""

    def __init__(self, holdings: Holdings) -> None:
        self.used_bytes = 0
        self._holdings = holdings
        self._entries: OrderedDict[str, dict[Piece, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def apply(self, news: StoreNews) -> None:
        for name in news.lost:
            self._lose(name)
        for name, size_bytes in news.used:
            self._use(name, size_bytes)
        for entry in filter(self._entries.__contains__, news.spent):
            self._entries.move_to_end(entry, last=False)

    def _use(self, name: str, size_bytes: int) -> None:
        """A size of 0 stands for a piece that was there already."""
        piece = Piece.parse(name)
        if piece is None:
            return
        if size_bytes and piece not in self._entries.get(piece.entry, ()):
            pieces = self._entries.setdefault(piece.entry, {})
            pieces[piece] = size_bytes
            self.used_bytes += size_bytes
            if len(pieces) == piece.ranks:
                self._holdings.store(0, [listed_key(piece.entry)])
        if piece.entry in self._entries:
            self._entries.move_to_end(piece.entry)

    def _lose(self, name: str) -> None:
        piece = Piece.parse(name)
        if piece and piece in (pieces := self._entries.get(piece.entry, {})):
            if len(pieces) == piece.ranks:
                self._holdings.remove(0, [listed_key(piece.entry)])
            self.used_bytes -= pieces.pop(piece)
            if not pieces:
                del self._entries[piece.entry]

    def evict(self, budget_bytes: int) -> list[str]:
        """Forgets the oldest entries until the rest fit, and returns the pieces to delete."""
        evicted: list[str] = []
        while self.used_bytes > budget_bytes:
            for name in list(map(str, next(iter(self._entries.values())))):
                self._lose(name)
                evicted.append(name)
        return evicted

    def names(self) -> set[str]:
        return {str(piece) for pieces in self._entries.values() for piece in pieces}
