"""Prints a pod's engine log."""

import sys
import time
from pathlib import Path
from urllib.parse import quote

from cluster.cli.remote import NoCluster, Remote
from cluster.pod.supervisor.log_files import OFFSET_HEADER, LogPart, read_log


def print_log(remote: Remote, pod: str, follow: bool) -> None:
    offset = 0
    alive = follow
    while True:
        try:
            with remote.open(f"/warmpod/pods/{quote(pod, safe='')}/log?offset={offset}") as reply:
                part = LogPart(int(reply.headers[OFFSET_HEADER]), reply.read())
        except NoCluster:
            from cluster.config.settings import default_log_dir  # slow to import

            left = Path(default_log_dir(), f"{pod}.log").expanduser()  # by a `serve` on this machine that has ended
            if not left.is_file():
                raise
            part = read_log(str(left), offset)
            alive = False
        if part.offset > offset:
            print(f"warmpod: {part.offset - offset:,} older bytes of this log have been deleted.", file=sys.stderr)
        sys.stdout.buffer.write(part.data)
        sys.stdout.flush()
        offset = part.offset + len(part.data)
        if not part.data:
            if not alive:
                return
            time.sleep(1)
            alive = any(pod in (each["id"], each.get("pod")) for each in remote.status()["pods"])
