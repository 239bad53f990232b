"""Merges the operator's pod templates into a rendered one."""

from functools import reduce
from typing import Any

from cluster.config.settings import PodTemplates
from cluster.errors import WarmpodError
from cluster.launch.manifests.common import SECRET_WORDS
from cluster.launch.manifests.kuberay.field_types import typed

SETTING = "fleet.kubernetes.pod_templates"
CONTAINER_LISTS = ("containers", "initContainers")
# An item takes the place of ours that has the same value in this field. A container is merged with ours instead.
KEYED_LISTS = dict.fromkeys([*CONTAINER_LISTS, "env", "imagePullSecrets", "sysctls", "volumes"], "name")
KEYED_LISTS |= {"volumeMounts": "mountPath", "ports": "containerPort", "topologySpreadConstraints": "topologyKey"}
ADDED_LISTS = ("tolerations", "envFrom")
MAPPINGS = ("metadata", "spec", "labels", "annotations", "securityContext", "limits", "requests", "resources")
PROBES = ("livenessProbe", "readinessProbe", "startupProbe")  # each may have only one action, so none is merged
# What Redis takes from `all`, whose containers and volumes are meant for Ray.
SCHEDULING = ("affinity", "imagePullSecrets", "nodeSelector", "priorityClassName", "securityContext", "tolerations")


def layers_of(templates: PodTemplates, role: str, group: str | None = None) -> list[dict[str, Any]]:
    """The operator's templates for such a pod, with the most general first."""
    given = {"all": templates.all, role: getattr(templates, role)}
    if group in templates.groups:
        given[f"groups.{group}"] = templates.groups[group]
    layers = [_read(template, f"{SETTING}.{name}") for name, template in given.items()]
    if role == "redis":
        spec = layers[0].get("spec") or {}
        layers[0]["spec"] = {field: spec[field] for field in SCHEDULING if field in spec}
    return layers


def merged(ours: dict[str, Any], layers: list[dict[str, Any]]) -> dict[str, Any]:
    theirs: dict[str, Any] = reduce(_merge, layers, {})
    main = ours["spec"]["containers"][0]
    for container in (theirs.get("spec") or {}).get("containers") or []:
        if container["name"] == main["name"]:
            _pair_requests_and_limits(container.get("resources") or {}, main["resources"])
    template: dict[str, Any] = _without_nulls(_merge(ours, theirs))
    containers = template.get("spec", {}).get("containers", [])
    if not containers or containers[0]["name"] != main["name"]:
        raise WarmpodError(f"{SETTING}: the container `{main['name']}` cannot be removed")
    for container in containers:
        if "image" not in container:
            raise WarmpodError(
                f"{SETTING}: the container `{container['name']}` has no image. Ours is named `{main['name']}`."
            )
    metadata = template.setdefault("metadata", {})
    metadata["labels"] = metadata.get("labels", {}) | ours["metadata"]["labels"]  # our other objects select by them
    return template


def _read(template: dict[str, Any], place: str) -> dict[str, Any]:
    for key in template:
        if key not in ("metadata", "spec"):
            raise WarmpodError(f"{place}: a pod template has `metadata` and `spec`. Put `{key}` under one of them.")
    layer: dict[str, Any] = typed(template, (place,))
    _check(layer, place)
    return layer


def _check(mapping: dict[str, Any], place: str) -> None:
    """Only the shapes that merging relies on. The API server checks the rest."""
    for field, value in mapping.items():
        where = f"{place}.{field}"
        if value is None:
            continue
        if field in MAPPINGS and not isinstance(value, dict):
            raise WarmpodError(f"{where} must be a mapping")
        if field in ADDED_LISTS and not isinstance(value, list):
            raise WarmpodError(f"{where} must be a list")
        if field in KEYED_LISTS and not _is_keyed_list(value, KEYED_LISTS[field]):
            raise WarmpodError(f"{where} must be a list whose items each have a `{KEYED_LISTS[field]}`")
        if field == "env":
            _check_no_secret(value, where)
        if field in ("metadata", "spec", "securityContext", "resources"):
            _check(value, where)
        if field in CONTAINER_LISTS:
            for container in value:
                _check(container, where)


def _is_keyed_list(items: Any, key: str) -> bool:
    if not isinstance(items, list):
        return False
    return all(isinstance(item, dict) and isinstance(item.get(key), str | int) for item in items)


def _check_no_secret(variables: list[dict[str, Any]], place: str) -> None:
    for variable in variables:
        if variable.get("value") and variable["name"].upper().endswith(SECRET_WORDS):
            raise WarmpodError(f"{place}: {variable['name']} would be written into the launch file: use `valueFrom`")


def _merge(ours: Any, theirs: Any, field: str = "") -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict) and field not in PROBES:
        return ours | {key: _merge(ours.get(key), value, key) for key, value in theirs.items()}
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return theirs
    if field in ADDED_LISTS:
        return ours + [item for item in theirs if item not in ours]
    if not (key := KEYED_LISTS.get(field)):
        return theirs
    items = {item[key]: item for item in ours}
    for item in theirs:
        items[item[key]] = _merge(items.get(item[key]), item) if field in CONTAINER_LISTS else item
    return list(items.values())


def _pair_requests_and_limits(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """An amount that is given on one side holds on both.

    A request above its limit would be refused only when the pod is made, long after `kubectl apply`.
    """
    for given, other in (("requests", "limits"), ("limits", "requests")):
        if theirs.setdefault(other, {}) is None:
            continue
        for resource, amount in (theirs.get(given) or {}).items():
            if amount is not None and resource in ours[other]:
                theirs[other].setdefault(resource, amount)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
