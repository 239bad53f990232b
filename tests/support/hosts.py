"""The hosts of hosts.sh, and an operator beside them. It needs root."""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.client import wait_for
from tests.support.passing import cmdline_of, name_of
from tests.support.programs import program

HEAD, WORKER = "10.77.0.10", "10.77.0.11"
PACKAGES = {"sshd": "openssh-server", "rsync": "rsync", "ip": "iproute2"}


class Hosts:
    def __init__(self, folder, first_pid):
        self.folder, self._first_pid = folder, first_pid
        (folder / "operator").mkdir()

    def run(self, *command, timeout_s=900):
        """As the operator. `ray down` kills by name, so all of this stays inside the namespaces."""
        home = str(self.folder / "operator")
        environment = os.environ | {"HOME": home, "TMPDIR": home, "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
        enter = ["nsenter", f"--target={self._first_pid}", "--net", "--pid", "--mount", f"--wd={home}"]
        with (self.folder / "last.txt").open("w+") as output:
            run = subprocess.run(
                [*enter, *command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=timeout_s,
            )
            output.seek(0)
            text = output.read()
        assert run.returncode == 0, text[-6000:]
        return text

    def home(self, address):
        return self.folder / f"host{address[-2:]}" / "home"

    def start_on(self, address, command, environment, output):
        """`output` names a file in the host's home."""
        enter = ["nsenter", f"--target={self._shell(address).pid}", "--net", "--pid", "--mount", "--uts"]
        with (self.home(address) / output).open("w") as file:
            return subprocess.Popen(
                [*enter, *command], env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    def is_up(self, address):
        return any(name_of(process) == "sshd" for process in self._shell(address).children())

    def processes(self, address):
        """Those of a host, but for its shell and sshd."""
        found = []
        for process in self._shell(address).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if not process.name().startswith("sshd"):
                    found.append(process)
        return found

    def _shell(self, address):
        [shell] = [
            process
            for unshare in psutil.Process(self._first_pid).children()
            for process in unshare.children()
            if cmdline_of(process)[-1:] == [address[-2:]]
        ]
        return shell


@contextmanager
def ssh_hosts(folder):
    """Meanwhile this thread is on the hosts' network."""
    for name, package in PACKAGES.items():
        program(package, name)
    script, setns = Path(__file__).with_suffix(".sh"), ctypes.CDLL(None).setns
    unshare = ["unshare", "--net", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"]
    outer = subprocess.Popen([*unshare, "bash", script, folder, Path(sys.prefix).resolve()])
    try:
        wait_for((folder / "ready").exists)
        [first] = psutil.Process(outer.pid).children()
        with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{first.pid}/ns/net") as theirs:
            assert setns(theirs.fileno(), 0) == 0
            try:
                yield Hosts(folder, first.pid)
            finally:
                setns(ours.fileno(), 0)
    finally:
        outer.kill()
        outer.wait()
