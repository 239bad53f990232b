import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock


def program(package, *names):
    """Finds one of the programs, or installs the Debian package that has it."""
    for installed in (False, True):
        path = f"{os.environ['PATH']}:/usr/sbin"
        if found := next(filter(None, (shutil.which(name, path=path) for name in names or [package])), None):
            return found
        assert not installed, f"{package} has none of {names}"
        apt = [*(["sudo", "-n"] if os.geteuid() else []), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        with FileLock(Path(sys.prefix, "apt.lock")):  # tests run side by side, and apt does not wait for itself
            subprocess.run([*apt, "update"], check=True)
            subprocess.run([*apt, "install", "-y", "--no-install-recommends", package], check=True)
