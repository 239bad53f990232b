"""One rank's slab, cut into slots of one device block each."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cluster.pool.buffers import new_buffer
from cluster.pool.moves import Copy
from cluster.pool.pages import Pages
from cluster.pool.slab import Slab
from cluster.pool.table import Slots
from cluster.pool.transport import Span


class SlotPages:
    """`page_bytes` has a block's size for each engine group. vLLM pads them all to the largest, and so does a slot."""

    def __init__(self, slab: Slab, pages: Pages, page_bytes: list[int]) -> None:
        self._slab = slab
        self._pages = pages
        self._page_bytes = page_bytes
        self._slot_bytes = max(page_bytes)

    def size_bytes(self, copies: Iterable[Copy]) -> int:
        return sum(self._page_bytes[group] for copy in copies for group in copy.groups)

    def fence(self) -> Any:
        return self._pages.fence()

    def save(self, copies: Sequence[Copy], fence: Any) -> None:
        self._pages.save(self._placed_blocks(copies), fence)

    def restore(self, copies: Sequence[Copy], fence: Any) -> None:
        if placed := self._placed_blocks(copies):
            self._pages.restore(placed, fence)

    def spans(self, copies: Iterable[Copy]) -> list[Span]:
        """What to read from a peer. Slots that are consecutive at both ends make one span."""
        spans: list[Span] = []
        for copy in copies:
            for group, peer_slot, slot in zip(copy.groups, copy.peer_slots, copy.slots, strict=True):
                theirs = peer_slot * self._slot_bytes
                ours = slot * self._slot_bytes
                size_bytes = 0
                if spans and (spans[-1][0] + spans[-1][2], spans[-1][1] + spans[-1][2]) == (theirs, ours):
                    theirs, ours, size_bytes = spans.pop()
                spans.append((theirs, ours, size_bytes + self._page_bytes[group]))
        return spans

    def gather(self, copy: Copy, extra_bytes: int) -> memoryview:
        """An entry's pages in a row, as the store holds them, with room after them."""
        piece = new_buffer(self.size_bytes([copy]) + extra_bytes)
        address = np.frombuffer(piece, np.uint8).ctypes.data
        for slot_address, offset, size_bytes in self._parts(copy.groups, copy.slots):
            ctypes.memmove(address + offset, slot_address, size_bytes)  # it releases the interpreter
        return piece

    def scatter(self, copy: Copy, piece: memoryview) -> None:
        address = np.frombuffer(piece, np.uint8).ctypes.data
        for slot_address, offset, size_bytes in self._parts(copy.groups, copy.slots):
            ctypes.memmove(slot_address, address + offset, size_bytes)

    def _parts(self, groups: tuple[int, ...], slots: Slots) -> Iterator[tuple[int, int, int]]:
        offset = 0
        for group, slot in zip(groups, slots, strict=True):
            yield self._slab.address + slot * self._slot_bytes, offset, self._page_bytes[group]
            offset += self._page_bytes[group]

    def _placed_blocks(self, copies: Iterable[Copy]) -> list[tuple[tuple[tuple[int, int]], int]]:
        return [
            (((group, block),), slot * self._slot_bytes)
            for copy in copies
            for group, block, slot in zip(copy.groups, copy.blocks, copy.slots, strict=False)
        ]
