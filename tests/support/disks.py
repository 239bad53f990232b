"""A small file system that a test can fill. It is mounted in a namespace of its own, which ends with its process."""

import errno
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def small_disk():
    with tempfile.TemporaryDirectory() as folder:
        script = 'mount -t tmpfs -o size=1m none "$0" && echo mounted && read line'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            if not holder.stdout.readline():
                pytest.skip("this machine allows no user namespaces")
            yield Path(f"/proc/{holder.pid}/root{folder}")


def fill(folder):
    with pytest.raises(OSError) as raised:
        (folder / "filler").write_bytes(bytes(2 << 20))
    assert raised.value.errno == errno.ENOSPC
