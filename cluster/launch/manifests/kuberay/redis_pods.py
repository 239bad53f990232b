"""The Redis servers that a fleet brings: one for the index, and one that lets a new head take over."""

from typing import Any
from urllib.parse import unquote, urlsplit

from cluster.config import credentials
from cluster.config.settings import Kubernetes, as_redis_url
from cluster.errors import WarmpodError
from cluster.launch.manifests.kuberay.merging import layers_of, merged
from cluster.launch.manifests.kuberay.objects import CONTAINER_SECURITY, POD_SECURITY, Objects

PORT = 6379
HEAD_PASSWORD = "WARMPOD_HEAD_REDIS_PASSWORD"
# Redis reads its config from its input, so the password is in no command line. redis-cli reads the same variable.
START_SCRIPT = r""": "${{REDISCLI_AUTH:?WARMPOD_SECRET is empty}}"
password=$(printf %s "$REDISCLI_AUTH" | sed 's/["\\]/\\&/g')
exec redis-server - <<END
requirepass "$password"
save ""
appendonly {append_only}
END
"""


def index_url(objects: Objects) -> str:
    return f"redis://:${{{credentials.CLUSTER_SECRET}}}@{objects.name}-redis:{PORT}"


def index_server(objects: Objects, settings: Kubernetes) -> list[dict[str, Any]]:
    """It keeps nothing on disk, since the pods refill it."""
    return _server(objects, settings, f"{objects.name}-redis", claim=None)


def head_server(objects: Objects, settings: Kubernetes) -> list[dict[str, Any]]:
    """Nothing refills this one, so without a disk its restart would end the Ray cluster."""
    name = _head_server_name(objects)
    return [objects.claim(name), *_server(objects, settings, name, claim=name)]


def fault_tolerance(objects: Objects, settings: Kubernetes) -> dict[str, Any]:
    """The fields that it adds to the Ray cluster."""
    setting = settings.head_fault_tolerance
    if setting is False:
        return {}
    if setting is True:
        setting = f"redis://:${{{credentials.CLUSTER_SECRET}}}@{_head_server_name(objects)}"
    return {"gcsFaultToleranceOptions": _options(objects, as_redis_url(setting))}


def _head_server_name(objects: Objects) -> str:
    return f"{objects.name}-head-redis"


def _options(objects: Objects, url: str) -> dict[str, Any]:
    """Ray takes only a host and a port as the address (_private/services.py)."""
    refusal = WarmpodError(
        "fleet.kubernetes.head_fault_tolerance must be true, false, or a URL such as redis://:${PASSWORD}@HOST:6379, "
        "with no database and no options"
    )
    try:
        parts = urlsplit(url)
        port = parts.port or PORT
    except ValueError as error:
        raise refusal from error
    if (
        parts.scheme not in ("redis", "rediss")
        or not parts.hostname
        or parts.query
        or parts.path not in ("", "/", "/0")
    ):
        raise refusal
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    options: dict[str, Any] = {"redisAddress": f"{parts.scheme}://{host}:{port}"}
    if parts.username:
        reference = credentials.REFERENCE.fullmatch(parts.username)
        options["redisUsername"] = (
            objects.from_secret(reference[1]) if reference else {"value": unquote(parts.username)}
        )
    if parts.password:
        reference = credentials.REFERENCE.fullmatch(parts.password)
        options["redisPassword"] = objects.from_secret(reference[1] if reference else HEAD_PASSWORD)
    return options


def _server(objects: Objects, settings: Kubernetes, name: str, claim: str | None) -> list[dict[str, Any]]:
    container = {
        "name": "redis",
        "image": settings.redis_image,
        "command": ["sh", "-c", START_SCRIPT.format(append_only="yes" if claim else "no")],
        "workingDir": "/data",
        "env": [{"name": "REDISCLI_AUTH", **objects.from_secret(credentials.CLUSTER_SECRET)}],
        "ports": [{"name": "redis", "containerPort": PORT}],
        # redis-cli exits with 0 after an error, such as the one while the data loads.
        "readinessProbe": {"exec": {"command": ["sh", "-c", "redis-cli ping | grep -q PONG"]}, "timeoutSeconds": 5},
        "livenessProbe": {"tcpSocket": {"port": "redis"}, "timeoutSeconds": 5, "failureThreshold": 6},
        "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"cpu": "2", "memory": "4Gi"}},
        "securityContext": CONTAINER_SECURITY | {"readOnlyRootFilesystem": True},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    volume: dict[str, Any] = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": POD_SECURITY,
        "containers": [container],
        "volumes": [{"name": "data", **volume}],
    }
    selector = {"app": name}
    template = {"metadata": {"labels": selector | objects.pod_labels("redis")}, "spec": spec}
    deployment = {
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": selector},
        "template": merged(template, layers_of(settings.pod_templates, "redis")),
    }
    return [
        objects.new("apps/v1", "Deployment", name, deployment),
        objects.new("v1", "Service", name, {"selector": selector, "ports": [{"name": "redis", "port": PORT}]}),
    ]
