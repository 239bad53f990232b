"""Appends JSON lines to a file from a thread, so that a slow disk holds no request up."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import json

MAX_WAITING = 1000
STANDARD_OUTPUT = "-"


class LineFile:
    def __init__(self, path: str) -> None:
        self.problem: str | None = None
        self._path = Path(path).expanduser()
        self._thread = ThreadPoolExecutor(1, "warmpod-lines")
        self._handed = self._written = 0

    @property
    def busy(self) -> bool:
        return self._handed > self._written

    def add(self, line: object) -> None:
        if self._handed - self._written >= MAX_WAITING:
            self.problem = f"A router leaves requests out of {self._path}, which is too slow to write."
            return
        self._handed += 1
        self._thread.submit(self._write, line)

    def _write(self, line: object) -> None:
        """One call a line, so that routers can share the file. It is opened each time, so it can be rotated."""
        try:
            if str(self._path) == STANDARD_OUTPUT:
                os.write(1, json.encode(line) + b"\n")
            else:
                with self._path.open("ab", buffering=0) as file:
                    file.write(json.encode(line) + b"\n")
            self.problem = None
        except OSError as error:
            self.problem = f"A router cannot record to {self._path}: {error.strerror}."
        finally:
            self._written += 1
