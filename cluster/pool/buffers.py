"""Memory for a piece on its way to or from the store."""

import mmap
from contextlib import suppress

MAPPED_FROM_BYTES = 1 << 20


def new_buffer(size_bytes: int) -> memoryview:
    """Python holds the GIL while it clears or frees a bytearray, but not while it makes or ends a mapping."""
    if size_bytes < MAPPED_FROM_BYTES:
        return memoryview(bytearray(size_bytes))
    mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)
