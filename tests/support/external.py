"""Stock `vllm serve` processes that join a cluster, from an environment that has no Ray."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from cluster.launch.processes import free_port
from tests.support.client import wait_for
from tests.support.real import ROOT, START_S, WARMPOD, Command

KEY = "the server's own key"
LEFT_OUT = ("ray", "boto", "distlib")  # what only the extra `cluster` installs
CPU_VARIABLES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "TORCH_COMPILE_DISABLE": "1"}
CPU_VARIABLES |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def environment_without_ray(folder):
    """It links to this environment's other packages. Returns its Python."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [ours] = Path(sys.prefix).glob("lib/python*/site-packages")
    theirs = folder / ours.relative_to(sys.prefix)
    for entry in ours.iterdir():
        if not entry.name.startswith(LEFT_OUT):
            (theirs / entry.name).symlink_to(entry)
    for library in ours.parents[1].glob("*.so*"):
        (folder / "lib" / library.name).symlink_to(library)
    python = folder / "bin" / "python"
    assert subprocess.run([python, "-c", "import ray"], capture_output=True).returncode
    return python


def join_variables(cluster, key):
    printed = subprocess.check_output([WARMPOD, "join", "--url", cluster.url, "--key", key], text=True)
    return dict(line.split("=", 1) for line in printed.splitlines())


class Server:
    def __init__(self, folder, python, model, variables, flags=(), port=None):
        self.port = port or free_port()
        command = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--served-model-name", "tiny", "--api-key", KEY]
        command += ["--host", "127.0.0.1", "--port", self.port, "--enforce-eager", "--kv-cache-memory-bytes", "256M"]
        path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(ROOT)]))
        environment = CPU_VARIABLES | variables | {"PYTHONPATH": path}
        self.command = Command(folder, *command, *flags, program=python, environment=environment)
        headers = {"authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}", headers=headers, timeout=120, trust_env=False
        )

    @property
    def pid(self):
        return self.command.process.pid

    def wait_until_healthy(self):
        def is_healthy():
            assert self.command.process.poll() is None, self.command.output
            with suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        wait_for(is_healthy, START_S, pause_s=0.5)
        return self

    def complete(self, prompt, **body):
        return self.http.post("/v1/completions", json={"model": "tiny", "prompt": prompt, "max_tokens": 1} | body)

    def cached_tokens(self, prompt, **body):
        return self.complete(prompt, **body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def signal_all(self, number):
        """As systemd does."""
        for process in self.command.processes():
            process.send_signal(number)

    def kill(self):
        self.http.close()
        self.signal_all(signal.SIGKILL)
        self.command.process.wait()
