"""A model of host memory, a disk or the shared store: spare entries leave first, and then the least recently used."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence

Entry = tuple[int, int]  # a layout's group, and a key
Path = Sequence[tuple[Entry, bool]]  # from a prompt's end to its start, with whether the pod has each entry's pages


class Tier:
    """It keeps its `bit` current in `masks`, a router's view of it."""

    def __init__(self, pages: float, entry_pages: Sequence[int], masks: Sequence[dict[int, int]], bit: int) -> None:
        self.sibling: Container[Entry] = ()  # the pod's other tier, since the router sees the two as one
        self._free_pages = pages
        self._entry_pages = entry_pages
        self._masks = masks
        self._bit = bit
        self._entries: OrderedDict[Entry, None] = OrderedDict()
        self._spare: OrderedDict[Entry, None] = OrderedDict()

    def __contains__(self, entry: object) -> bool:
        return entry in self._entries or entry in self._spare

    def save(self, path: Path) -> int:
        """Returns how many pages were new. An entry whose pages the pod lacks is only refreshed."""
        entries = self._entries
        new_pages = 0
        for entry, present in path:
            if entry in entries:
                entries.move_to_end(entry)
            elif entry in self._spare:
                del self._spare[entry]
                entries[entry] = None
            elif present:
                entries[entry] = None
                group, key = entry
                new_pages += self._entry_pages[group]
                self._masks[group][key] = self._masks[group].get(key, 0) | self._bit
        self._free_pages -= new_pages
        while self._free_pages < 0:
            self._evict()
        return new_pages

    def _evict(self) -> None:
        entry, _ = (self._spare or self._entries).popitem(last=False)
        group, key = entry
        self._free_pages += self._entry_pages[group]
        if entry not in self.sibling and (others := self._masks[group].pop(key) & ~self._bit):
            self._masks[group][key] = others

    def mark_spare(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry in self._entries:
                del self._entries[entry]
                self._spare[entry] = None
