"""Imports vLLM without collecting garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_for_good() -> Iterator[None]:
    """What is imported stays. Each collection would walk all of it, and later stop the process for a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
