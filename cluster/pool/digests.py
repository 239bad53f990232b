"""The SHA-256 of a weight file, without reading it all where that is safe."""

import fcntl
import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

SHA256 = re.compile("[0-9a-f]{64}")
SAMPLES = 16
SAMPLE_BYTES = 4096

log = logging.getLogger(__name__)


def file_digest(path: Path) -> str:
    if digest := _name_in_hub_cache(path):
        return digest
    version = _version(path)
    try:
        return _remembered_digest(path, version)
    except (OSError, RuntimeError) as error:  # the second is raised for a user who has no home
        log.warning("Cannot keep the digest of %s. Set WARMPOD_CACHE_DIR to a writable folder: %s", path, error)
        return _read_digest(path)


def _name_in_hub_cache(path: Path) -> str | None:
    """Hugging Face's cache names a large file by its SHA-256, and links to it from snapshots once it is whole."""
    if not path.is_symlink():
        return None
    blob = Path(os.path.normpath(path.parent / path.readlink()))  # one step: it may link on to a blob of another name
    repository = blob.parent.parent
    if not (SHA256.fullmatch(blob.name) and blob.parent.name == "blobs" and repository.name.startswith("models--")):
        return None
    links = {path, *(snapshot / path.name for snapshot in repository.glob("snapshots/*"))}
    first_linked_ns = min(link.lstat().st_mtime_ns for link in links if link.resolve() == path.resolve())
    was_edited = path.stat().st_mtime_ns > first_linked_ns
    return None if was_edited else blob.name


def _version(path: Path) -> str:
    """The same on every node that mounts the file, so it leaves out the inode, which a mount may make up.

    The samples tell apart the files of two nodes' images, whose path, size and times may all be equal.
    """
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        version = hashlib.sha256(bytes(path.resolve()))
        version.update(f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} ".encode())
        for number in range(1, SAMPLES + 1):
            offset = max(status.st_size * number // SAMPLES - SAMPLE_BYTES, 0)
            version.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    return version.hexdigest()


def _remembered_digest(path: Path, version: str) -> str:
    """Each version of a file has a memo of its own, so nodes that share the folder never undo each other's."""
    memos = Path(os.environ.get("WARMPOD_CACHE_DIR") or Path.home() / ".cache" / "warmpod") / "digests"
    with suppress(OSError):
        if SHA256.fullmatch(digest := (memos / version).read_text(errors="replace")):
            return digest
    memos.mkdir(parents=True, exist_ok=True)
    with (memos / version).open("a+", errors="replace") as memo:
        with suppress(OSError):  # some network file systems have no locks; each pod then reads the file itself
            fcntl.flock(memo, fcntl.LOCK_EX)
        memo.seek(0)
        if not SHA256.fullmatch(digest := memo.read()):
            digest = _read_digest(path)
            if _version(path) == version:
                memo.truncate(0)
                memo.write(digest)
    return digest


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
