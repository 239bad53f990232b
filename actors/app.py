"""The Serve application. Its import path, `actors.app:build`, is public."""

import secrets
from typing import Any

from ray import serve

from actors.keeper import Keeper
from actors.pod import DRAIN_S, Pod
from actors.router import Router
from cluster.config import load_config
from cluster.devices import profile
from cluster.errors import WarmpodError


def build(args: dict[str, Any]) -> Any:
    """`args` has the keys of the config file. It must name `redis` and `device`, since nothing is started or found."""
    config = load_config(None, args)
    if not (config.redis and config.device):
        raise WarmpodError("The application's arguments must include `redis` (a URL) and `device` (cpu or cuda).")
    secret = secrets.token_hex(16)
    others = []
    for group in config.groups:
        device = profile(config, group)
        deployment = serve.deployment(
            Pod,
            name=f"pods-{group.name}",
            num_replicas=group.pods or 1,
            ray_actor_options={"num_cpus": 0, **device.resources},
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=DRAIN_S + 10,
        )
        others.append(deployment.bind(config, group, secret))
    if config.store:
        others.append(serve.deployment(Keeper, name="keeper", ray_actor_options={"num_cpus": 0}).bind(config))
    router = serve.deployment(
        Router,
        name="router",
        num_replicas=config.routers,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=100_000,  # requests queue in the engines, where the router can see them
        logging_config={"enable_access_log": False},
    )
    return router.bind(config, secret, others)
