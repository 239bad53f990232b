"""Takes what a pod's processes print through a pipe, so that none of them meets a fault of the disk.

The last lines stay in memory, for finding why the pod ended. All go to the log's files, if those can be written.
"""

import asyncio
import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cluster.pod.supervisor.log_files import LogPart, LogWriter, is_full

PIPE_BYTES = 1 << 20  # what the pod can print while its actor is held up
RECENT_BYTES = 4 << 20


class PodLog:
    def __init__(self, path: Path, aliases: Sequence[str] = ()) -> None:
        self.problem: str | None = None  # why lines are being dropped
        self._writer = LogWriter(path, aliases)
        self._recent = bytearray()
        self._recent_offset = 0
        self._read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._read_fd, False)
        with suppress(PermissionError):  # Linux limits the size of each user's pipes
            fcntl.fcntl(self._read_fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        asyncio.get_running_loop().add_reader(self._read_fd, self._read_pipe)
        self._save(b"")

    @property
    def pipe_path(self) -> Path:
        """Where this process opens the pipe for a child."""
        return Path(f"/proc/self/fd/{self._write_fd}")

    def write(self, data: bytes) -> None:
        self._recent += data
        if (excess_bytes := len(self._recent) - RECENT_BYTES) > 0:
            del self._recent[:excess_bytes]
            self._recent_offset += excess_bytes
        self._save(data)

    def recent(self, offset: int = 0) -> LogPart:
        """What memory still has from that byte on, counted from the last `forget`."""
        self._read_pipe()
        offset = max(offset, self._recent_offset)
        return LogPart(offset, bytes(self._recent[offset - self._recent_offset :]))

    def forget(self) -> None:
        self._read_pipe()
        self._recent.clear()
        self._recent_offset = 0

    def retry(self) -> None:
        """Clears `problem` once the folder takes lines again, also if the pod prints none."""
        if self.problem:
            self._save(b"")

    def close(self) -> None:
        self._read_pipe()
        asyncio.get_running_loop().remove_reader(self._read_fd)
        os.close(self._read_fd)
        os.close(self._write_fd)

    def _read_pipe(self) -> None:
        with suppress(BlockingIOError):
            self.write(os.read(self._read_fd, PIPE_BYTES))

    def _save(self, data: bytes) -> None:
        folder = self._writer.path.parent
        try:
            if self.problem:
                if folder.is_dir() and is_full(folder):  # a file's last block may still take a line
                    return
                data = f"\n[warmpod could not write this log for a while: {self.problem}]\n".encode() + data
            self._writer.append(data)
            self.problem = None
        except OSError as error:
            self.problem = f"{folder}: {error.strerror}"
