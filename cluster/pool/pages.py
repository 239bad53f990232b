"""Bulk copies between a worker's device cache and its slab.

A block is scattered over the layers in the cache, and contiguous in the slab. So one kernel gathers a batch of blocks
into a staging buffer on the device, and DMAs carry them on from there. A restore is the reverse. Large blocks skip the
staging buffer where the device can copy them as they lie.

The model's thread needs the GIL for each kernel that it launches, so a batch makes as few calls to torch as it can.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from cluster.pool.dma import open_dma, stretches_of
from cluster.pool.slab import Slab
from cluster.pool.views import Columns, GroupViews

Blocks = Sequence[tuple[int, int]]  # (engine group, block id)
Copies = Sequence[tuple[Blocks, int]]  # the blocks lie one after another from this offset in the slab
Pairs = tuple[list[torch.Tensor], list[torch.Tensor]]  # on the device, and in the slab

# Of device memory, for each of four lanes. A step's own small copies wait behind a batch, so more would slow the model.
STAGING_BYTES = 16 << 20
BATCH_BLOCKS = 256  # bounds how long the GIL is held to prepare a batch
DIRECT_FROM_BYTES = 512 << 10


class _Batch(NamedTuple):
    group: GroupViews
    block_ids: Sequence[int]
    offsets: Sequence[int]  # of each block in the slab, in rising order
    device_ids: torch.Tensor | None  # the same ids on the device, for a group that is staged


class Pages:
    """`save` and `restore` may be called from several threads. Once either returns or raises, its copies have ended."""

    def __init__(
        self,
        kv_caches: dict[str, Any],
        layers_by_group: list[list[str]],
        blocks: int,
        slab: Slab,
        *,
        always_stage: bool = False,
    ) -> None:
        self._blocks = blocks
        self._slab = slab
        self._groups = [GroupViews(kv_caches, layers, blocks) for layers in layers_by_group]
        self._device = next(view.device for group in self._groups for view in group.views)
        self._runtime = torch.get_device_module(self._device)  # torch.cuda, torch.npu, or torch.cpu's stand-ins
        self._staged = {group for group in self._groups if group.views and (always_stage or _needs_staging(group))}
        staging_bytes = max((_batch_blocks(group) * group.block_bytes for group in self._staged), default=0)
        # Two lanes each way: one gathers or scatters while the other has the bus.
        self._saving = [_Lane(self._device, staging_bytes, slab) for _ in range(2)]
        self._restoring = [_Lane(self._device, staging_bytes, slab) for _ in range(2)]

    def size_bytes(self, blocks: Blocks) -> int:
        return sum(self._groups[group].block_bytes for group, _ in blocks)

    def fence(self) -> Any:
        """Call it on the model's thread. It marks the point that the device must reach before a copy begins."""
        event = _new_event(self._device)
        event.record()
        return event

    def save(self, copies: Copies, fence: Any) -> None:
        self._copy(copies, fence, self._saving, self._save_batch)

    def restore(self, copies: Copies, fence: Any) -> None:
        self._copy(copies, fence, self._restoring, self._restore_batch)

    def _copy(self, copies: Copies, fence: Any, lanes: list["_Lane"], start: Callable[[_Batch, "_Lane"], None]) -> None:
        self._runtime.set_device(self._device)
        with torch.inference_mode():
            batches = self._batches(copies, lanes[0])  # their `device_ids` must outlive the kernels
            fence.synchronize()
            try:
                for batch, lane in zip(batches, itertools.cycle(lanes)):
                    lane.wait()  # so that a short restore never queues behind all of a long one
                    with lane.in_use():
                        start(batch, lane)
            finally:
                for lane in lanes:
                    lane.wait()

    def _save_batch(self, batch: _Batch, lane: "_Lane") -> None:
        if batch.device_ids is not None:
            batch.group.gather(batch.device_ids, lane.columns(batch.group, len(batch.offsets)))
            lane.dma.to_slab(stretches_of(batch.offsets, batch.group.block_bytes))
        elif _suits_numpy(self._device):
            for in_cache, in_slab in self._arrays(batch):
                np.copyto(in_slab, in_cache)
        else:
            on_device, on_host = self._pair(batch)
            torch._foreach_copy_(on_host, on_device, non_blocking=True)

    def _restore_batch(self, batch: _Batch, lane: "_Lane") -> None:
        if batch.device_ids is not None:
            lane.dma.to_staging(stretches_of(batch.offsets, batch.group.block_bytes))
            batch.group.scatter(batch.device_ids, lane.columns(batch.group, len(batch.offsets)))
        elif _suits_numpy(self._device):
            for in_cache, in_slab in self._arrays(batch):
                np.copyto(in_cache, in_slab)
        else:
            on_device, on_host = self._pair(batch)
            torch._foreach_copy_(on_device, on_host, non_blocking=True)

    def _batches(self, copies: Copies, lane: "_Lane") -> list[_Batch]:
        batches = []
        for group, places in self._places(copies).items():
            offsets, block_ids = zip(*sorted(places), strict=True)
            step = _batch_blocks(group)
            uploaded = iter(lane.upload(block_ids).split(step) if group in self._staged else ())
            for first in range(0, len(places), step):
                part = slice(first, first + step)
                batches.append(_Batch(group, block_ids[part], offsets[part], next(uploaded, None)))
        return batches

    def _places(self, copies: Copies) -> dict[GroupViews, list[tuple[int, int]]]:
        """Each block's offset in the slab, and its id. A bad one would end the engine, so all are checked first."""
        places: dict[GroupViews, list[tuple[int, int]]] = defaultdict(list)
        for blocks, offset in copies:
            for number, block_id in blocks:
                group = self._groups[number]
                if not 0 <= block_id < self._blocks:
                    raise ValueError(f"Block {block_id} is outside a cache of {self._blocks} blocks")
                self._slab.check_range(offset, group.block_bytes)
                if group.views:
                    places[group].append((offset, block_id))
                offset += group.block_bytes
        return places

    def _arrays(self, batch: _Batch) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The parts of blocks in a CPU's cache, beside their places in the slab."""
        slab = self._slab.tensor.numpy()
        views = [view.numpy() for view in batch.group.views]
        for block_id, offset in zip(batch.block_ids, batch.offsets, strict=True):
            for view in views:
                part = view[block_id]
                yield part, slab[offset : offset + part.size].reshape(part.shape)
                offset += part.size

    def _pair(self, batch: _Batch) -> Pairs:
        """The parts of blocks that are not staged, beside their places in the slab."""
        on_device = []
        on_host = []
        for block_id, offset in zip(batch.block_ids, batch.offsets, strict=True):
            for view, view_bytes in zip(batch.group.views, batch.group.view_bytes, strict=True):
                part = view[block_id]
                if part.dim() > 1:
                    on_device.append(part)
                    on_host.append(self._slab.tensor[offset : offset + view_bytes].view(part.shape))
                else:
                    for in_part, in_slab, size_bytes in stretches_of([offset], view_bytes):
                        on_device.append(part[in_part : in_part + size_bytes])
                        on_host.append(self._slab.tensor[in_slab : in_slab + size_bytes])
                offset += view_bytes
        return on_device, on_host


class _Lane:
    """A stream with a staging buffer. The stream's order keeps one batch from overwriting the one before it."""

    def __init__(self, device: torch.device, staging_bytes: int, slab: Slab) -> None:
        self._device = device
        self._runtime = torch.get_device_module(device)
        self._stream = self._runtime.Stream()
        self._ended = _new_event(device)  # of its latest batch
        self._lock = threading.Lock()
        self._columns: dict[tuple[GroupViews, int], Columns] = {}
        with self.in_use():
            self._staging = torch.empty(staging_bytes, dtype=torch.uint8, device=device)
        self.dma = open_dma(self._staging, slab, self._stream)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock, self._runtime.stream(self._stream):
            try:
                yield
            finally:
                self._ended.record(self._stream)

    def columns(self, group: GroupViews, blocks: int) -> Columns:
        """The staging buffer, as so many blocks of this group."""
        if (group, blocks) not in self._columns:
            rows = self._staging[: blocks * group.block_bytes].view(blocks, group.block_bytes)
            self._columns[group, blocks] = group.columns_of(rows)
        return self._columns[group, blocks]

    def upload(self, block_ids: Sequence[int]) -> torch.Tensor:
        """It has arrived when this returns, so any stream can use it."""
        with self._runtime.stream(self._stream):
            return torch.tensor(block_ids, dtype=torch.int64, device=self._device)

    def wait(self) -> None:
        self._ended.synchronize()


def _needs_staging(group: GroupViews) -> bool:
    if min(group.view_bytes) < DIRECT_FROM_BYTES:
        return group.can_gather
    # A DMA engine needs contiguous bytes. A CPU does not.
    return group.can_gather and any(view.dim() > 2 and not view.is_cpu for view in group.views)


def _suits_numpy(device: torch.device) -> bool:
    """It copies short rows faster than torch does, and it too releases the GIL."""
    return bool(device.type == "cpu")


def _batch_blocks(group: GroupViews) -> int:
    return max(1, min(BATCH_BLOCKS, STAGING_BYTES // group.block_bytes))


def _new_event(device: torch.device) -> Any:
    runtime = torch.get_device_module(device)
    return runtime.Event(blocking=True) if device.type == "cuda" else runtime.Event()  # or a wait would spin
