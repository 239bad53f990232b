"""Entry point of a pod's server process. Its spec is the first line of standard input."""

import os
import signal
import sys
import threading

from msgspec import json

from cluster.engine.server.spec import PodSpec


def _die_with_owner() -> None:
    """Standard input closes when the pod's actor dies, however it dies. The engine's processes share our group."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    spec = json.decode(sys.stdin.buffer.readline(), type=PodSpec)
    threading.Thread(target=_die_with_owner, daemon=True).start()
    import uvloop

    from cluster.engine.server.run import run

    uvloop.run(run(spec))
