"""Starts the DMAs between a staging buffer on the device and the slab."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from cluster.pool.slab import REGION_BYTES, Slab

Stretch = tuple[int, int, int]  # an offset in the staging buffer, an offset in the slab, and a size in bytes


def stretches_of(offsets: Sequence[int], block_bytes: int) -> list[Stretch]:
    """The DMAs for blocks that are staged in a row. Neighbours in the slab share one, within a pinned region."""
    stretches: list[Stretch] = []
    staged = 0
    for start, end in _joined(offsets, block_bytes):
        while start < end:
            size_bytes = min(end - start, REGION_BYTES - start % REGION_BYTES)
            stretches.append((staged, start, size_bytes))
            staged += size_bytes
            start += size_bytes
    return stretches


def _joined(offsets: Sequence[int], block_bytes: int) -> Iterator[tuple[int, int]]:
    start = end = offsets[0]
    for offset in offsets:
        if offset != end:
            yield start, end
            start = offset
        end = offset + block_bytes
    yield start, end


class Dma(Protocol):
    """Call it while its stream is the current one. The copies may still be running when a call returns."""

    def to_slab(self, stretches: list[Stretch]) -> None: ...

    def to_staging(self, stretches: list[Stretch]) -> None: ...


def open_dma(staging: torch.Tensor, slab: Slab, stream: Any) -> Dma:
    on_nvidia = staging.is_cuda and not torch.version.hip
    return CudaDma(staging, slab, stream.cuda_stream) if on_nvidia else TorchDma(staging, slab)


class TorchDma:
    def __init__(self, staging: torch.Tensor, slab: Slab) -> None:
        self._staging = staging
        self._slab = slab

    def to_slab(self, stretches: list[Stretch]) -> None:
        on_device, on_host = self._tensors(stretches)
        torch._foreach_copy_(on_host, on_device, non_blocking=True)

    def to_staging(self, stretches: list[Stretch]) -> None:
        on_device, on_host = self._tensors(stretches)
        torch._foreach_copy_(on_device, on_host, non_blocking=True)

    def _tensors(self, stretches: list[Stretch]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        on_device = [self._staging[staged : staged + size_bytes] for staged, _, size_bytes in stretches]
        on_host = [self._slab.tensor[offset : offset + size_bytes] for _, offset, size_bytes in stretches]
        return on_device, on_host


class CudaDma:
    """It gives the driver addresses. Making tensors for each DMA would take the GIL from the model's thread.

    It does not use cuMemcpyBatchAsync, which is reported to crash and hang (vLLM's issue 49276).
    """

    def __init__(self, staging: torch.Tensor, slab: Slab, stream_handle: int) -> None:
        self._staging_address = staging.data_ptr()
        self._slab_address = slab.address
        self._stream_handle = stream_handle
        self._memcpy = _driver_memcpy()

    def to_slab(self, stretches: list[Stretch]) -> None:
        for staged, offset, size_bytes in stretches:
            self._start(self._slab_address + offset, self._staging_address + staged, size_bytes)

    def to_staging(self, stretches: list[Stretch]) -> None:
        for staged, offset, size_bytes in stretches:
            self._start(self._staging_address + staged, self._slab_address + offset, size_bytes)

    def _start(self, target: int, source: int, size_bytes: int) -> None:
        if status := self._memcpy(target, source, size_bytes, self._stream_handle):
            raise OSError(f"cuMemcpyAsync returned {status}")


@functools.cache
def _driver_memcpy() -> Callable[[int, int, int, int], int]:
    memcpy = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync
    memcpy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    return memcpy
