"""What every launch file needs: settings that suit a fleet, with no secret among them."""

from importlib import metadata
from typing import Any
from urllib.parse import unquote, urlsplit

import yaml

from cluster.config import credentials
from cluster.config.devices import CPU_RESOURCE, profile
from cluster.config.flags import flag_names
from cluster.config.settings import MAX_ROUTERS, Config, Group, is_loopback
from cluster.config.store_urls import REDIS_SCHEMES
from cluster.errors import WarmpodError

REDIS_PASSWORD = "WARMPOD_REDIS_PASSWORD"
STORE_PASSWORD = "WARMPOD_STORE_PASSWORD"
SECRET_WORDS = ("TOKEN", "SECRET", "PASSWORD", "KEY")


def for_a_fleet(config: Config, nodes: int) -> tuple[Config, dict[str, str]]:
    """Also returns the secrets that it took out, by the names under which the nodes look for them."""
    for group in config.groups:
        if "--hf-token" in flag_names(group.flags):
            raise WarmpodError("--hf-token would be written into the launch file: set HF_TOKEN instead")
        for name in (name for name in group.env if name.upper().endswith(SECRET_WORDS)):
            raise WarmpodError(f"env: {name} would be written into the launch file: set it on the nodes instead")
        if group.device:
            profile(group)
    secrets = {credentials.API_KEY: config.api_key, credentials.ADMIN_KEY: config.admin_key}
    secrets[credentials.VIEW_KEY] = config.view_key
    changes: dict[str, Any] = {"api_key": None, "admin_key": None, "view_key": None, "ray": None}
    if config.redis:
        changes["redis"], secrets[REDIS_PASSWORD] = _take_password("redis", config.redis, REDIS_PASSWORD)
    store_urls = config.store_urls
    for place, url in enumerate(store_urls):
        name = f"{STORE_PASSWORD}_{place + 1}" if place else STORE_PASSWORD
        store_urls[place], secrets[name] = _take_password("tier", url, name)
    changes["tier"] = ",".join(store_urls) or config.tier
    changes["tenants"] = {name: tenant.with_keys(tenant.keys) for name, tenant in config.tenants.items()}
    places = [(tenant.keys, place) for tenant in changes["tenants"].values() for place in range(len(tenant.keys))]
    for number, (keys, place) in enumerate(places, 1):
        if not credentials.REFERENCE.fullmatch(keys[place]):
            name = f"WARMPOD_TENANT_KEY_{number}"
            secrets[name] = keys[place]
            keys[place] = f"${{{name}}}"
    defaults = {"host": "0.0.0.0", "log_dir": "~/.local/state/warmpod/logs"}
    changes |= {key: value for key, value in defaults.items() if key not in config.model_fields_set}
    # Each node gets at most one router, so that no loss of a node takes them all.
    config = config.model_copy(update=changes).with_usual_routers(min(nodes, 2), nodes if nodes > 1 else MAX_ROUTERS)
    if is_loopback(config.host) and nodes > 1:
        raise WarmpodError(f"host: {config.host} would hide each router from the other nodes' proxies: leave it out")
    return config, {name: value for name, value in secrets.items() if value}


def _take_password(key: str, url: str, name: str) -> tuple[str, str | None]:
    """The URL with `${name}` in place of its password, and that password."""
    if not url.startswith(REDIS_SCHEMES):
        return url, None
    if "password=" in urlsplit(url).query:
        raise WarmpodError(f"{key}: give the password before the host, as in redis://:PASSWORD@HOST")
    password = urlsplit(url).password
    if not password or "${" in password:
        return url, None
    return url.replace(f":{password}@", f":${{{name}}}@", 1), unquote(password)


def with_device(group: Group) -> Group:
    """Where no node can be asked."""
    return group.model_copy(update={"device": group.device or "cuda"})


def on_own_nodes(config: Config, group: Group) -> tuple[Group, dict[str, int]]:
    """Ties a group to the nodes that are started for it. Also returns the resources that those declare."""
    name = f"warmpod-{group.name}"
    share = 1 / config.pods_per_gpu
    declared = {name: 1 if group.device == "cpu" else 64} | ({CPU_RESOURCE: 1} if group.device == "cpu" else {})
    spare_pod = group.spare_pod is not False  # Ray's autoscaler adds a node for it
    return group.model_copy(update={"resources": group.resources | {name: share}, "spare_pod": spare_pod}), declared


def needed_secrets(config: Config) -> list[str]:
    keys = [] if config.allow_no_key else [credentials.API_KEY, credentials.ADMIN_KEY]
    references = credentials.REFERENCE.findall(f"{config.redis} {config.tier} {config.tenants}")
    return list(dict.fromkeys([credentials.CLUSTER_SECRET, *keys, *references]))


def pods_secrets(config: Config) -> list[str]:
    """All that an engine's node gets, since Serve may build the pods' application there. No key is among them."""
    references = credentials.REFERENCE.findall(f"{config.redis} {config.tier}")
    return list(dict.fromkeys([credentials.CLUSTER_SECRET, *references, credentials.HF_TOKEN]))


def ray_version() -> str:
    return metadata.version("ray")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def to_yaml(comment: list[str], *documents: dict[str, Any]) -> str:
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
    return "".join(f"# {line}\n" for line in comment) + str(text)
