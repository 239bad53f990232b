"""Entry point of a pod's server process. Its spec is the first line of standard input."""

import os
import subprocess
import sys
import traceback

from msgspec import json
from msgspec.structs import replace

from cluster.compat.presence import require
from cluster.compat.spare_interpreter import fork_spare
from cluster.config.importing import importing_for_good
from cluster.config.vllm_app import stop_at_first_bad_item
from cluster.config.vllm_releases import check_release, installed_version
from cluster.pod.spec import PodSpec


def _die_with_owner() -> None:
    """Standard input closes when the pod's actor dies, however it dies. The engine's processes share our group.

    A thread would not do: an actor that Ray ends first kills its own children, and so this process alone.
    """
    subprocess.Popen(["/bin/sh", "-c", "read line; kill -9 0"])


if __name__ == "__main__":
    spec = json.decode(sys.stdin.buffer.readline(), type=PodSpec)
    _die_with_owner()
    stop_at_first_bad_item()
    spec.info = replace(spec.info, vllm_version=installed_version())
    if note := check_release(installed_version(), spec.allow_untested_vllm):
        spec.info = replace(spec.info, notes=(*spec.info.notes, note))
    with importing_for_good():
        require("serving")
        import uvloop

        from cluster.pod.run import run
    # Binding threads to cores takes a new program, and a fork has not been tried beside an accelerator's driver.
    if spec.info.device == "cpu" and os.environ.get("VLLM_CPU_OMP_THREADS_BIND") == "nobind" and not spec.node_rank:
        fork_spare(not_for_spare=[spec.socket_fd])

    async def run_or_exit() -> None:
        """A failed pod must go at once. The loop's own ending would wait for every task, vLLM's included."""
        try:
            await run(spec)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    uvloop.run(run_or_exit())
