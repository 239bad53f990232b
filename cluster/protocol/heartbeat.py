"""What a pod's other processes know of its serving loop. It is shared memory, and needs no turn of that loop."""

import ctypes
import mmap
import os
from pathlib import Path

HEARTBEAT_VARIABLE = "WARMPOD_PULSE"  # the file's path
START_PHASES = (
    "importing vLLM",
    "reading the model's settings",
    "waiting for another pod to load onto a shared device",
    "loading the model",
    "running the self-test",
)
IMPORTING, CONFIGURING, WAITING, LOADING, TESTING = range(len(START_PHASES))


class Heartbeat(ctypes.Structure):
    """Times are those of `time.monotonic`, which all processes of a machine share."""

    _fields_ = (("turned_at", ctypes.c_double), ("read_output_at", ctypes.c_double), ("phase", ctypes.c_int))
    turned_at: float  # when the loop last came round
    read_output_at: float  # when the engine made the last output that the loop has taken
    phase: int  # of the pod's start


def open_heartbeat(path: Path | str) -> Heartbeat:
    with open(path, "a+b") as file:
        os.truncate(file.fileno(), ctypes.sizeof(Heartbeat))
        return Heartbeat.from_buffer(mmap.mmap(file.fileno(), 0))
