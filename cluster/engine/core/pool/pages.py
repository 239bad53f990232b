"""A worker's device cache as plain bytes. This is all of the pool's device code, and it is the same on every device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

Blocks = Sequence[tuple[int, int]]  # (engine group, block id)


class Pages:
    def __init__(self, kv_caches: dict[str, Any], layers_by_group: list[list[str]], blocks: int) -> None:
        self._views = [_block_views(kv_caches, layers, blocks) for layers in layers_by_group]
        self._device = next(view.device for views in self._views for view in views)
        self._runtime = torch.get_device_module(self._device)  # torch.cuda, torch.npu, or torch.cpu's stand-ins
        self._stream = self._runtime.Stream()

    def size_bytes(self, blocks: Blocks) -> int:
        return sum(view.numel() // len(view) for group, _ in blocks for view in self._views[group])

    def fence(self) -> Any:
        """Call it on the model's thread. It marks the point that the device must reach before a copy begins."""
        event = self._runtime.Event()
        event.record()
        return event

    @contextmanager
    def copying(self, fence: Any) -> Iterator[None]:
        """Copies run on a stream of their own, beside the model's, and are complete when this ends."""
        self._runtime.set_device(self._device)
        fence.synchronize()
        with torch.inference_mode(), self._runtime.stream(self._stream):
            try:
                yield
            finally:
                self.fence().synchronize()

    def read(self, blocks: Blocks, host: torch.Tensor) -> None:
        for page, part in self._pairs(blocks, host):
            part.copy_(page)

    def write(self, blocks: Blocks, host: torch.Tensor) -> None:
        for page, part in self._pairs(blocks, host):
            page.copy_(part)

    def _pairs(self, blocks: Blocks, host: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        offset = 0
        for group, block in blocks:
            for view in self._views[group]:
                page = view[block]
                yield page, host[offset : offset + page.numel()].view(page.shape)
                offset += page.numel()


def _block_views(kv_caches: dict[str, Any], layers: list[str], blocks: int) -> list[torch.Tensor]:
    """Each of a group's tensors as bytes, indexed by block. A kernel may split a block, so it can span several rows."""
    views: dict[int, torch.Tensor] = {}
    for layer in layers:
        cache = kv_caches[layer]
        for tensor in cache if isinstance(cache, list | tuple) else [cache]:  # Ascend keeps keys and values apart
            if tensor.dim() < 2 or len(tensor) % blocks or tensor.stride(-1) != 1:
                raise ValueError(
                    f"The warmpod connector cannot split {layer} {tuple(tensor.shape)} into {blocks} blocks"
                )
            # Layers that share their cache have the same address.
            views.setdefault(tensor.data_ptr(), tensor.view(torch.uint8).unflatten(0, (blocks, -1)))
    return list(views.values())
