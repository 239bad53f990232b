"""Keeps the endpoint's keys away from all but the routers. An engine runs a model's own code, and checks no key."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from cluster.config.settings import Config, FleetSettings

# A pod's server is given the cluster's secret and the servers' URLs on its standard input.
OUR_SECRETS = re.compile(r"WARMPOD_(SECRET|SECRETS_DIR|REDIS_URL|TENANTS|JOIN|\w+_(KEY|PASSWORD)(_\d+)?)")


def without_keys(config: Config) -> Config:
    """`fleet` goes too, since its URLs may hold passwords."""
    no_keys = {"api_key": None, "admin_key": None, "view_key": None}
    return config.model_copy(update={**no_keys, "tenants": {}, "fleet": FleetSettings()})


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not OUR_SECRETS.fullmatch(name)}


@contextmanager
def keys_out_of_environment(config: Config) -> Iterator[None]:
    """No process that starts meanwhile inherits a key, whatever its variable is called."""
    keys = {config.api_key, config.admin_key, config.view_key}
    keys.update(key for tenant in config.tenants.values() for key in tenant.keys)
    hidden = {name: value for name, value in os.environ.items() if value in keys}
    for name in hidden:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ |= hidden
