"""Redis for the index, the shared store, and the folder for logs."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from cluster.config.store_urls import server_name
from cluster.errors import WarmpodError
from cluster.launch import redis_server
from cluster.launch.doctor.findings import Examined, Finding, failure, ok, warning
from cluster.pod.supervisor.log_files import is_full


def check_storage(node: Examined) -> Iterator[Finding]:
    try:
        config = node.config.with_secrets()
    except WarmpodError as error:
        yield failure("secrets", str(error), "Set that variable in this shell, as it will be set for the pods.")
        return
    yield _server("redis", config.redis, needed=True) if config.redis else _own_redis()
    for url in config.store_urls:
        yield _server("store", url, needed=False)
    if config.store and not config.store_urls:
        yield _folder("store", config.store, "tier", failure)
    yield _folder("logs", config.log_dir, "log_dir", warning)  # pods serve without it


def _server(name: str, url: str, needed: bool) -> Finding:
    """A pod serves without a store that is down, but no router finds it without the index."""
    absences: list[str] = []
    try:
        redis_server.check_redis(url, absences.append)
    except WarmpodError as error:
        return failure(name, str(error), "Give the URL and password of a current Redis or Valkey, not in cluster mode.")
    if absences:
        detail = absences[0].partition(" Going on")[0]
        return (failure if needed else warning)(name, detail, "Start it, or correct its URL and the firewall.")
    return ok(name, f"{server_name(url)} answers, and suits warmpod.")


def _own_redis() -> Finding:
    fix = "Install a current Redis or Valkey, or set `redis`. A fleet needs one only on its head."
    try:
        binary = redis_server.find_redis()
        if binary is None:
            return warning("redis", "No suitable redis-server is installed, so a launch would try to install one.", fix)
        _try_server(binary)
    except (WarmpodError, OSError) as error:
        return failure("redis", f"The installed server cannot be used: {' '.join(str(error).split())}", fix)
    return ok("redis", f"{binary} starts, and suits warmpod.")


def _try_server(binary: str) -> None:
    """Runs it for a moment on loopback, as `warmpod serve` would."""
    with tempfile.TemporaryDirectory() as folder:
        url, process = redis_server.start_redis(binary, Path(folder))
        try:
            redis_server.check_redis(url, lambda absence: None)
        finally:
            process.kill()
            process.wait()


def _folder(name: str, folder: str, key: str, fault: Callable[[str, str, str], Finding]) -> Finding:
    path = Path(folder).expanduser().absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        detail = f"{path} cannot be written, because {nearest} is not a folder that this user may write in."
        return fault(name, detail, f"Change that folder's owner, or set another `{key}`.")
    if is_full(nearest):
        return warning(name, f"{path} is on a full file system.", f"Free some space, or set another `{key}`.")
    return ok(name, f"{path} can be written.")
