"""A cluster that lives as long as this process: checks, Redis, Ray, the application, and the wait until it is ready."""

import json
import os
import secrets
import signal
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import msgpack
from pydantic import ByteSize
from redis import Redis, RedisError

from cluster.config import REDIS_SCHEMES, Config, flag_names
from cluster.devices import node_memory_bytes
from cluster.errors import WarmpodError
from cluster.index.schema import Failure, Names
from cluster.launch import preflight, processes, ray_cluster, redis_server
from cluster.store.backends import REDIS_FILL

Say = Callable[[str], None]
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PROGRESS_EVERY_S = 10
OWN_STORE_SHARE = 0.15  # of the machine's memory, taken as it fills
REDIS_OWN_BYTES = 64 << 20
LONGEST_TEMP_DIR = 24  # Ray puts sockets deep inside, and a socket's path has at most 107 bytes


def base_url(config: Config) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    return f"http://[{host}]:{config.port}" if ":" in host else f"http://{host}:{config.port}"


def call(url: str, key: str | None, body: object = None, timeout_s: float = 10) -> Any:
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=timeout_s) as reply:
        return json.load(reply)


@contextmanager
def running_cluster(config: Config, say: Say) -> Iterator[Config]:
    """Yields once every pod is ready. On the way out, by a signal too, it ends every process that it started."""
    preflight.check_vllm()
    preflight.check_model(config)
    if config.redis:
        redis_server.check_redis(config.redis)
    elif config.ray:
        raise WarmpodError("With --ray, also give --redis: a URL that every node of that cluster can reach")
    if config.store and config.store.startswith(REDIS_SCHEMES):
        redis_server.check_redis(config.store)
    elif config.store and not config.ray:
        preflight.check_store_folder(config.store)
    config = config.model_copy(update={"device": config.device or preflight.installed_device()})
    if config.api_key and not config.admin_key:
        config.admin_key = secrets.token_hex(16)  # for our own wait; nobody else learns it
        say("No admin key is set, so `warmpod status` and the other admin routes are closed. Set one with --admin-key.")
    with ExitStack() as stack:
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= LONGEST_TEMP_DIR else "/tmp"
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="warmpod-", dir=parent)))
        processes.adopt_orphans()
        stack.callback(processes.kill_descendants)
        if config.ray:
            config = preflight.count_pods(config, ray_cluster.join_ray(config.ray))
            stack.callback(ray_cluster.undeploy, config)
        else:
            config = _start_services(config, folder, say)
        stack.callback(_handle_stop_signals, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
        _handle_stop_signals(signal.default_int_handler)  # Ray has put in its own
        say(f"Starting {config.wanted_pods} {config.device} pod(s) of {config.model}; logs are in {config.log_dir}")
        _deploy_and_wait(config, say)
        yield config


def _handle_stop_signals(handler: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def _start_services(config: Config, folder: Path, say: Say) -> Config:
    preflight.check_port(config.host, config.port)
    ray_cluster.prepare_private_ray(folder)
    gpus = ray_cluster.local_gpus() if config.device == "cuda" else 0
    config = preflight.count_pods(config, gpus)
    preflight.check_memory(config)
    say(f"Found {gpus} GPU(s)" if config.device == "cuda" else f"Found {len(os.sched_getaffinity(0))} CPU core(s)")
    if not config.redis:
        config.redis, _ = redis_server.start_redis(redis_server.ensure_redis(say), folder)
    if config.tier is None and not flag_names(config.vllm_flags) & {"--kv-transfer-config", "--kv-offloading-size"}:
        budget_bytes = config.store_size or int(node_memory_bytes() * OWN_STORE_SHARE)
        limit = f"maxmemory {int(budget_bytes / REDIS_FILL) + REDIS_OWN_BYTES}"
        config.tier, _ = redis_server.start_redis(redis_server.ensure_redis(say), folder, limit)
        config.store_size = ByteSize(budget_bytes)
    say("Starting Ray")
    ray_cluster.start_ray(folder)
    return config


def _deploy_and_wait(config: Config, say: Say) -> None:
    assert config.redis
    started = said_at = time.monotonic()
    said = ""
    failure_keys = [Names(config.name).key("failures", group.name) for group in config.groups]
    with Redis.from_url(config.redis) as redis:
        redis.delete(*failure_keys)
        ray_cluster.deploy(config)
        while True:
            with suppress(RedisError):
                for record in filter(None, redis.mget(failure_keys)):
                    raise WarmpodError(msgpack.decode(record, type=Failure).message)
            if failure := ray_cluster.deploy_failure(config):
                raise WarmpodError(f"Ray Serve could not deploy the cluster: {failure}")
            progress = "The router is starting."
            with suppress(OSError, ValueError):
                status = call(f"{base_url(config)}/warmpod/status", config.admin_key)
                if status["state"] == "ready":
                    for message in status["notes"] + status["problems"]:
                        say(message)
                    return
                progress = " ".join(status["problems"])
            if progress != said or time.monotonic() - said_at > PROGRESS_EVERY_S:
                said, said_at = progress, time.monotonic()
                say(f"[{said_at - started:3.0f} s] {progress}")
            time.sleep(0.5)
