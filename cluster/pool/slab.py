"""A rank's host memory: one anonymous mapping, which the kernel takes back however the process ends."""

import ctypes
import logging
import mmap
import platform
import re
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

# The driver holds up the model's kernel launches while it pins, so it gets one region at a time.
# CUDA refuses a copy that spans two regions.
REGION_BYTES = 256 << 20
# Pinning may take device memory for page tables. vLLM has sized its cache by now, and has left 512 MiB for all that
# is outside torch (v1/worker/extensible_kv_cache.py).
MIN_FREE_DEVICE_BYTES = 256 << 20
MADV_POPULATE_WRITE = 23  # Linux 5.14
CUDA_HOST_REGISTER_PORTABLE = 1
ACL_HOST_REG_PINNED = 0x10000000
CAPTURE_MODE_RELAXED = 2  # in CUDA, HIP and CANN

log = logging.getLogger(__name__)
_pinned_mappings: list[mmap.mmap] = []  # never unmapped, or the driver would mistake later memory at that address


class Slab:
    """Usable at once. For an accelerator it is pinned in the background, and copies get faster as that goes on."""

    def __init__(
        self, size_bytes: int, device: torch.device | str, on_problem: Callable[[str], None] = log.warning
    ) -> None:
        """`on_problem` is called, on another thread, if pinning fails."""
        if size_bytes <= 0:
            raise ValueError(f"Host memory must have a positive size, not {size_bytes} bytes")
        try:
            self._mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"Cannot map {size_bytes:,} bytes of host memory: {error}") from error
        for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP, mmap.MADV_HUGEPAGE):
            with suppress(OSError):
                self._mapping.madvise(advice)
        self.size_bytes = size_bytes
        self.tensor = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self.address: int = self.tensor.data_ptr()
        self.pinned_bytes = 0
        self.pin_problem: str | None = None
        self._pinning: threading.Thread | None = None
        device = torch.device(device)
        if device.type != "cpu":
            _pinned_mappings.append(self._mapping)
            self._pinning = threading.Thread(
                target=self._pin, args=[device, on_problem], name="warmpod-pin", daemon=True
            )
            self._pinning.start()

    def view(self, offset: int, size_bytes: int) -> memoryview:
        self.check_range(offset, size_bytes)
        return memoryview(self._mapping)[offset : offset + size_bytes]

    def check_range(self, offset: int, size_bytes: int) -> None:
        if not 0 <= offset <= offset + size_bytes <= self.size_bytes:
            raise ValueError(f"{size_bytes} bytes at offset {offset} are outside a slab of {self.size_bytes} bytes")

    def wait_for_pinning(self) -> None:
        if self._pinning:
            self._pinning.join()

    def _pin(self, device: torch.device, on_problem: Callable[[str], None]) -> None:
        try:
            pin_region = _pin_for_ascend if device.type == "npu" else _pin_for_cuda
            torch.get_device_module(device).set_device(device.index or 0)
            _relax_graph_capture(device)
            for offset in range(0, self.size_bytes, REGION_BYTES):
                size_bytes = min(REGION_BYTES, self.size_bytes - offset)
                _populate(self.address + offset, size_bytes)
                pin_region(self.address + offset, size_bytes)
                self.pinned_bytes += size_bytes
        except Exception as error:
            self.pin_problem = (
                f"Only {self.pinned_bytes:,} of {self.size_bytes:,} bytes of host memory are pinned, "
                f"so copies are slower: {error}. {_fix_for(device, error)}"
            )
            on_problem(self.pin_problem)


def _fix_for(device: torch.device, error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Lower `host_memory` or vLLM's --gpu-memory-utilization"
    if device.type == "npu" and not _kernel_suits_ascend():
        return "Upgrade the node's kernel"
    return "Lower `host_memory`, or raise the limit on locked memory (`ulimit -l`, or IPC_LOCK for a container)"


def _kernel_suits_ascend() -> bool:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2])) > (5, 10)


def _relax_graph_capture(device: torch.device) -> None:
    """vLLM may be capturing graphs, as it is without its extensible cache. Pinning would spoil a capture otherwise."""
    if device.type == "npu":
        exchange = ctypes.CDLL("libascendcl.so").aclmdlRICaptureThreadExchangeMode
    else:
        runtime = ctypes.CDLL(torch._C.__file__)  # its symbols include those of the runtime that torch links
        exchange = runtime[f"{'hip' if torch.version.hip else 'cuda'}ThreadExchangeStreamCaptureMode"]
    if status := exchange(ctypes.byref(ctypes.c_int(CAPTURE_MODE_RELAXED))):
        raise OSError(f"{exchange.__name__} returned {status}")


def _populate(address: int, size_bytes: int) -> None:
    """Faults pages in before the driver takes its lock, and keeps their contents. `mmap.madvise` would hold the GIL."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes), MADV_POPULATE_WRITE)


def _pin_for_cuda(address: int, size_bytes: int) -> None:
    """Torch's ROCm build has the same names."""
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < MIN_FREE_DEVICE_BYTES:
        raise MemoryError(f"the device has only {free_bytes >> 20} MiB free, which vLLM needs")
    if status := int(torch.cuda.cudart().cudaHostRegister(address, size_bytes, CUDA_HOST_REGISTER_PORTABLE)):
        raise OSError(f"cudaHostRegister returned {status}")


def _pin_for_ascend(address: int, size_bytes: int) -> None:
    if not _kernel_suits_ascend():
        raise OSError("CANN can pin mapped memory only on Linux 5.11 and later")
    register = ctypes.CDLL("libascendcl.so").aclrtHostRegisterV2
    if status := register(ctypes.c_void_p(address), ctypes.c_uint64(size_bytes), ACL_HOST_REG_PINNED):
        raise OSError(f"aclrtHostRegisterV2 returned {status}")
