"""A RayService, with one Kubernetes pod for each node of each of ours, and the objects around it."""

from typing import Any

from cluster.config.nodes import nodes_per_pod
from cluster.config.settings import MAX_ROUTERS, Config, Group
from cluster.errors import WarmpodError
from cluster.launch.manifests import common
from cluster.launch.manifests.kuberay import network, operator_rules, ray_groups, redis_pods, spares, state_volume
from cluster.launch.manifests.kuberay.objects import CLUSTER_LABEL, Objects
from cluster.launch.serve_file import serve_config


def render(config: Config) -> str:
    metrics_need_key = config.has_keys or not config.allow_no_key
    config, _ = common.for_a_fleet(config, nodes=MAX_ROUTERS)  # each gets a worker of its own
    _check(config)
    objects = Objects.of(config)
    settings = config.fleet.kubernetes
    config.fleet = config.fleet.model_copy(update={"hosts": []})  # or status would name them as idle

    others = [network.endpoint(objects, config.port)]
    if "state_dir" not in config.model_fields_set:
        config.state_dir = state_volume.STATE_DIR
    if config.state_dir == state_volume.STATE_DIR:
        others.append(objects.claim(state_volume.claim_name(objects)))
    if not config.redis:
        config.redis = redis_pods.index_url(objects)
        others += redis_pods.index_server(objects, settings)
    if settings.head_fault_tolerance is True:
        others += redis_pods.head_server(objects, settings)

    groups = spares.with_spare_pods(list(map(common.with_device, config.groups)), settings.devices)
    second_cluster = spares.second_cluster_fits(groups, settings.devices)
    service = _ray_service(objects, config, groups, second_cluster)
    others += ray_groups.disruption_budgets(objects, config.min_routers, groups)
    if settings.network_policy:
        others += network.policies(objects, settings, config.port, bool(config.external_groups))
    if settings.service_monitor is not False:
        others.append(network.service_monitor(objects, config, metrics_need_key))

    documents = [service, *others]
    secrets = list(dict.fromkeys([*common.needed_secrets(config), *_keys_read(documents, objects.name)]))
    return common.to_yaml(_instructions(objects, secrets, second_cluster), *documents)


def _check(config: Config) -> None:
    if config.pods_per_gpu > 1:
        raise WarmpodError("Kubernetes gives a pod whole devices: leave `pods_per_gpu` at 1")
    if config.host not in ("0.0.0.0", "::"):
        raise WarmpodError(f"host: Kubernetes gives each pod its own address, so not {config.host}: leave it out")
    if config.port in ray_groups.RAY_PORTS:
        raise WarmpodError(f"port: on KubeRay, Ray has {config.port} for {ray_groups.RAY_PORTS[config.port]}")
    names = [group.name for group in config.groups]
    for name in config.fleet.kubernetes.pod_templates.groups:
        if name not in names:
            raise WarmpodError(f"fleet.kubernetes.pod_templates.groups: `{name}` is none of {', '.join(names)}")


def _ray_service(objects: Objects, config: Config, groups: list[Group], second_cluster: bool) -> dict[str, Any]:
    # KubeRay adds a group to a running cluster only at the end of the list, so the routers come first.
    workers = [ray_groups.routers(objects, config)]
    placed = []
    for given in groups:
        group, declared = common.on_own_nodes(config, given)
        default_bytes = ray_groups.HOST_MEMORY_BYTES * nodes_per_pod(group.flags)
        group.host_memory = group.host_memory or default_bytes  # type: ignore[assignment]
        workers.append(ray_groups.engines(objects, config, group, declared))
        placed.append(group.model_copy(update={"image": None}))
    head = ray_groups.head(objects, config, second_cluster)
    cluster = {
        "rayVersion": common.ray_version(),
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": ray_groups.autoscaler(),
        **redis_pods.fault_tolerance(objects, config.fleet.kubernetes),
        "headGroupSpec": head,
        "workerGroupSpecs": workers,
    }
    applications = serve_config(
        config.with_groups(placed), config.router_limit, routers_resource=ray_groups.ROUTERS_RESOURCE
    )
    spec = {
        "upgradeStrategy": {"type": "NewCluster" if second_cluster else "None"},
        "excludeHeadPodFromServeSvc": True,
        "serveConfigV2": common.to_yaml([], applications),
        "rayClusterConfig": cluster,
    }
    state_volume.check_mounted(config.state_dir, head["template"])
    operator_rules.check(objects.name, cluster)
    if config.fleet.kubernetes.network_policy:
        network.check_no_host_network(cluster)
    return objects.new("ray.io/v1", "RayService", objects.name, spec)


def _keys_read(value: Any, secret: str) -> list[str]:
    """The keys of that Secret to which these objects refer."""
    if isinstance(value, dict):
        if value.get("name") == secret and "key" in value:
            return [value["key"]]
        value = list(value.values())
    return [key for item in value for key in _keys_read(item, secret)] if isinstance(value, list) else []


def _instructions(objects: Objects, secrets: list[str], second_cluster: bool) -> list[str]:
    """KubeRay leaves the numbers of workers out when it looks for a change (rayservice_controller.go)."""
    kubectl = f"kubectl -n {objects.namespace}" if objects.namespace else "kubectl"
    clusters = f"{kubectl} get raycluster -l {CLUSTER_LABEL}={objects.name} -o name"
    lines = [
        f"It needs KubeRay 1.5.1 or later, and a Secret named {objects.name} with: {', '.join(secrets)}",
        "Add HF_TOKEN to it for a gated model. Deploy this, and each later change, with: kubectl apply -f FILE",
        "KubeRay does not pass every change on to a running cluster, so after a later one also run:",
        f"  {kubectl} get rayservice {objects.name} -o jsonpath='spec: {{.spec.rayClusterConfig}}' |",
        f"    {kubectl} patch $({clusters}) --type merge --patch-file /dev/stdin",
    ]
    if not second_cluster:
        lines.append("Then delete the workers whose image, devices, memory or pod template changed, one at a time.")
    return lines
