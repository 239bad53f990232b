"""Knows whose prompt each device block holds, so that a purge can free one tenant's, and eviction can choose."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from cluster.config.patching import replace_name
from cluster.engine.batch_blocks import BatchBlocks
from cluster.engine.pins import PinnedBlocks
from cluster.prefix.layout import Layout
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.tenancy import Purges, owner_tag


class BlockOwners:
    """A block belongs to the request that allocated it. Only requests with the same salt can share it later."""

    def __init__(self, scheduler: Any, layout: Layout, on_swept: Callable[[], None]) -> None:
        manager = scheduler.kv_cache_manager
        self._scheduler = scheduler
        self._pool = manager.block_pool
        self._on_swept = on_swept
        self.pins = PinnedBlocks(self._pool, layout)
        self._tags: list[bytes | None] = [None] * self._pool.num_gpu_blocks
        self._batch_blocks = BatchBlocks(self._pool)
        self._allocating: bytes | None = None
        self._allocating_for_batch = False
        self._purges = Purges({})
        self._purged_requests: set[str] = set()  # they go on caching until they end
        # vLLM keeps no owner of a block, and can neither pin one nor reset only a part of its cache.
        self._allocate = replace_name(manager, "allocate_slots", self._allocate_for)
        self._take = replace_name(self._pool, "get_new_blocks", self._take_blocks)
        self._free = replace_name(scheduler, "_free_blocks", self._end)

    def add(self, request: Any, scheduler_hints: SchedulerHints) -> None:
        request.warmpod_owner = owner_tag(scheduler_hints.tenant)
        request.warmpod_pin = scheduler_hints.pin
        if self._purges.cover(request.warmpod_owner):
            self._purged_requests.add(request.request_id)

    def purge(self, purges: Purges) -> None:
        self._purges = purges
        running = self._scheduler.requests.items()
        self._purged_requests = {name for name, each in running if self._is_purged(each.warmpod_owner)}
        self._sweep()

    def end_step(self) -> None:
        if self._purged_requests and self._purged_requests.isdisjoint(self._scheduler.requests):
            self._purged_requests.clear()
            self._sweep()

    def _is_purged(self, tag: bytes | None) -> bool:
        return tag is not None and self._purges.cover(tag)

    def _sweep(self) -> None:
        purged_tags = set(filter(self._is_purged, set(self._tags)))
        block_ids = [block_id for block_id, tag in enumerate(self._tags) if tag in purged_tags]
        self._pool.evict_blocks(set(block_ids))
        self.pins.lose(block_ids)
        unused = [block for block in map(self._pool.blocks.__getitem__, block_ids) if not block.ref_cnt]
        for block in unused:
            self._pool.free_block_queue.remove(block)
        self._pool.free_block_queue.prepend_n(unused)
        self._on_swept()

    def _allocate_for(self, request: Any, *args: Any, **options: Any) -> Any:
        self._allocating = request.warmpod_owner
        self._allocating_for_batch = request.warmpod_is_batch
        blocks = self._allocate(request, *args, **options)
        if blocks is not None and (hit := options.get("new_computed_blocks")):
            self._batch_blocks.note_used(chain(*hit.blocks), request.warmpod_is_batch)
        return blocks

    def _take_blocks(self, count: int, *args: Any, **options: Any) -> Any:
        if self._allocating_for_batch:
            self._batch_blocks.step_forward(count)
        self.pins.step_aside(count)
        blocks = self._take(count, *args, **options)
        self._batch_blocks.note_allocated(blocks, self._allocating_for_batch)
        for block in blocks:
            self._tags[block.block_id] = self._allocating
        self.pins.lose(block.block_id for block in blocks)
        return blocks

    def _end(self, request: Any) -> None:
        self._free(request)
        if request.warmpod_pin and request.num_computed_tokens >= request.num_prompt_tokens:
            self.pins.add(request.warmpod_pin, request.block_hashes)
