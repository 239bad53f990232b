"""Keeps the blocks of pinned prompts out of eviction's way.

They stay among vLLM's free blocks, so a running request that finds no other block still takes them. Routers then see
that the pin is gone, and send its prompt again.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from cluster.prefix.layout import Layout
from cluster.protocol.hints import PinHint
from cluster.protocol.pod_info import PinState


class PinnedBlocks:
    def __init__(self, pool: Any, layout: Layout) -> None:
        self.states: dict[str, PinState] = {}
        self.changed = False
        self._pool = pool
        self._layout = layout
        self._by_pin: dict[str, set[int]] = {}
        self._block_ids: set[int] = set()

    def add(self, pin: PinHint, block_hashes: Sequence[bytes]) -> None:
        """Pins all that is cached along a prompt, if the budget has room for it."""
        self._drop([pin.name])
        block_ids = {
            block.block_id
            for group in self._layout.groups
            for block_hash in block_hashes
            for block in self._pool.get_cached_block(block_hash, group.engine_groups) or ()
        }
        fits = len(self._block_ids | block_ids) <= pin.max_share * self._pool.num_gpu_blocks
        if fits:
            self._by_pin[pin.name] = block_ids
            self._block_ids |= block_ids
        self.states[pin.name] = PinState(fits, len(block_ids) / self._pool.num_gpu_blocks, pin.version)
        self.changed = True

    def keep_only(self, names: Collection[str]) -> None:
        if gone := self.states.keys() - set(names):
            self._drop([*gone, *self.states.keys() - self._by_pin.keys()])  # those that did not fit may fit now

    def lose(self, block_ids: Iterable[int]) -> None:
        if self._block_ids and (lost := self._block_ids.intersection(block_ids)):
            self._drop([name for name, held in self._by_pin.items() if not held.isdisjoint(lost)])

    def step_aside(self, count: int) -> None:
        """Moves the pinned blocks among the next `count` that would be evicted to the end of the queue."""
        if not self._block_ids:
            return
        queue = self._pool.free_block_queue
        pinned: list[Any] = []
        others: list[Any] = []
        while wanted := min(count - len(others), queue.num_free_blocks):
            for block in queue.popleft_n(wanted):
                (pinned if block.block_id in self._block_ids else others).append(block)
        queue.prepend_n(others)
        queue.append_n(pinned)

    def _drop(self, names: Iterable[str]) -> None:
        for name in names:
            self.states.pop(name, None)
            self._by_pin.pop(name, None)
        self._block_ids = set[int]().union(*self._by_pin.values())
        self.changed = True
