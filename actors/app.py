"""The Serve application. Its import path, `actors.app:build`, is public."""

import secrets
from typing import Any

from ray import serve

from actors.evictor_actor import EvictorActor
from actors.head_secrets import load_on_head, load_with_secrets
from actors.pod_actor import PodActor
from actors.ray_runtime import RayRuntime
from actors.router_actor import RouterActor
from cluster.config import credentials, devices
from cluster.config.keys import without_keys
from cluster.config.roles import check_roles
from cluster.config.settings import Config, Group
from cluster.errors import WarmpodError
from cluster.launch.origin import Origin
from cluster.launch.serve_file import (
    EVICTOR_DEPLOYMENT,
    ROUTERS_DEPLOYMENT,
    container_of,
    pods_deployment,
    routers_scaling,
    scaling,
)
from cluster.pod.spec import DRAIN_S


def build(args: dict[str, Any]) -> Any:
    """`args` has the keys of the config file. It must name `redis` and `device`, since nothing is started or found.

    Serve restarts a whole application when its arguments change, so a rendered file builds each `part` as its own.
    """
    args = dict(args)
    part = args.pop("part", None)
    node_pods = args.pop("node_pods", None)
    origin = args.pop("origin", None) or Origin(args, in_fleet=bool(part))
    config = load_on_head(args) if part == "routers" else load_with_secrets(args)
    if not (config.redis and all(group.device for group in config.groups)):
        raise WarmpodError("The application's arguments must include `redis` (a URL) and `device` (such as cuda).")
    secret = credentials.require(credentials.CLUSTER_SECRET) if part else None
    secret = secret or credentials.find(credentials.CLUSTER_SECRET) or secrets.token_hex(16)
    token = credentials.find(credentials.HF_TOKEN)
    if part == "pods":
        return _pods(config, config.groups[0], node_pods or 1, secret, token)
    config.check_exposure()
    if not part:
        check_roles(config)
    node_pods = sum(group.pod_limit for group in config.groups)
    others = [] if part else [_pods(config, group, node_pods, secret, token) for group in config.groups]
    if config.store:
        evictor = serve.deployment(EvictorActor, name=EVICTOR_DEPLOYMENT, ray_actor_options={"num_cpus": 0})
        others.append(evictor.bind(without_keys(config), secret))
    router = serve.deployment(
        RouterActor,
        name=ROUTERS_DEPLOYMENT,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=100_000,  # the router has a queue of its own
        health_check_period_s=2,
        max_surge_percent=1,
        graceful_shutdown_timeout_s=DRAIN_S,
        logging_config={"enable_access_log": False},
        **routers_scaling(config),
    )
    return router.bind(config, secret, token, RayRuntime(config, origin, pods_apart=bool(part)), others)


def _pods(config: Config, group: Group, node_pods: int, secret: str, token: str | None) -> Any:
    devices.profile(group)  # refuses here what the device would refuse in the pod
    deployment = serve.deployment(
        PodActor,
        name=pods_deployment(group),
        ray_actor_options=devices.actor_options(config, group) | container_of(config, group),
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=DRAIN_S + 10,
        rolling_update_percentage=0.001,  # one pod at a time
        **devices.placement_options(config, group),
        **scaling(config, group),
    )
    return deployment.bind(without_keys(config), group, node_pods, secret, token)
