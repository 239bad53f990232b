"""The one way in which warmpod patches vLLM. Each patch says which gap upstream it fills."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def replace_name(holder: Any, attribute: str, replacement: Any) -> Any:
    """Returns what was there. A plain assignment to a name that is gone would succeed, and change nothing."""
    original = getattr(holder, attribute)
    setattr(holder, attribute, replacement)
    return original


@contextmanager
def replaced(holder: Any, attribute: str, replacement: Any) -> Iterator[Any]:
    """The same, for the time of a block."""
    original = replace_name(holder, attribute, replacement)
    try:
        yield original
    finally:
        setattr(holder, attribute, original)
