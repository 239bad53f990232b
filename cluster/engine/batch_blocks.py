"""Makes batch work evict its own cached blocks before those of other classes."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from cluster.config.classes import BATCH_CACHE_SHARE
from cluster.config.patching import replace_name


class BatchBlocks:
    """A block is batch work's from when such a request allocates it, until another class hits it."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._block_ids: set[int] = set()
        self._cached: OrderedDict[int, Any] = OrderedDict()  # those that no request holds, from the first to leave
        self._kept_blocks = int(BATCH_CACHE_SHARE * pool.num_gpu_blocks)
        # vLLM has one order of eviction for all requests.
        self._free = replace_name(pool, "free_blocks", self._free_blocks)

    def note_used(self, blocks: Iterable[Any], is_batch: bool) -> None:
        """For the blocks that a request hits."""
        if not self._block_ids:
            return
        for block in blocks:
            self._cached.pop(block.block_id, None)
            if not is_batch:
                self._block_ids.discard(block.block_id)

    def note_allocated(self, blocks: list[Any], is_batch: bool) -> None:
        self.note_used(blocks, is_batch)
        if is_batch:
            self._block_ids.update(block.block_id for block in blocks)

    def step_forward(self, count: int) -> None:
        """Puts batch blocks before the other classes' among the next `count` that would be evicted."""
        if len(self._cached) <= self._kept_blocks:
            return
        queue = self._pool.free_block_queue
        first: list[Any] = []
        others: list[Any] = []
        for block in queue.popleft_n(count):
            self._cached.pop(block.block_id, None)
            is_others = block.block_hash is not None and block.block_id not in self._block_ids
            (others if is_others else first).append(block)
        while len(first) < count and len(self._cached) > self._kept_blocks:
            _, block = self._cached.popitem(last=False)
            if not block.ref_cnt:  # a copy to host memory may hold it
                queue.remove(block)
                first.append(block)
        queue.prepend_n(first + others)

    def _free_blocks(self, blocks: Iterable[Any], *args: Any, **options: Any) -> None:
        if not self._block_ids:
            return self._free(blocks, *args, **options)  # type: ignore[no-any-return]
        blocks = list(blocks)
        self._free(blocks, *args, **options)
        for block in blocks:
            if block.block_id in self._block_ids and not block.ref_cnt and block.block_hash is not None:
                self._cached[block.block_id] = block
                self._cached.move_to_end(block.block_id)
