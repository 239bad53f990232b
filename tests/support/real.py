"""Real clusters, started with the `warmpod` command."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from cluster.launch.processes import find_marked, free_port
from tests.support.client import Client, wait_for

ROOT = Path(__file__).parents[2]
WARMPOD = str(Path(sys.executable).with_name("warmpod"))
TAMPERING = [
    *("--middleware", "tests.support.tamper.Middleware"),
    *("--worker-extension-cls", "tests.support.tamper.WorkerExtension"),
]
START_S = 420
SMALL_POOL = {"tier": None, "host_memory": "16MiB", "store_size": "48MiB"}


class Command:
    """A run of `warmpod`. Every process that it starts inherits a mark, by which leftovers are found."""

    def __init__(self, folder, *arguments, program=WARMPOD, environment=(), cwd=None):
        self._mark = secrets.token_hex(8)
        self._output = folder / f"output-{self._mark}.txt"
        # Without SPT_NOENV, a process that sets its title overwrites the environment that others can read.
        marked = os.environ | {"WARMPOD_TEST_RUN": self._mark, "SPT_NOENV": "1"} | dict(environment)
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [program, *map(str, arguments)], stdout=output, stderr=output, env=marked, cwd=cwd or folder
            )

    @property
    def output(self):
        return self._output.read_text()

    def processes(self):
        return find_marked("WARMPOD_TEST_RUN", self._mark)

    def finish(self, stop_with=None):
        """Returns the exit code, having checked that no process is left."""
        started = set(self.processes())
        try:
            if stop_with:
                started |= set(psutil.Process(self.process.pid).children(recursive=True))
                self.process.send_signal(stop_with)
            code = self.process.wait(START_S)
            assert [process for process in started | set(self.processes()) if process.is_running()] == []
            return code
        finally:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()


@contextmanager
def real_cluster(folder, model, flags=(), stop_with=signal.SIGTERM, environment=(), **settings):
    port = free_port()
    flags = ["--served-model-name", "tiny", "alias", *flags]
    settings = {"model": model, "port": port, "tier": "off", "log_dir": str(folder), "vllm_flags": flags} | settings
    settings.setdefault("state_dir", str(folder / "state"))
    (folder / "cluster.yaml").write_text(yaml.safe_dump(settings))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))  # for the tampering
    command = Command(
        folder, "serve", "--config", "cluster.yaml", environment={"PYTHONPATH": path, **dict(environment)}
    )
    try:
        with suppress(AssertionError):  # the output says more than a timeout does
            wait_for(lambda: "Ready:" in command.output or command.process.poll() is not None, START_S)
        assert "Ready:" in command.output, command.output
        client = Client(f"http://127.0.0.1:{port}", key=settings.get("admin_key"))
        client.command = command
        with client.http:
            yield client
    finally:
        code = command.finish(stop_with if command.process.poll() is None else None)
    assert code == 0, command.output
