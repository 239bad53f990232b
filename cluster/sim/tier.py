"""A model of host memory or of the shared store: entries from the least recently used."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

Entry = tuple[int, int]  # a layout's group, and a key


class Tier:
    def __init__(self, pages: float, entry_pages: Sequence[int], masks: Sequence[dict[int, int]], bit: int) -> None:
        self._spare_pages, self._entry_pages, self._masks, self._bit = pages, entry_pages, masks, bit
        self._entries: OrderedDict[Entry, None] = OrderedDict()

    def save(self, path: Iterable[tuple[Entry, bool]]) -> None:
        """From a prompt's end to its start. An entry marked false is only refreshed."""
        entries = self._entries
        for entry, present in path:
            if entry in entries:
                entries.move_to_end(entry)
            elif present:
                entries[entry] = None
                group, key = entry
                self._spare_pages -= self._entry_pages[group]
                self._masks[group][key] = self._masks[group].get(key, 0) | self._bit
        while self._spare_pages < 0:
            (group, key), _ = entries.popitem(last=False)
            self._spare_pages += self._entry_pages[group]
            if others := self._masks[group].pop(key) & ~self._bit:
                self._masks[group][key] = others

    def demote(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry in self._entries:
                self._entries.move_to_end(entry, last=False)
