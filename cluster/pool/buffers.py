"""Memory for a piece on its way to or from the store."""

import mmap
from contextlib import suppress

import numpy as np

MAPPED_FROM_BYTES = 4 << 20


def new_buffer(size_bytes: int) -> memoryview:
    """Its contents are arbitrary. Python holds the GIL while it frees memory, but not while it unmaps a mapping."""
    if size_bytes < MAPPED_FROM_BYTES:
        return np.empty(size_bytes, np.uint8).data
    mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)
