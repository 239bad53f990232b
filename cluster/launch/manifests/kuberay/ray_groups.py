"""The Ray cluster's Kubernetes pods: the head, the routers' workers, and the workers of each group of engines."""

import json
import re
from math import ceil
from typing import Any

from cluster.config import ascend, credentials
from cluster.config.devices import DEVICE_LABEL, GIB, device_of, devices_per_node
from cluster.config.nodes import nodes_per_pod
from cluster.config.settings import Config, Group
from cluster.errors import WarmpodError
from cluster.launch.manifests.common import pods_secrets
from cluster.launch.manifests.kuberay import state_volume
from cluster.launch.manifests.kuberay.merging import layers_of, merged
from cluster.launch.manifests.kuberay.objects import (
    CONTAINER_SECURITY,
    GROUP_LABEL,
    HOME,
    POD_SECURITY,
    Objects,
    dns_label,
)
from cluster.launch.manifests.kuberay.spares import max_workers, min_workers
from cluster.launch.ray_cluster import FLEET_ENVIRONMENT, NO_REPORTS, OBJECT_STORE_BYTES, WITHOUT_HEAD
from cluster.launch.serve_file import READY_FILE_VARIABLE

HOST_MEMORY_BYTES = 16 * GIB  # a default share of the node would not know of the node's other Kubernetes pods
RANK_BYTES = 8 * GIB
RANK_CORES = 4
GRACE_S = 330  # a drain, and a little more
IDLE_S = 300  # for this long a worker outlives its pod, and keeps the pod's log
GCS_PORT = 6379
DASHBOARD_PORT = 8265
RAY_PORTS = {
    GCS_PORT: "its head",
    8080: "its metrics",
    DASHBOARD_PORT: "its dashboard",
    8404: "HAProxy's statistics",
    9101: "HAProxy's metrics",
    10001: "its client server",
    52365: "its agent",
}
ROUTERS_GROUP = "warmpod-routers"
ROUTERS_RESOURCE = "warmpod.routers"  # no group's name has a dot
ROUTER_WORKER_SLOTS = 3  # its router, that router's successor, and the store's evictor
SECRETS_FOLDER = "/etc/warmpod/secrets"
READY_FILE = "/dev/shm/warmpod-ready"
PROXY_HEALTH = "/-/healthz"


def head(objects: Objects, config: Config, second_cluster: bool) -> dict[str, Any]:
    resources = _resources(cores=2, memory_bytes=8 * GIB, max_memory_bytes=8 * GIB)
    template = _template(objects, config, "head", _head_image(config), resources)
    # KubeRay opens only the ports that are declared, and deploys the applications through the dashboard's.
    ports = {"dashboard": DASHBOARD_PORT, "gcs-server": GCS_PORT}
    _container(template)["ports"] += [{"name": name, "containerPort": port} for name, port in ports.items()]
    if config.state_dir == state_volume.STATE_DIR:
        volume = {"name": "state", "persistentVolumeClaim": {"claimName": state_volume.claim_name(objects)}}
        _mount(template, volume, config.state_dir)
        if second_cluster:
            template["spec"]["affinity"] = state_volume.beside_other_head(objects)
    if not config.fleet.kubernetes.head_fault_tolerance:
        template["metadata"]["annotations"] = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    return {
        "labels": {DEVICE_LABEL: "cpu"},
        "rayStartParams": _start_parameters(cores=0),
        "template": merged(template, layers_of(config.fleet.kubernetes.pod_templates, "head")),
    }


def autoscaler() -> dict[str, Any]:
    """KubeRay adds its container to the head, with limits but with no security context."""
    return {
        "version": "v2",
        "idleTimeoutSeconds": IDLE_S,
        "securityContext": CONTAINER_SECURITY,
        "env": _variables(NO_REPORTS),
    }


def routers(objects: Objects, config: Config) -> dict[str, Any]:
    resources = _resources(cores=2, memory_bytes=4 * GIB, max_memory_bytes=8 * GIB)
    template = _worker_template(objects, config, "routers", _head_image(config), resources)
    # KubeRay's own probe also asks Ray's agent, and gives up at once. Routers can serve without the head.
    _container(template)["readinessProbe"] = _probe({"httpGet": {"path": PROXY_HEALTH, "port": config.port}})
    template["spec"]["topologySpreadConstraints"] = [
        {
            "topologyKey": "kubernetes.io/hostname",
            "maxSkew": 1,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": objects.pod_labels("routers")},
        }
    ]
    return {
        "groupName": ROUTERS_GROUP,
        "replicas": config.min_routers,
        "minReplicas": config.min_routers,
        "maxReplicas": config.router_limit,
        "labels": {DEVICE_LABEL: "cpu"},
        "rayStartParams": _start_parameters(cores=0, resources={ROUTERS_RESOURCE: ROUTER_WORKER_SLOTS}),
        "template": merged(template, layers_of(config.fleet.kubernetes.pod_templates, "routers")),
    }


def engines(objects: Objects, config: Config, group: Group, declared: dict[str, int]) -> dict[str, Any]:
    """`declared` holds the Ray resources that tie the group's pods to these workers.

    A pod across nodes takes any free workers, so `numOfHosts` stays 1. KubeRay deletes the hosts of a replica together
    (raycluster_controller.go), and giving back an idle worker would then end a pod that runs on another of them.
    """
    device = device_of(group)
    ranks = devices_per_node(group.flags)
    ray_resources = {name: ceil(amount) for name, amount in group.resources.items()} | declared
    if device.resource == "NPU":
        ray_resources["NPU"] = ranks
    start = _start_parameters(RANK_CORES * ranks, ray_resources)
    if device.resource == "GPU":
        start["num-gpus"] = str(ranks)
    layers = layers_of(config.fleet.kubernetes.pod_templates, "engines", group.name)
    return {
        "groupName": dns_label(group.name),
        "replicas": min_workers(group),
        "minReplicas": min_workers(group),
        "maxReplicas": max_workers(group),
        "labels": {DEVICE_LABEL: group.device},
        "rayStartParams": start,
        "template": merged(_engine_template(objects, config, group), layers),
    }


def disruption_budgets(objects: Objects, num_routers: int, groups: list[Group]) -> list[dict[str, Any]]:
    """Each lets one pod go at a time. `maxUnavailable` would need an owner with a scale, unlike a RayCluster."""

    def budget(name: str, labels: dict[str, str], min_pods: int) -> dict[str, Any]:
        spec = {
            "minAvailable": min_pods - 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": {"matchLabels": labels},
        }
        return objects.new("policy/v1", "PodDisruptionBudget", f"{objects.name}-{name}", spec)

    return [
        budget("routers", objects.pod_labels("routers"), num_routers),
        *(budget(f"pods-{dns_label(each.name)}", _group_labels(objects, each), min_workers(each)) for each in groups),
    ]


def _engine_template(objects: Objects, config: Config, group: Group) -> dict[str, Any]:
    device = device_of(group)
    ranks = devices_per_node(group.flags)
    pool_bytes = 0 if config.tier == "off" else (group.host_memory or 0) // nodes_per_pod(group.flags)
    # Compiling kernels at start takes more than serving does.
    resources = _resources(RANK_CORES * ranks, pool_bytes + ranks * RANK_BYTES, pool_bytes + 2 * ranks * RANK_BYTES)
    if device.kubernetes_resource:
        resources["limits"][device.kubernetes_resource] = str(ranks)
    template = _worker_template(objects, config, "engines", _image_of(group), resources)
    template["metadata"]["labels"] = _group_labels(objects, group)
    container = _container(template)

    # KubeRay's own probe passes once the node's proxy answers. A disruption budget must also wait for the model.
    proxy_answers = f"wget --no-proxy --tries 1 -T 4 -q -O /dev/null http://localhost:{config.port}{PROXY_HEALTH}"
    pod_serves = f'find "${READY_FILE_VARIABLE}" -mmin -1 | grep -q .'
    # Serve starts no proxy on a pod's further nodes.
    is_ready = pod_serves if nodes_per_pod(group.flags) > 1 else f"{pod_serves} && {proxy_answers}"
    container["readinessProbe"] = _probe({"exec": {"command": ["bash", "-c", is_ready]}})
    container["env"] += _variables({READY_FILE_VARIABLE: READY_FILE})

    if group.device == "cpu":
        # A container sees all of its node's cores, and an engine would start a thread for each.
        container["env"] += _variables({"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(RANK_CORES)})
    if device.resource == "NPU" and config.fleet.kubernetes.mount_ascend_driver:
        for place, path in enumerate(ascend.DRIVER_PATHS):
            _mount(template, {"name": f"driver-{place}", "hostPath": {"path": path}}, path, readOnly=True)
    if group.instance_type:
        template["spec"]["nodeSelector"] = {"node.kubernetes.io/instance-type": group.instance_type}
    return template


def _worker_template(
    objects: Objects, config: Config, role: str, image: str, resources: dict[str, Any]
) -> dict[str, Any]:
    template = _template(objects, config, role, image, resources)
    template["spec"] |= {"terminationGracePeriodSeconds": GRACE_S, "automountServiceAccountToken": False}
    # On SIGTERM, Ray gives a node's replicas only 30 s by default (_private/node.py).
    drain = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(GRACE_S - 10)}
    _container(template)["env"] += _variables(WITHOUT_HEAD | drain)
    return template


def _image_of(group: Group) -> str:
    return group.image or f"warmpod:{group.device or 'cuda'}"


def _head_image(config: Config) -> str:
    """Routers should have the pods' vLLM. Only Ascend's images cannot run on a node without their device."""
    if config.fleet.head_image:
        return config.fleet.head_image
    if config.groups and all(group.device in ("910b", "310p") for group in config.groups):
        return "warmpod:cpu-vllm-0.30"
    images = set(map(_image_of, config.groups))
    return images.pop() if len(images) == 1 else "warmpod:cpu"


def _template(objects: Objects, config: Config, role: str, image: str, resources: dict[str, Any]) -> dict[str, Any]:
    # A head that has lost its own GCS must end soon, so that KubeRay starts another.
    environment = {name: value for name, value in FLEET_ENVIRONMENT.items() if name not in WITHOUT_HEAD}
    container = {
        "name": "ray",
        "image": image,
        "ports": [{"name": "serve", "containerPort": config.port}],
        "env": _variables(environment | {"HOME": HOME, credentials.FOLDER_VARIABLE: SECRETS_FOLDER}),
        "resources": resources,
        "securityContext": CONTAINER_SECURITY,
        "volumeMounts": [],
    }
    spec: dict[str, Any] = {
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "securityContext": dict(POD_SECURITY),
        "containers": [container],
        "volumes": [],
    }
    if config.port < 1024:
        spec["securityContext"]["sysctls"] = [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]
    template = {"metadata": {"labels": objects.pod_labels(role)}, "spec": spec}
    # With no limit of its own, /dev/shm is as large as the pod's memory.
    _mount(template, {"name": "shm", "emptyDir": {"medium": "Memory"}}, "/dev/shm")
    secret: dict[str, Any] = {"secretName": objects.name}
    if role == "engines":
        secret["items"] = [{"key": name, "path": name} for name in pods_secrets(config)]
        secret["optional"] = True  # or the Secret would have to hold HF_TOKEN
    else:
        _container(template)["envFrom"] = [{"secretRef": {"name": objects.name}}]
    # Kubernetes keeps these files current, as it does not a container's variables, so `warmpod reload` finds new keys.
    _mount(template, {"name": "secrets", "secret": secret}, SECRETS_FOLDER, readOnly=True)
    if claim := config.fleet.volume_claim:
        _mount(template, {"name": "data", "persistentVolumeClaim": {"claimName": claim}}, "/data")
        _container(template)["env"] += _variables(
            {"HF_HOME": "/data/huggingface", "WARMPOD_CACHE_DIR": "/data/warmpod"}
        )
    return template


def _start_parameters(cores: int, resources: dict[str, int] | None = None) -> dict[str, str]:
    parameters = {"num-cpus": str(cores), "object-store-memory": str(OBJECT_STORE_BYTES)}
    for name in resources or ():
        if not re.fullmatch(r"[\w./:-]+", name):
            raise WarmpodError(f"resources: KubeRay would put `{name}` into a shell command. Use letters and digits.")
    if resources:
        # A group's own `resources` field would not do: KubeRay counts each name there that ends in "gpu" as GPUs.
        parameters["resources"] = f"'{json.dumps(resources)}'"
    return parameters


def _resources(cores: int, memory_bytes: int, max_memory_bytes: int) -> dict[str, Any]:
    return {
        "requests": {"cpu": str(cores), "memory": f"{memory_bytes >> 20}Mi"},
        "limits": {"cpu": str(2 * cores), "memory": f"{max_memory_bytes >> 20}Mi"},
    }


def _probe(action: dict[str, Any]) -> dict[str, Any]:
    return action | {"periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": 2}


def _group_labels(objects: Objects, group: Group) -> dict[str, str]:
    return objects.pod_labels("engines") | {GROUP_LABEL: dns_label(group.name)}


def _container(template: dict[str, Any]) -> Any:
    return template["spec"]["containers"][0]


def _variables(environment: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in environment.items()]


def _mount(template: dict[str, Any], volume: dict[str, Any], path: str, **options: bool) -> None:
    template["spec"]["volumes"].append(volume)
    _container(template)["volumeMounts"].append({"name": volume["name"], "mountPath": path, **options})
