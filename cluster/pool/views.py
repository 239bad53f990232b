"""An engine group's cache tensors as plain bytes, indexed by block, in as few views as their addresses allow."""

import math
from typing import Any

import torch

Columns = list[torch.Tensor]  # a batch of blocks outside the cache: each view's part of them, in that view's shape


class GroupViews:
    """A block's bytes are those of each view in turn: layer by layer, each page in its tensor's logical order."""

    def __init__(self, kv_caches: dict[str, Any], layers: list[str], blocks: int) -> None:
        views = _layer_views(kv_caches, layers, blocks)
        self._owners = views  # a stack of them does not keep their memory alive
        self.on_ascend = any(view.device.type == "npu" for view in views)
        # torch_npu indexes a strided view by copying all of it first.
        self.views = [_merge_axes(view) for view in (views if self.on_ascend else _stack_layers(views))]
        self.can_gather = not self.on_ascend or all(view.is_contiguous() for view in views)
        self.view_bytes = [view.numel() // blocks for view in self.views]
        self.block_bytes = sum(self.view_bytes)
        word = self._widest_word()
        self._words = [view.view(word) for view in self.views]

    def columns_of(self, rows: torch.Tensor) -> Columns:
        """`rows` has the bytes of one block in each row."""
        parts = zip(self._words, rows.split(self.view_bytes, dim=1), strict=True)
        return [part.view(view.dtype).unflatten(1, view.shape[1:]) for view, part in parts]

    def gather(self, block_ids: torch.Tensor, columns: Columns) -> None:
        for view, part in zip(self._words, columns, strict=True):
            torch.index_select(view, 0, block_ids, out=part)

    def scatter(self, block_ids: torch.Tensor, columns: Columns) -> None:
        for view, part in zip(self._words, columns, strict=True):
            view.index_copy_(0, block_ids, part)

    def _widest_word(self) -> torch.dtype:
        """An indexing kernel moves one element for each thread, so single bytes would be several times slower."""
        starts = [n for view in self.views for n in (view.data_ptr(), view.storage_offset())]
        lengths = [n for view in self.views for n in (view.shape[-1], *view.stride()[:-1])]
        word_bytes = math.gcd(4 if self.on_ascend else 8, *starts, *lengths)
        return {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}[word_bytes]


def describe_pages(kv_caches: dict[str, Any], layers: list[str], blocks: int) -> list[object]:
    """How these layers' tensors hold a block. It leaves out whatever depends on the number of blocks."""
    first_users: dict[int, str] = {}  # by address
    pages: list[object] = []
    for layer in layers:
        for tensor in _tensors_of(kv_caches[layer]):
            kernel_blocks = len(tensor) // blocks
            axes = [axis for axis, length in enumerate(tensor.shape) if length > 1]
            memory_order = sorted(axes, key=tensor.stride, reverse=True)
            first_user = first_users.setdefault(tensor.data_ptr(), layer)
            pages.append((layer, first_user, str(tensor.dtype), kernel_blocks, tuple(tensor.shape[1:]), memory_order))
    return pages


def _tensors_of(cache: Any) -> list[torch.Tensor]:
    return list(cache) if isinstance(cache, list | tuple) else [cache]  # Ascend keeps keys and values apart


def _layer_views(kv_caches: dict[str, Any], layers: list[str], blocks: int) -> list[torch.Tensor]:
    """A kernel may split a block, so it can span several rows of its tensor."""
    views: dict[int, torch.Tensor] = {}
    for layer in layers:
        for tensor in _tensors_of(kv_caches[layer]):
            if tensor.dim() < 2 or len(tensor) % blocks or tensor.stride(-1) != 1:
                raise ValueError(
                    f"The warmpod connector cannot split {layer} {tuple(tensor.shape)} into {blocks} blocks"
                )
            # Layers that share their cache have the same address.
            views.setdefault(tensor.data_ptr(), tensor.view(torch.uint8).unflatten(0, (blocks, -1)))
    return list(views.values())


def _stack_layers(views: list[torch.Tensor]) -> list[torch.Tensor]:
    """vLLM spaces layers evenly in one range of addresses, so one more axis usually covers them all.

    On a GPU each layer still has a storage of its own, and nothing is mapped between one layer's last block and the
    next layer (v1/worker/extensible_kv_cache.py, `committed_views`).
    """
    runs: list[list[torch.Tensor]] = []
    for view in views:
        if runs and _continues(runs[-1], view):
            runs[-1].append(view)
        else:
            runs.append([view])
    return [_stack(run) for run in runs]


def _continues(run: list[torch.Tensor], view: torch.Tensor) -> bool:
    last = run[-1]
    if (view.device, view.shape, view.stride()) != (last.device, last.shape, last.stride()):
        return False
    step: int = view.data_ptr() - last.data_ptr()
    return step > 0 and (len(run) == 1 or step == run[1].data_ptr() - run[0].data_ptr())


def _stack(run: list[torch.Tensor]) -> torch.Tensor:
    first = run[0]
    if len(run) == 1:
        return first
    step = run[1].data_ptr() - first.data_ptr()
    shape = (len(first), len(run), *first.shape[1:])
    strides = (first.stride(0), step, *first.stride()[1:])
    size_bytes = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return bytes_at(first.data_ptr(), size_bytes, first.device).as_strided(shape, strides)


def bytes_at(address: int, size_bytes: int, device: torch.device) -> torch.Tensor:
    """A tensor over memory that it does not own. Torch's public ways to make one each serve one kind of device."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size_bytes,), (1,))


def _merge_axes(view: torch.Tensor) -> torch.Tensor:
    """The same bytes in the same order. A block that is contiguous ends up with a single axis."""
    shape = [1]
    strides = [1]
    for length, stride in zip(reversed(view.shape[1:]), reversed(view.stride()[1:]), strict=True):
        if length == 1 or stride == shape[0] * strides[0]:
            shape[0] *= length
        else:
            shape.insert(0, length)
            strides.insert(0, stride)
    return view.as_strided((len(view), *shape), (view.stride(0), *strides))
