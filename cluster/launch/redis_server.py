"""Finds or installs `redis-server`, and runs a private one."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import RedisError
from redis import exceptions as redis_errors

from cluster.errors import WarmpodError, say
from cluster.index.redis_client import blocking_client
from cluster.index.redis_support import NEEDED_REDIS, OLDEST_REDIS, parse_version, why_unusable
from cluster.launch.processes import die_with_parent, free_port

START_S = 15
RESTART_EVERY_S = 1
PING_TIMEOUT_S = 3
APT_LOCK_S = 300  # a machine that has just booted installs its own updates


def _own_prefix() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "warmpod" / "redis"


def find_redis() -> str | None:
    """It passes over those that are too old."""
    return next((binary for binary in _binaries() if not _is_older(binary, OLDEST_REDIS)), None)


def _binaries() -> list[str]:
    folders = [*os.get_exec_path(), str(_own_prefix() / "bin"), str(Path(sys.executable).parent)]
    found = (shutil.which(name, path=folder) for name in ("redis-server", "valkey-server") for folder in folders)
    return [binary for binary in found if binary]


def _version(binary: str) -> str | None:
    try:
        banner = subprocess.run([binary, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        raise WarmpodError(f"{binary} does not run on this machine: {error}") from error
    found = re.search(r"\bv=(\S+)", banner)
    return found[1] if found else None


def _is_older(binary: str, than: tuple[int, int]) -> bool:
    version = _version(binary)
    return version is not None and parse_version(version) < than


def _write_config(path: Path, binary: str, url: str, *settings: str) -> None:
    """The password goes into a file, since every user can read a command line."""
    address = urlsplit(url)
    password = json.dumps(unquote(address.password or ""))
    lines = [f"bind {address.hostname}", f"port {address.port}", f"requirepass {password}", 'save ""']
    if not _is_older(binary, (6, 2)):
        lines.append("set-proc-title no")  # a title would overwrite the environment, by which we find our processes
    path.touch(mode=0o600)
    path.write_text("\n".join([*lines, *settings]) + "\n")


def ensure_redis(say: Callable[[str], None]) -> str:
    if found := find_redis():
        return found
    complaint = ""
    for source, commands in _installers():
        say(f"Installing redis-server from {source}")
        for command in commands:
            quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=quiet)
            if done.returncode:
                complaint += f" `{' '.join(command)}` failed: {done.stderr.strip()[-300:]}"
        if found := find_redis():
            return found
    if too_old := _binaries():
        raise WarmpodError(
            f"{too_old[0]} is version {_version(too_old[0])}, which is too old, and no newer one could be installed. "
            f"Install {NEEDED_REDIS}, or give --redis URL.{complaint}"
        )
    raise WarmpodError(
        "redis-server was not found and could not be installed. Install it (`sudo apt-get install redis-server`), "
        f"or give --redis URL.{complaint}"
    )


def _installers() -> list[tuple[str, list[list[str]]]]:
    """conda-forge comes first: it needs no root, and unlike a system package it starts no service."""
    conda = ["create", "-y", "-q", "-p", str(_own_prefix()), "--override-channels", "-c", "conda-forge", "redis-server"]
    ways = [("conda-forge", [[tool, *conda]]) for tool in ("micromamba", "mamba", "conda") if shutil.which(tool)]
    root = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if shutil.which(root[0] if root else "apt-get") and shutil.which("apt-get"):
        apt = [*root, "apt-get", "-o", f"DPkg::Lock::Timeout={APT_LOCK_S}"]
        commands = [[*apt, "update"], [*apt, "install", "-y", "redis-server"]]
        if shutil.which("systemctl") and not _binaries():  # then the service is not the operator's
            # The package starts a server at each boot on port 6379, which a Ray head needs.
            commands.append([*root, "systemctl", "disable", "--now", "redis-server"])
        ways.append(("apt", commands))
    if shutil.which(root[0] if root else "dnf") and shutil.which("dnf"):
        ways.append(("dnf", [[*root, "dnf", "install", "-y", "redis"]]))
    return ways


def start_redis(
    binary: str, folder: Path, *settings: str, url: str | None = None
) -> tuple[str, subprocess.Popen[bytes]]:
    """Starts it with a password and no persistence, by default on a free loopback port. Returns its URL."""
    url = url or f"redis://:{secrets.token_hex(16)}@127.0.0.1:{free_port()}"
    config = folder / f"redis-{urlsplit(url).port}.conf"
    _write_config(config, binary, url, *settings)
    process = launch([binary, str(config)])
    _wait_for(url, process, config.with_suffix(".log"))
    return url, process


def launch(command: Any) -> subprocess.Popen[bytes]:
    """Also starts one again, from its `args`. It dies with the thread that calls this."""
    config = Path(command[1])
    with config.with_suffix(".log").open("ab") as log:
        return subprocess.Popen(
            command, stdout=log, stderr=log, cwd=config.parent, start_new_session=True, preexec_fn=die_with_parent
        )


def _supervise(server: subprocess.Popen[bytes], ended: threading.Event) -> None:
    """A server that dies comes back empty, at the same address."""
    while not ended.wait(RESTART_EVERY_S):
        if server.poll() is not None:
            server = launch(server.args)


@contextmanager
def kept_alive(server: subprocess.Popen[bytes]) -> Iterator[None]:
    ended = threading.Event()
    supervisor = threading.Thread(target=_supervise, args=[server, ended], daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        ended.set()
        supervisor.join()


def keep_redis(url: str, folder: Path, environment: dict[str, str], say: Callable[[str], None]) -> None:
    """Unless it answers already, starts one at this URL that outlives this process and is restarted if it dies."""
    if answers(url):
        return
    binary = ensure_redis(say)
    config = folder / "redis.conf"
    _write_config(config, binary, url)
    # Redis 6.0 overwrites its own environment, so only its supervisor can be found again.
    command = [sys.executable, "-P", "-m", "cluster.launch.redis_server", binary, str(config)]
    config.with_suffix(".log").write_bytes(b"")
    with config.with_suffix(".log").open("ab") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
        )
    _wait_for(url, process, config.with_suffix(".log"))


def _wait_for(url: str, process: subprocess.Popen[bytes], log_path: Path) -> None:
    deadline = time.monotonic() + START_S
    while not answers(url):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise WarmpodError(f"redis-server did not start: {log_path.read_text().strip()[-500:]}")
        time.sleep(0.02)


def check_redis(url: str, say: Callable[[str], None]) -> None:
    """One that is not up may yet start. One that refuses us, is too old or is in cluster mode will stay so."""
    try:
        reason = why_unusable(url)
    except (RedisError, OSError, ValueError) as error:
        message = f"Cannot reach Redis at {urlsplit(url).netloc.rpartition('@')[2] or url}: {error}"
        if type(error) not in (redis_errors.ConnectionError, redis_errors.TimeoutError, redis_errors.BusyLoadingError):
            raise WarmpodError(message) from error
        say(f"{message} Going on without it until it answers.")
        return
    if reason:
        raise WarmpodError(reason)


def answers(url: str) -> bool:
    try:
        with blocking_client(url, PING_TIMEOUT_S) as redis:
            return bool(redis.ping())
    except (RedisError, OSError, ValueError):
        return False


if __name__ == "__main__":
    try:
        if sys.argv[1:]:
            _supervise(launch(sys.argv[1:]), threading.Event())
        else:
            ensure_redis(say)
    except WarmpodError as error:
        sys.exit(str(error))
