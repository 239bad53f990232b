"""Lets the pods that share a device load their models one at a time.

vLLM sizes its cache by how far the device's free memory has fallen since its worker began, and counts all of that as
its own (v1/worker/extensible_kv_cache.py, `measure_kv_cache_bytes`). Pods that load together get little or none.
"""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable

from cluster.config.devices import SHARED_DEVICE_VARIABLE

VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")  # Ray sets one


def wait_for_turn() -> Callable[[], None]:
    """Returns a function that ends the turn. The end of the process does too."""
    if SHARED_DEVICE_VARIABLE not in os.environ:
        return lambda: None
    device = hashlib.sha256(repr([os.environ.get(name) for name in VISIBLE_DEVICES]).encode()).hexdigest()[:16]
    path = f"{tempfile.gettempdir()}/warmpod-{os.getuid()}-device-{device}.lock"
    lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lambda: fcntl.flock(lock, fcntl.LOCK_UN)
