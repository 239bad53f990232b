"""Prints a pod's engine log."""

import sys
import time
from pathlib import Path
from urllib.parse import quote

from cluster.cli.remote import NoCluster, Remote
from cluster.config.settings import default_log_dir


def print_log(remote: Remote, pod: str, follow: bool) -> None:
    offset, alive = 0, follow
    while True:
        try:
            with remote.open(f"/warmpod/pods/{quote(pod, safe='')}/log?offset={offset}") as reply:
                part = reply.read()
        except NoCluster:
            left = Path(default_log_dir(), f"{pod}.log").expanduser()  # by a `serve` on this machine that has ended
            if not left.is_file():
                raise
            return _write(left.read_bytes()[offset:])
        _write(part)
        offset += len(part)
        if not part:
            if not alive:
                return
            time.sleep(1)
            alive = any(pod in (each["id"], each.get("pod")) for each in remote.status()["pods"])


def _write(part: bytes) -> None:
    sys.stdout.buffer.write(part)
    sys.stdout.flush()
