"""Reads the routers' settings on the head, which alone has the keys. Serve builds an application on any node."""

from typing import Any

import ray

from actors.ray_runtime import HEAD_RESOURCE
from cluster.config.config_file import load_config, with_fleets_tenants
from cluster.config.settings import Config


def load_with_secrets(args: dict[str, Any]) -> Config:
    return load_config(None, args).with_secrets()


def _load_with_tenants(args: dict[str, Any]) -> Config:
    return load_with_secrets(with_fleets_tenants(args))


def load_on_head(args: dict[str, Any]) -> Config:
    if not ray.is_initialized():  # the application is only being checked
        return _load_with_tenants(args)
    task = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001}, max_calls=1)(_load_with_tenants).remote(args)
    config: Config = ray.get(task)
    return config
