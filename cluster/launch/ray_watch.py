"""Notices that Ray has died under `warmpod serve`. Left alone, Ray's client ends its process without a word."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from cluster.errors import WarmpodError

POLL_S = 0.2
HEAD_AWAY_S = 30  # Ray's client gives up after 60
CORE_PROGRAMS = ("gcs_server", "raylet")


class RayWatch:
    def __init__(self, head_address: str) -> None:
        self.cause: str | None = None
        host, _, port = head_address.rpartition(":")
        self._head = host.strip("[]"), int(port)
        children = {child: _name_of(child) for child in psutil.Process().children()}
        self._own = {child: name for child, name in children.items() if name in CORE_PROGRAMS}
        self._answered_at = time.monotonic()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """If Ray dies, it interrupts the block as Ctrl-C would, and then raises with the cause."""
        stopped = threading.Event()
        threading.Thread(target=self._watch, args=[stopped], daemon=True).start()
        try:
            yield
        except Exception:
            self.cause = self.cause or self._dead_program()  # a call to Ray may fail before the watch has looked
            raise
        finally:
            stopped.set()
            if self.cause:
                raise WarmpodError(f"Ray has died, so the cluster stops: {self.cause}.") from None

    def _watch(self, stopped: threading.Event) -> None:
        while not stopped.wait(POLL_S if self._own else 10 * POLL_S):
            cause = self._dead_program() if self._own else self._silent_head()
            if cause and not stopped.is_set():
                self.cause = cause
                os.kill(os.getpid(), signal.SIGINT)
                return

    def _dead_program(self) -> str | None:
        for process, name in self._own.items():
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    continue
            return f"its {name} (process {process.pid}) has ended"
        return None

    def _silent_head(self) -> str | None:
        with suppress(OSError):
            socket.create_connection(self._head, 5).close()
            self._answered_at = time.monotonic()
        if time.monotonic() - self._answered_at < HEAD_AWAY_S:
            return None
        return f"its head at {self._head[0]}:{self._head[1]} has not answered for {HEAD_AWAY_S} s"


def _name_of(process: psutil.Process) -> str:
    """A child may end just after it was listed."""
    try:
        return str(process.name())
    except psutil.NoSuchProcess:
        return ""
