"""A pod's log on disk: `ID.log`, and the lines before those in `ID.log.1`.

Each file's first line says at which byte of the log it starts, so a reader's offset holds across a rotation. That line
also marks the file as ours, and no file without it is ever deleted.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

MAX_FOLDER_BYTES = 1 << 30  # or half of its file system, if that is less
MAX_FILES = 2000
FILES_PER_FOLDER = 32  # a file is rotated at this share of the folder's bound
PART_BYTES = 1 << 20
OFFSET_HEADER = "x-warmpod-log-offset"  # in a router's answer, the `offset` of its part
OLDER = ".1"
MAX_HEADER_BYTES = 512
_HEADER = re.compile(rb"# warmpod log (?P<name>.+), from byte (?P<start>\d+)\n")


class LogPart(NamedTuple):
    offset: int  # past the one that was asked for, if the bytes there have been deleted
    data: bytes


class LogWriter:
    def __init__(self, path: Path, aliases: Sequence[str] = ()) -> None:
        """`aliases` name links to it in the same folder."""
        self.path = path
        self._aliases = aliases
        self._written_bytes = 0
        self._max_file_bytes = MAX_FOLDER_BYTES // FILES_PER_FOLDER

    def append(self, data: bytes) -> None:
        """Raises `OSError`. It holds no file open, so deleting one frees its space, and the log goes on in another."""
        size_bytes = self.path.stat().st_size if self.path.exists() else 0
        if not size_bytes or size_bytes >= self._max_file_bytes:
            self._start_file(keep_older=bool(size_bytes))
        with self.path.open("ab", buffering=0) as file:
            while data:
                written_bytes = file.write(data)
                self._written_bytes += written_bytes
                data = data[written_bytes:]

    def _start_file(self, keep_older: bool) -> None:
        folder = self.path.parent
        folder.mkdir(parents=True, exist_ok=True)
        max_folder_bytes = min(MAX_FOLDER_BYTES, shutil.disk_usage(folder).total // 2 or MAX_FOLDER_BYTES)
        self._max_file_bytes = max_folder_bytes // FILES_PER_FOLDER
        _delete_oldest(folder, max_folder_bytes - self._max_file_bytes)
        new = self.path.with_suffix(".new")
        try:
            new.write_text(f"# warmpod log {self.path.name}, from byte {self._written_bytes}\n")
            if keep_older:
                self.path.replace(f"{self.path}{OLDER}")
            new.replace(self.path)
        finally:
            new.unlink(missing_ok=True)
        for alias in self._aliases:
            with suppress(FileExistsError):
                (folder / alias).symlink_to(self.path.name)


def is_full(folder: Path) -> bool:
    """Some network file systems give no size."""
    usage = shutil.disk_usage(folder)
    return usage.total > 0 and not usage.free


def read_log(path: str, offset: int) -> LogPart:
    """Its data is empty at the log's end."""
    newer = Path(path).expanduser().resolve()
    with ExitStack() as stack:
        files = []
        for name in (str(newer), f"{newer}{OLDER}"):  # in this order, a rotation meanwhile hides neither
            with suppress(FileNotFoundError):
                files.append(stack.enter_context(open(name, "rb")))
        if not files:
            raise FileNotFoundError(f"{newer} has been deleted, or could not be written")
        for file in reversed(files):
            part = _read_part(file, offset)
            if part.data:
                return part
    return LogPart(offset, b"")


def _read_part(file: BinaryIO, offset: int) -> LogPart:
    header = _HEADER.fullmatch(file.readline(MAX_HEADER_BYTES))
    start, header_bytes = (int(header["start"]), header.end()) if header else (0, 0)
    offset = max(offset, start)
    file.seek(header_bytes + offset - start)
    return LogPart(offset, file.read(PART_BYTES))


def _delete_oldest(folder: Path, max_bytes: int) -> None:
    kept_bytes = 0
    deleted = set()
    for count, (_, size_bytes, path) in enumerate(sorted(_our_files(folder), reverse=True), 1):
        kept_bytes += size_bytes
        if kept_bytes > max_bytes or count >= MAX_FILES:
            with suppress(OSError):  # another pod was first, or it is another user's
                path.unlink()
                deleted.add(path.name)
    for link in folder.glob("*.log") if deleted else ():
        with suppress(OSError):
            if os.readlink(link) in deleted:
                link.unlink()


def _our_files(folder: Path) -> Iterator[tuple[int, int, Path]]:
    """Each with the time of its last write, and its size."""
    for path in (*folder.glob("*.log"), *folder.glob(f"*.log{OLDER}")):
        with suppress(OSError):
            if path.is_file() and _has_own_header(path):
                status = path.stat()
                yield status.st_mtime_ns, status.st_size, path


def _has_own_header(path: Path) -> bool:
    """A copy that somebody has kept under another name has not."""
    with path.open("rb") as file:
        header = _HEADER.fullmatch(file.readline(MAX_HEADER_BYTES))
    return header is not None and header["name"] == os.fsencode(path.name.removesuffix(OLDER))
