"""Calls a running cluster, and waits for one that is being deployed."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from http.client import HTTPException
from math import inf
from typing import Any, TypeVar
from urllib.error import HTTPError

from msgspec import msgpack
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.index.history import decode_all
from cluster.index.schema import REDIS_AWAY, Failure, Names, RouterState
from cluster.launch import ray_cluster
from cluster.launch.calling import open_url
from cluster.launch.proxy import proxies
from cluster.launch.proxy.silence import Silence, is_routers_answer
from cluster.launch.serve_file import ROUTERS_DEPLOYMENT
from cluster.protocol.pod_info import MIXED_WEIGHTS, PodInfo

T = TypeVar("T")
Say = Callable[[str], None]
PROGRESS_EVERY_S = 10
ASK_SERVE_EVERY_S = 3  # its answer takes CPU from the processes that are starting


def base_url(config: Config) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    return f"http://[{host}]:{config.port}" if ":" in host else f"http://{host}:{config.port}"


def call(url: str, key: str | None, body: object = None, timeout_s: float = 10) -> Any:
    with open_url(url, key, body, timeout_s) as reply:
        return json.load(reply)


def deploy_and_wait(config: Config, deploy: Callable[[], object], say: Say, short_of_devices: bool = False) -> None:
    """Returns once every pod is ready and up to date or, when not all can be, once one serves and none is starting."""
    assert config.redis
    started = said_at = time.monotonic()
    said = ""
    asked_serve_at = -inf
    silence = Silence(config.log_dir, say)
    failure_keys = [Names(config.name).key("failures", group.name) for group in config.groups]
    with Redis.from_url(config.redis, socket_timeout=2, socket_connect_timeout=2, retry=Retry(NoBackoff(), 0)) as redis:
        with suppress(RedisError):
            redis.delete(*failure_keys)
        deploy()
        while True:
            with suppress(RedisError):
                for record in filter(None, redis.mget(failure_keys)):
                    raise WarmpodError(msgpack.decode(record, type=Failure).message)
            if time.monotonic() - asked_serve_at > ASK_SERVE_EVERY_S:
                applications = _applications_unless_failed(config)
                asked_serve_at = time.monotonic()
            progress = ""
            try:
                status = call(f"{base_url(config)}/warmpod/status", config.admin_key)
                silence.end()
                progress = " ".join(status["problems"]) or "Replacing what has changed."
                is_ready = status["state"] == "ready" or status.get("awaits_external")
                if is_ready:
                    applications = _applications_unless_failed(config)
                running = all(each.status == "RUNNING" for each in applications)
                serving = {pod["state"] for pod in status["pods"]} == {"ready"}
                count = sum(not pod["rank"] for pod in status["pods"])  # a pod has a row for each rank
                lasting_fault = progress.startswith((REDIS_AWAY, MIXED_WEIGHTS))
                all_started = running and lasting_fault and count >= config.wanted_pods
                if (running and is_ready) or (
                    (short_of_devices or all_started) and serving and call(f"{base_url(config)}/health", None)
                ):
                    for message in status["notes"] + status["problems"]:
                        say(message)
                    return
            except (OSError, ValueError, HTTPException) as error:
                if progress or is_routers_answer(error) or not has_running_router(applications):
                    silence.end()
                else:
                    silence.go_on(error)
                progress = progress or explain_silence(applications, error)  # a failed /health leaves the problems
            with suppress(RedisError):
                progress = " ".join([*describe_phases(redis, Names(config.name)), progress])
            if progress != said or time.monotonic() - said_at > PROGRESS_EVERY_S:
                said = progress
                said_at = time.monotonic()
                say(f"[{said_at - started:3.0f} s] {progress}")
            time.sleep(0.5)


def wait_for_route(config: Config, say: Say) -> None:
    """For a router that has started. On Kubernetes no launch waits, and clients use the proxies beside the routers."""
    url = base_url(config.model_copy(update=proxies.address()))  # a fleet's routers are not told the port
    silence = Silence(config.log_dir, say)
    while proxies.find_own_proxy():
        try:
            open_url(f"{url}/dashboard", None).close()
            return
        except HTTPError as error:
            silence.go_on(error)
        except (OSError, HTTPException):
            pass  # Serve replaces a proxy that does not start, and to replace a full one would cut all of its answers
        time.sleep(ASK_SERVE_EVERY_S)


def _applications_unless_failed(config: Config) -> list[Any]:
    applications = list(ray_cluster.applications(config).values())
    for failed in (each for each in applications if each.status == "DEPLOY_FAILED"):
        causes = [failed.message, *(deployment.message for deployment in failed.deployments.values())]
        raise WarmpodError(f"Ray Serve could not deploy the cluster: {' '.join(causes)}")
    return applications


def describe_phases(redis: Any, names: Names) -> list[str]:
    """What the pods and routers that are starting say that they are doing. It needs no router."""

    def read(kind: str, record_type: type[T]) -> list[T]:
        keys = [names.key(kind, member.decode()) for member in redis.smembers(names.key(kind))]
        records = dict(enumerate(filter(None, redis.mget(keys)))) if keys else {}
        return list(decode_all(records, record_type).values())

    started = {info.id for info in read("pods", PodInfo)}  # a `starting` lease outlasts the start by a moment
    pods = [info for info in read("starting", PodInfo) if not info.rank and info.id not in started]
    phases = Counter(("pod", info.phase) for info in pods)
    phases.update(("router", router.phase) for router in read("routers", RouterState))
    return [
        f"{count} {part}s are {phase}." if count > 1 else f"A {part} is {phase}."
        for (part, phase), count in sorted(phases.items())
        if phase
    ]


def has_running_router(applications: Iterable[Any]) -> bool:
    return any(routers.replica_states.get("RUNNING") for routers in _routers_of(applications))


def explain_silence(applications: list[Any], error: Exception) -> str:
    """Why no router gave its status, by what Serve knows of the routers."""
    if has_running_router(applications):
        return f"A router has started, and does not answer through Ray Serve's proxy yet: {error}"
    messages = [routers.message for routers in _routers_of(applications) if routers.message]
    return " ".join(["Ray Serve is starting a router.", *messages])


def _routers_of(applications: Iterable[Any]) -> list[Any]:
    return [each.deployments[ROUTERS_DEPLOYMENT] for each in applications if ROUTERS_DEPLOYMENT in each.deployments]
