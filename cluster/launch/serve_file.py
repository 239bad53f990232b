"""A cluster as Ray Serve's config file: the routers as one application, and each group of pods as another."""

import re
from math import ceil
from typing import Any

from cluster.config import devices
from cluster.config.flags import map_files
from cluster.config.roles import check_roles
from cluster.config.settings import Config, Group
from cluster.launch.preflight import hub_variables

APPLICATION = "actors.app:build"
POD_KEYS = {
    "name",
    "models",
    "pods_per_gpu",
    "redis",
    "tier",
    "peer_restore",
    "enable_partial_hash_hits",
    "stored_responses",
    "allow_untested_vllm",
    "log_dir",
}
ROUTER_KEYS = {"name", "models", "routers", "host", "redis", "tier", "store_size", "allow_no_key", "log_dir"}
ROUTER_KEYS |= {"placement", "short_first", "record", "tenants", "limits", "resume_streams", "stored_responses"}
ROUTER_KEYS |= {"split_tokens", "access_log", "key_grace_s", "pin_share", "max_routers", "state_dir"}
FLEET_FOLDER = "~/.warmpod/{}"
ROUTERS_DEPLOYMENT = "router"
EVICTOR_DEPLOYMENT = "evictor"
ROUTERS_UP_AFTER_S = 10
ROUTERS_DOWN_AFTER_S = 600
READY_FILE_VARIABLE = "WARMPOD_READY_FILE"  # a pod touches that file for as long as it serves


def application_name(config: Config, group: Group | None = None) -> str:
    return f"warmpod-{config.name}" + (f"-{group.name}" if group else "")


def pods_deployment(group: Group) -> str:
    return f"pods-{group.name}"


def scaling(config: Config, group: Group) -> dict[str, Any]:
    """The options of a deployment that can change without a restart of its pods."""
    spare = group.device == "cpu" if group.spare_pod is None else group.spare_pod
    options: dict[str, Any] = {"max_surge_percent": int(spare)}  # rounded up to one pod
    if group.pod_limit == group.min_pods:
        return options | {"num_replicas": group.min_pods}
    signals = {"role": group.role} if group.role else {}
    autoscaling = {
        "min_replicas": group.min_pods,
        "max_replicas": group.pod_limit,
        "upscale_delay_s": config.autoscaling.up_after_s,
        "downscale_delay_s": config.autoscaling.down_after_s,
        "look_back_period_s": 15,
        "policy": {
            "policy_function": "actors.scaling:Policy",
            "policy_kwargs": {"queue_s": config.autoscaling.queue_s, **signals},
        },
    }
    return options | {"autoscaling_config": autoscaling}


def routers_scaling(config: Config) -> dict[str, Any]:
    if config.router_limit == config.min_routers:
        return {"num_replicas": config.min_routers}
    autoscaling = {
        "min_replicas": config.min_routers,
        "max_replicas": config.router_limit,
        "upscale_delay_s": ROUTERS_UP_AFTER_S,
        "downscale_delay_s": ROUTERS_DOWN_AFTER_S,
        "look_back_period_s": 15,
        "policy": {"policy_function": "actors.scaling:routers_policy"},
    }
    return {"autoscaling_config": autoscaling}


def container_of(config: Config, group: Group) -> dict[str, Any]:
    """Ray starts such a pod in a container of its own, with podman, so an image rolls out like a flag."""
    if not group.image:
        return {}
    paths = ["~/.cache", config.log_dir, group.model, config.store or ""]

    def note(path: str) -> str:
        paths.append(path)
        return path

    map_files(group.flags, note)
    # Ray expands $HOME on the pod's node.
    paths = [re.sub("^~", "$HOME", path.replace("$", "$$")) for path in paths if path.startswith(("/", "~"))]
    volumes = [f"--volume={path}:{path}" for path in dict.fromkeys(paths)]
    options = [*devices.device_of(group).container_options, "--env=HOME=$HOME", *volumes]
    return {"runtime_env": {"container": {"image": group.image, "run_options": options}}}


def serve_config(
    config: Config, nodes: int = 1, routers_revision: str | None = None, routers_resource: str | None = None
) -> dict[str, Any]:
    """Each application gets only the settings that it reads, so a change restarts only what it touches.

    The routers are spread over `nodes`. With `routers_resource`, they run only on the nodes that declare it.
    """
    check_roles(config)
    groups = config.groups
    outlines = [
        Group(**group.model_dump(include={"name", "model", "pods", "device"}), model_flags=[], env=hub_variables(group))
        for group in groups
    ]
    routers = _arguments(config.with_groups(outlines), ROUTER_KEYS) | {"part": "routers"}
    if config.external_groups:  # routers tell those servers what a pod's application is told
        routers |= _arguments(config, POD_KEYS - {"models"})
    routers |= {"revision": routers_revision} if routers_revision else {}
    routers |= {"fleet": {"hosts": config.fleet.hosts}} if config.fleet.hosts else {}
    applications: list[dict[str, Any]] = [
        {"name": application_name(config), "route_prefix": "/", "import_path": APPLICATION, "args": routers}
    ]
    if placements := _routers_placements(config, nodes, routers_resource):
        applications[0]["deployments"] = placements
    cpu_pods = sum(group.pod_limit for group in groups if group.device == "cpu")
    for group in groups:
        one = group.model_copy(update=dict.fromkeys(["pods", "max_pods", "spare_pod", "instance_type"]))
        arguments = _arguments(config.with_only([one]), POD_KEYS) | {"part": "pods"}
        if group.device == "cpu":
            arguments["node_pods"] = config.pods_per_gpu if group.resources else cpu_pods
        applications.append(
            {
                "name": application_name(config, group),
                "route_prefix": None,
                "import_path": APPLICATION,
                "args": arguments,
                "external_scaler_enabled": group.pod_limit == group.min_pods,  # for `warmpod scale`
                "deployments": [{"name": pods_deployment(group), **scaling(config, group)}],
            }
        )
    return {"http_options": {"host": config.host, "port": config.port}, "applications": applications}


def _routers_placements(config: Config, nodes: int, resource: str | None) -> list[dict[str, Any]]:
    routers: dict[str, Any] = {}
    evictor: dict[str, Any] = {}
    if config.router_limit > 1 and nodes > 1:
        # Routers start before workers have joined, and would all stay on the head. This leaves no room for a spare.
        routers |= {"max_replicas_per_node": ceil(config.router_limit / nodes), "max_surge_percent": 0}
    if resource:
        tied = {"ray_actor_options": {"num_cpus": 0, "resources": {resource: 1}}}
        routers |= tied
        if config.store:
            evictor |= tied  # on a pod's node, it would keep Ray's autoscaler from giving that node's devices back
    placements = {ROUTERS_DEPLOYMENT: routers, EVICTOR_DEPLOYMENT: evictor}
    return [{"name": name, **options} for name, options in placements.items() if options]


def _arguments(config: Config, keys: set[str]) -> dict[str, Any]:
    return config.model_dump(mode="json", include=keys, exclude_defaults=True) | {"log_dir": config.log_dir}
