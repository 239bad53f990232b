"""Keeps track of every process that this one starts, so that none outlives it."""

import ctypes
import signal
import socket
from contextlib import suppress

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Without it, a process that sets its title overwrites the environment that others can read, and with that any mark.
KEEP_ENVIRONMENT = {"SPT_NOENV": "1"}
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Descendants whose parents die stay our descendants, instead of passing to init."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        _kill(descendants)


def find_marked(variable: str, value: str, program: str = "") -> list[psutil.Process]:
    """The processes with this in their environment, and `program` at the end of one of their first words."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value and any(
                each.endswith(program) for each in process.cmdline()[:3]
            ):
                found.append(process)
    return found


def kill_marked(variable: str, value: str) -> None:
    while marked := find_marked(variable, value):
        _kill(marked)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)


def free_port() -> int:
    """It is left in TIME_WAIT: for a minute a server can ask for it by number, and the kernel gives it to no other."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])
