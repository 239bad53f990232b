"""A temporary folder, and the processes that are started while it exists, end with us even if we are killed.

The janitor is a process that waits for its standard input to close, which the kernel does at our death.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster.launch.processes import KEEP_ENVIRONMENT, STOP_SIGNALS, kill_marked

MARK = "WARMPOD_FOLDER"  # in the environment of every process that is started meanwhile


@contextmanager
def folder_with_janitor(prefix: str, parent: str | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as folder:
        unmarked = {name: value for name, value in os.environ.items() if name != MARK}  # or another janitor kills it
        command = [sys.executable, "-P", "-m", "cluster.launch.janitor", folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=unmarked, start_new_session=True):
            os.environ |= {MARK: folder} | KEEP_ENVIRONMENT
            yield Path(folder)


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # systemd sends one to every process of a service
    sys.stdin.read()
    kill_marked(MARK, sys.argv[1])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
