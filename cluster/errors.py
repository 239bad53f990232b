"""Errors and messages that operators are meant to read."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SLOW_S = 1


class WarmpodError(Exception):
    """Its message names the cause and stands alone: the command prints it without a traceback."""


class Unsupported(Exception):
    """Says why an engine's hits cannot be predicted, or its cache cannot be pooled. Its pod still serves."""


def say(message: str) -> None:
    """Progress goes to standard error, so that standard output holds only the result."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def said_if_slow(activity: str) -> Iterator[None]:
    """Says what is going on if the block is still running after a second."""
    timer = threading.Timer(SLOW_S, say, [activity])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
