"""Brings the routers' access log to the standard output of `warmpod serve`. Their own goes to Ray's log files."""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path


def pipe_to_output(folder: Path) -> str:
    """Returns the path to write to."""
    path = folder / "access-log"
    os.mkfifo(path, 0o600)
    descriptor = os.open(path, os.O_RDWR)  # as a writer too, so that it stays open between the routers' lines
    threading.Thread(target=_copy, args=[descriptor], daemon=True).start()
    return str(path)


def _copy(descriptor: int) -> None:
    with open(descriptor, "rb") as lines:
        for line in lines:
            with suppress(OSError):  # whoever read the output has left
                os.write(sys.stdout.fileno(), line)
