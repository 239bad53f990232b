"""What a pod's processes and its actor know of each other. It is shared memory, and needs no turn of an event loop."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

HEARTBEAT_VARIABLE = "WARMPOD_HEARTBEAT"  # the file's path
START_PHASES = (
    "importing vLLM",
    "reading the model's settings",
    "waiting for another pod to load onto a shared device",
    "loading the model",
    "running the self-test",
)
IMPORTING, CONFIGURING, WAITING, LOADING, TESTING = range(len(START_PHASES))

Switch = Literal["hook", "pool"]  # the parts that a pod can start without; the pool rests on the hook


class Heartbeat(ctypes.Structure):
    """Times are those of `time.monotonic`, which all processes of a machine share."""

    _fields_ = (
        ("turned_at", ctypes.c_double),
        ("read_output_at", ctypes.c_double),
        ("phase", ctypes.c_int),
        ("serving_pid", ctypes.c_int),
        ("broken", ctypes.c_char * 8),
    )
    turned_at: float  # when the server's loop last came round
    read_output_at: float  # when the engine made the last output that the loop has taken
    phase: int  # of the pod's start
    serving_pid: int  # that of an external pod's server, from when it serves until it stops its engine
    broken: bytes  # the switch that failed in this start

    @contextmanager
    def blaming(self, switch: Switch) -> Iterator[None]:
        """If the block raises, the pod's actor starts it again without this switch. The innermost blame holds."""
        try:
            yield
        except Exception:
            self.broken = self.broken or switch.encode()
            raise


def open_heartbeat(path: Path | str) -> Heartbeat:
    with open(path, "a+b") as file:
        os.truncate(file.fileno(), ctypes.sizeof(Heartbeat))
        return Heartbeat.from_buffer(mmap.mmap(file.fileno(), 0))


def find_heartbeat() -> Heartbeat:
    """The pod's. An engine on one of its further nodes gets one that nobody reads."""
    path = os.environ.get(HEARTBEAT_VARIABLE)
    return open_heartbeat(path) if path else Heartbeat()
