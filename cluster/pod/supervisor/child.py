"""The process that an actor starts for a pod. It leads a process group, which has all of vLLM's processes."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import json

from cluster.pod.spec import PodSpec

CPU_NICENESS = 5
PYTHON_VARIABLE = "WARMPOD_PYTHON"  # on a fleet's host, the newest install, which Ray itself may not run from


def start_child(spec: PodSpec, environment: dict[str, str], log_path: Path) -> subprocess.Popen[bytes]:
    with log_path.open("ab") as log:
        child = subprocess.Popen(
            [os.environ.get(PYTHON_VARIABLE, sys.executable), "-u", "-P", "-m", "cluster.pod"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=[] if spec.node_rank else [spec.socket_fd],
            start_new_session=True,
        )
    assert child.stdin
    child.stdin.write(json.encode(spec) + b"\n")
    child.stdin.flush()
    return child


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def has_stopped_process(pid: int) -> bool:
    with suppress(psutil.Error):
        child = psutil.Process(pid)
        return any(each.status() == psutil.STATUS_STOPPED for each in (child, *child.children(recursive=True)))
    return False


def give_way(pid: int) -> None:
    """An engine on a CPU takes all that it gets. Routers on its node must still answer and refuse at once."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PGRP, pid, os.getpriority(os.PRIO_PROCESS, 0) + CPU_NICENESS)
        Path(f"/proc/{pid}/autogroup").write_text(str(CPU_NICENESS))  # where Linux shares the cores by session
