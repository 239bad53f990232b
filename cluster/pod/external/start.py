"""Makes an operator's `vllm serve` a pod. If that fails, the server starts again with less, or as plain vLLM."""

import atexit
import os
import secrets
import shutil
import socket
import sys
import tempfile
import traceback
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import psutil
from msgspec.structs import replace
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform

from cluster.config import credentials
from cluster.config.devices import GIB, detect, devices_per_pod, node_memory_bytes
from cluster.config.flags import HASH_ALGORITHM, HASH_FLAG, flag_names, has_own_connector
from cluster.config.patching import replace_name
from cluster.config.settings import DISK_RATIO
from cluster.config.vllm_releases import check_release, installed_version
from cluster.errors import WarmpodError, say
from cluster.pod.external.engine_processes import ERRORS_VARIABLE
from cluster.pod.external.flags import keeping_its_parsers, own_flags, render_flags, why_no_pod
from cluster.pod.external.left_out import report_left_out
from cluster.pod.external.server import ExternalServer, end_engine
from cluster.pod.spec import JOIN_VARIABLE, PodSpec, as_variable, from_variable
from cluster.pod.supervisor.cause import find_cause
from cluster.pod.supervisor.fallback import plainer_spec
from cluster.protocol.heartbeat import HEARTBEAT_VARIABLE, find_heartbeat
from cluster.protocol.reports import PoolSettings

ADDRESS_VARIABLE = "WARMPOD_POD_ADDRESS"
# Without `host_memory`. The server's memory was not planned with a cache in mind, and others may share its node.
HOST_BYTES_PER_DEVICE = 16 * GIB
MAX_MEMORY_SHARE = 0.25


def join_once_parsed() -> None:
    """Other programs that load vLLM may have the variables too, and stay as they are."""

    def join_and_validate(command: Any, args: Namespace) -> None:
        _join(args)
        validate(command, args)

    validate = replace_name(ServeSubcommand, "validate", join_and_validate)
    if sys.argv[0].endswith("api_server.py") and (spec := _take_spec()):
        report_left_out(spec, "it was started as a Python module, and not with `vllm serve`")


def _take_spec() -> PodSpec | None:
    """The variables have the cluster's secret, so the engine's processes must not inherit them."""
    text = os.environ.pop(JOIN_VARIABLE)
    redis_url = os.environ.pop(credentials.REDIS_URL, "").strip()
    try:
        if not redis_url:
            raise ValueError(f"{credentials.REDIS_URL} is not set")
        return replace(from_variable(text), redis_url=redis_url)
    except ValueError as error:
        say(f"warmpod: this server is no pod, since its variables are not as `warmpod join` printed them: {error}")
        return None


def _join(args: Namespace) -> None:
    environment = dict(os.environ)
    given = _take_spec()
    if given is None or args.headless:
        return
    if reason := given.left_out or why_no_pod(args, own_flags(args)):
        return report_left_out(given, reason)
    folder = _private_folder()
    start_again = partial(_start_again, given, environment, folder)
    _or_else(start_again, _configure, args, given, ExternalServer(start_again, folder))
    args.dispatch_function = partial(_or_else, start_again, args.dispatch_function)


def _or_else(start_again: Callable[[], NoReturn], work: Callable[..., None], *arguments: Any) -> None:
    try:
        work(*arguments)
    except Exception:
        traceback.print_exc()
        start_again()


def _private_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="pod-", dir=os.environ.get("VLLM_RPC_BASE_PATH")))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["VLLM_RPC_BASE_PATH"] = str(folder)
    os.environ[HEARTBEAT_VARIABLE] = str(folder / "heartbeat")
    os.environ[ERRORS_VARIABLE] = str(folder / "errors")
    return folder


def _configure(args: Namespace, given: PodSpec, server: ExternalServer) -> None:
    note = check_release(installed_version(), given.allow_untested_vllm)

    from cluster.pod.configure import configure  # its imports need a release that passed the check

    flags = own_flags(args)
    args.model = args.model_tag = args.model_tag or args.model
    node = _own_address(given.redis_url)
    render_settings = replace(
        given.info.render_settings, flags=render_flags(args, flags), own_connector=has_own_connector(flags)
    )
    info = replace(
        given.info,
        id=f"{given.info.group}-{secrets.token_hex(3)}",
        render_settings=render_settings,
        ranks=args.data_parallel_size,
        device="cpu" if current_platform.is_cpu() else detect(),
        vllm_version=installed_version(),
        node=node,
        url=server.listen(node),
        notes=(*given.info.notes, *filter(None, [note])),
    )
    pool = given.pool and _sized_pool(given.pool, node, devices_per_pod(flags))
    spec = replace(given, info=info, pool=pool, flags=keeping_its_parsers(args))
    if HASH_FLAG not in flag_names(flags):
        args.prefix_caching_hash_algo = HASH_ALGORITHM
    args.enable_prompt_tokens_details = True
    args.api_server_count = 1
    args.middleware = [*args.middleware, "cluster.pod.server.PodMiddleware"]
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a forked engine would not load the plugin again
    if spec.stored_responses:
        os.environ["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
    configure(args, spec)
    args.warmpod.external = server
    say(f"warmpod: this server joins the cluster {spec.cluster} as the pod {info.id}, at {info.url}")


def _own_address(redis_url: str) -> str:
    """That from which this machine reaches Redis."""
    if address := os.environ.get(ADDRESS_VARIABLE):
        return address
    redis = urlsplit(redis_url)
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((redis.hostname or "127.0.0.1", redis.port or 6379))  # sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise WarmpodError(f"it has no route to Redis at {redis.hostname} ({error}): set {ADDRESS_VARIABLE}") from error


def _sized_pool(pool: PoolSettings, node: str, devices: int) -> PoolSettings:
    spare_bytes = MAX_MEMORY_SHARE * min(node_memory_bytes(), psutil.virtual_memory().available)
    host_bytes = pool.host_bytes or int(min(devices * HOST_BYTES_PER_DEVICE, spare_bytes))
    disk_bytes = pool.disk_bytes or DISK_RATIO * host_bytes
    return replace(pool, host_bytes=host_bytes, disk_bytes=disk_bytes, peer_host=pool.peer_host and node)


def _start_again(given: PodSpec, environment: dict[str, str], folder: Path) -> NoReturn:
    """Call it while the error is being handled. The process keeps its id, so its own supervisor sees no restart."""
    errors = Path(os.environ[ERRORS_VARIABLE])
    cause = find_cause((errors.read_text() if errors.exists() else "") + traceback.format_exc(), exit_code=1)
    broken = find_heartbeat().broken.decode()
    spec = plainer_spec(given, cause, broken) or replace(given, left_out=f"it did not start as one: {cause}")
    end_engine()
    shutil.rmtree(folder, ignore_errors=True)
    say(f"warmpod: this server starts again with less of warmpod, after this error: {cause}")
    os.execve(sys.executable, sys.orig_argv, environment | {JOIN_VARIABLE: as_variable(spec)})
