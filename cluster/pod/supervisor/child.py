"""The `vllm serve` that an actor starts for a pod. It leads a process group, which has all of vLLM's processes."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from msgspec import json

from cluster.config.credentials import HF_TOKEN
from cluster.config.flags import DEFAULT_FLAGS, flag_value, without_flag
from cluster.pod.spec import SPEC_VARIABLE, PodSpec

CPU_NICENESS = 5
KEEP_ALIVE_S = 120  # longer than a router keeps an idle connection, so that it never writes to one being closed
PYTHON_VARIABLE = "WARMPOD_PYTHON"  # on a fleet's host, the newest install, which Ray itself may not run from


def start_child(spec: PodSpec, environment: dict[str, str], log_path: Path) -> subprocess.Popen[bytes]:
    spec_path = Path(environment["VLLM_RPC_BASE_PATH"], "spec.json")  # only the pod's user can enter that folder
    spec_path.write_bytes(json.encode(spec))
    python = os.environ.get(PYTHON_VARIABLE, sys.executable)
    with log_path.open("ab") as log:
        return subprocess.Popen(
            [python, "-u", "-P", "-m", "vllm.entrypoints.cli.main", "serve", *serve_arguments(spec)],
            stdin=subprocess.PIPE,  # the pod ends when this closes
            stdout=log,
            stderr=log,
            env=_serve_variables(spec, environment) | {SPEC_VARIABLE: str(spec_path)},
            start_new_session=True,
        )


def serve_arguments(spec: PodSpec) -> list[str]:
    """Any user can read a command line, so it has no token. The plugin finds our own flag in the spec."""
    flags = without_flag(spec.flags, "--hf-token", "--keep-system-messages")
    arguments = [spec.info.model, *DEFAULT_FLAGS, *flags]
    if spec.node_rank:
        return [*arguments, "--headless"]
    address = ["--host", spec.info.node, "--port", str(urlsplit(spec.info.url).port)]
    return [*arguments, *address, "--middleware", "cluster.pod.server.PodMiddleware"]


def _serve_variables(spec: PodSpec, environment: dict[str, str]) -> dict[str, str]:
    variables = environment | {
        "VLLM_USE_RUST_FRONTEND": "0",  # it runs no plugin
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_S),
        "VLLM_ENABLE_RESPONSES_API_STORE": str(int(spec.stored_responses > 0)),
    }
    if token := flag_value(spec.flags, "--hf-token"):
        variables[HF_TOKEN] = token
    if "VLLM_PLUGINS" in variables:
        variables["VLLM_PLUGINS"] += ",warmpod"
    return variables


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
