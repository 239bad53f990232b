"""Runs vllm-router and smg for the benchmarks, on loopback. They are no dependency of warmpod."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

import httpx

from cluster.launch.processes import die_with_parent, free_port
from tests.support.client import wait_for
from tests.support.real import ROOT

PACKAGES = ("vllm-router==0.1.17", "smg==1.13.0")
FOLDER = ROOT / ".tools" / "peers"
COMMANDS = {
    "vllm-router": ["-m", "vllm_router.launch_router"],
    "smg": [str(FOLDER / "bin" / "smg"), "launch", "--backend", "vllm", "--disable-tokenizer-autoload"],
}


@contextmanager
def peer(name, workers, *flags):
    """Yields its process, with a `url`."""
    if not FOLDER.exists():
        install = ["-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", FOLDER, *PACKAGES]
        subprocess.run([sys.executable, *install], check=True)
    port = free_port()
    loopback = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1"]
    ports = ["--port", str(port), "--prometheus-port", str(free_port())]
    command = [
        sys.executable,
        *COMMANDS[name],
        *loopback,
        *ports,
        "--log-level",
        "error",
        "--worker-urls",
        *workers,
        *flags,
    ]
    environment = os.environ | {"PYTHONPATH": str(FOLDER), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, preexec_fn=die_with_parent)
        process.url = f"http://127.0.0.1:{port}"
        process.metrics = lambda: httpx.get(f"http://127.0.0.1:{ports[-1]}/metrics", trust_env=False).text.splitlines()

        def serves():
            assert process.poll() is None, f"{name} ended"
            with suppress(httpx.HTTPError):
                return httpx.get(f"{process.url}/readiness", trust_env=False).is_success

        try:
            wait_for(serves, 120, 0.2)
            yield process
        except Exception:
            log.seek(0)
            sys.stderr.write(log.read()[-1500:])
            raise
        finally:
            process.kill()
            process.wait()
