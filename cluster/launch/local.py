"""A cluster that lives as long as this process: checks, Redis, Ray, the application, and the wait until it is ready."""

import os
import secrets
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import ByteSize

from cluster.config import credentials
from cluster.config.devices import node_memory_bytes
from cluster.config.flags import has_own_connector
from cluster.config.keys import keys_out_of_environment
from cluster.config.nodes import nodes_per_pod
from cluster.config.roles import check_roles
from cluster.config.settings import Config, DeviceName
from cluster.errors import WarmpodError
from cluster.launch import counts, preflight, processes, ray_cluster, redis_server
from cluster.launch.janitor import folder_with_janitor
from cluster.launch.lasting import lasting_redis_url, lasting_secret
from cluster.launch.log_pipe import pipe_to_output
from cluster.launch.origin import Origin
from cluster.launch.ray_watch import RayWatch
from cluster.launch.waiting import Say, deploy_and_wait
from cluster.pool.store.backends import REDIS_FILL

OWN_STORE_SHARE = 0.15  # of the machine's memory, taken as it fills
CORES_PER_ROUTER = 2  # the proxy and the pods need some too
REDIS_OWN_BYTES = 64 << 20
MAX_TEMP_DIR_LENGTH = 9  # Serve puts HAProxy's sockets 88 bytes further in, and HAProxy takes a path of 97 at most


@contextmanager
def running_cluster(
    config: Config, say: Say, origin: Origin | None = None, await_model: Callable[[], object] | None = None
) -> Iterator[Config]:
    """Yields once every pod is ready. On the way out, by a signal too, it ends every process that it started.

    With `await_model`, the model is still being written, and Ray starts meanwhile.
    """
    config = config.with_secrets()
    config.check_exposure()
    check_roles(config)
    preflight.check_ray()
    preflight.check_vllm()
    for group in config.all_groups:
        if not await_model:
            preflight.check_model(group.model, group.flags, group.env)
        if nodes_per_pod(group.flags) > 1 and not config.ray:
            raise WarmpodError("--nnodes needs several machines: give --ray, or launch a fleet with `warmpod deploy`")
    if config.redis:
        redis_server.check_redis(config.redis, say)
    elif config.ray:
        raise WarmpodError("With --ray, also give --redis: a URL that every node of that cluster can reach")
    for url in config.store_urls:
        redis_server.check_redis(url, say)
    if config.store and not config.store_urls and not config.ray:
        preflight.check_store_folder(config.store)
    if config.has_keys and not config.admin_key:
        config.admin_key = secrets.token_hex(16)  # for our own wait; nobody else learns it
        say("No admin key is set, so `warmpod status` and the other admin routes are closed. Set one with --admin-key.")
    with ExitStack() as stack:
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= MAX_TEMP_DIR_LENGTH else "/tmp"
        stack.enter_context(keys_out_of_environment(config))
        folder = stack.enter_context(folder_with_janitor("warmpod-", parent))
        if config.external_groups:
            os.environ[credentials.CLUSTER_SECRET] = lasting_secret(config)
        processes.adopt_orphans()
        stack.callback(ray_cluster.leave_ray)
        stack.callback(processes.kill_descendants)
        if config.ray:
            ray_cluster.join_ray(config.ray)
            found = ray_cluster.cluster_devices(config)
            found.pop("cpu", None)
            config = _without_shortage(*counts.fit_to_nodes(counts.choose_devices(config, found), found))
        else:
            config = _start_services(config, folder, say, stack)
        watch = RayWatch(ray_cluster.head_address())
        if config.ray:
            stack.callback(_undeploy, config, watch)
        if origin:
            origin.node = ray_cluster.own_address()
        stack.callback(_handle_stop_signals, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
        _handle_stop_signals(signal.default_int_handler)  # Ray has put in its own
        for group in config.groups:
            say(f"Starting {group.pods} {group.device} pod(s) of {group.model}; logs are in {config.log_dir}")
        with watch.watching():
            if await_model:
                ray_cluster.start_serve(config)
                await_model()
            deploy_and_wait(config, lambda: ray_cluster.deploy(config, origin), say)
            yield config


def _undeploy(config: Config, watch: RayWatch) -> None:
    if not watch.cause:
        ray_cluster.undeploy(config)


def _handle_stop_signals(handler: Any) -> None:
    for number in processes.STOP_SIGNALS:
        signal.signal(number, handler)


def _start_services(config: Config, folder: Path, say: Say, stack: ExitStack) -> Config:
    preflight.check_port(config.host, config.port)
    ray_cluster.prepare_private_ray(folder)
    config = counts.choose_devices(config, {preflight.installed_device(): 1})
    found: dict[DeviceName, int] = {}
    for group in config.groups:
        found |= ray_cluster.local_devices(group.device or "cpu")
    config = _without_shortage(*counts.count_pods(config, found))
    config = config.with_usual_routers(least=1, most=max(len(os.sched_getaffinity(0)) // CORES_PER_ROUTER, 1))
    preflight.check_memory(config)
    devices = ", ".join(f"{count} {kind} device(s)" for kind, count in found.items())
    say(f"Found {devices or f'{len(os.sched_getaffinity(0))} CPU core(s)'}")

    def start_redis(*settings: str, url: str | None = None) -> str:
        url, server = redis_server.start_redis(redis_server.ensure_redis(say), folder, *settings, url=url)
        stack.enter_context(redis_server.kept_alive(server))
        return url

    if config.external_groups:
        config.redis = config.redis or start_redis(url=lasting_redis_url(config))
        config.tier = config.tier or "host"  # a store of our own would be at another address after each start
    config.redis = config.redis or start_redis()
    if config.tier is None and not all(has_own_connector(group.flags) for group in config.groups):
        budget_bytes = config.store_size or int(node_memory_bytes() * OWN_STORE_SHARE)
        limit = f"maxmemory {int(budget_bytes / REDIS_FILL) + REDIS_OWN_BYTES}"
        config.tier = start_redis(limit)
        config.store_size = ByteSize(budget_bytes)
    if config.access_log == "-":
        config.access_log = pipe_to_output(folder)
    say("Starting Ray")
    ray_cluster.start_ray(folder)
    return config


def _without_shortage(config: Config, shortages: list[str]) -> Config:
    if shortages:
        raise WarmpodError("; ".join(shortages))
    return config
