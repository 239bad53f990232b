"""Who reaches a fleet: the endpoint's Service, the network policies, and Prometheus."""

import ipaddress
from typing import Any

from pydantic import TypeAdapter

from cluster.config import credentials
from cluster.config.settings import Config, Kubernetes, Namespace
from cluster.errors import WarmpodError
from cluster.launch.manifests.kuberay.objects import CLUSTER_LABEL, EXTERNAL_LABEL, ROLE_LABEL, Objects
from cluster.launch.manifests.kuberay.ray_groups import DASHBOARD_PORT

OPERATOR_LABELS = {"app.kubernetes.io/component": "kuberay-operator"}  # in its Helm chart and its Kustomize files


def endpoint(objects: Objects, port: int) -> dict[str, Any]:
    """KubeRay's own Service would also pass requests through the engines' workers, and end them with those."""
    spec = {"selector": objects.pod_labels("routers"), "ports": [{"name": "http", "port": port}]}
    service = objects.new("v1", "Service", objects.name, spec)
    service["metadata"]["labels"][ROLE_LABEL] = "routers"
    return service


def policies(objects: Objects, settings: Kubernetes, port: int, has_external: bool) -> list[dict[str, Any]]:
    """They limit only what comes in, since models and stores can be anywhere."""

    def policy(name: str, labels: dict[str, str], rule: dict[str, Any]) -> dict[str, Any]:
        spec = {"podSelector": {"matchLabels": labels}, "policyTypes": ["Ingress"], "ingress": [rule]}
        return objects.new("networking.k8s.io/v1", "NetworkPolicy", f"{objects.name}-{name}", spec)

    fleet = {CLUSTER_LABEL: objects.name}
    members = [fleet, {EXTERNAL_LABEL: objects.name}] if has_external else [fleet]
    operator = {"namespaceSelector": _in(settings.operator_namespace), "podSelector": {"matchLabels": OPERATOR_LABELS}}
    from_clients: dict[str, Any] = {"ports": [{"port": port}]}
    if settings.clients:
        from_clients["from"] = [_client(client) for client in settings.clients]
    return [
        # The kernel chooses the numbers of a pod's ports.
        policy("within", fleet, {"from": [{"podSelector": {"matchLabels": labels}} for labels in members]}),
        policy("operator", objects.pod_labels("head"), {"from": [operator], "ports": [{"port": DASHBOARD_PORT}]}),
        policy("clients", objects.pod_labels("routers"), from_clients),
    ]


def check_no_host_network(cluster: dict[str, Any]) -> None:
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        if group["template"]["spec"].get("hostNetwork"):
            raise WarmpodError(
                "A pod with `hostNetwork` has its node's address, which the network policies would shut out: "
                "set fleet.kubernetes.network_policy to false"
            )


def service_monitor(objects: Objects, config: Config, needs_key: bool) -> dict[str, Any]:
    """Every router gives the whole cluster's figures, so a scrape of each would multiply the sums.

    All get the Service's address and the same labels, and Prometheus keeps one of several equal targets.
    """
    scrape: dict[str, Any] = {
        "port": "http",
        "path": "/metrics",
        "interval": "15s",
        "honorLabels": True,  # `pod` is warmpod's pod, and not the Kubernetes pod
        "relabelings": [
            {
                "action": "replace",
                "sourceLabels": ["__meta_kubernetes_namespace"],
                "targetLabel": "__address__",
                "replacement": f"{objects.name}.$1.svc:{config.port}",
            },
            {"action": "labeldrop", "regex": "pod|container|node"},
        ],
    }
    if needs_key:
        scrape["authorization"] = {"credentials": {"name": objects.name, "key": credentials.VIEW_KEY}}
    spec = {
        "jobLabel": "app.kubernetes.io/name",  # the shipped alerts look for the job `warmpod`
        "selector": {"matchLabels": objects.pod_labels("routers")},
        "endpoints": [scrape],
    }
    monitor = objects.new("monitoring.coreos.com/v1", "ServiceMonitor", objects.name, spec)
    if isinstance(labels := config.fleet.kubernetes.service_monitor, dict):
        monitor["metadata"]["labels"] |= labels
    return monitor


def _client(client: str) -> dict[str, Any]:
    try:
        if "." in client or ":" in client:
            return {"ipBlock": {"cidr": str(ipaddress.ip_network(client))}}
        return {"namespaceSelector": _in(TypeAdapter(Namespace).validate_python(client))}
    except ValueError as error:
        raise WarmpodError(
            f"fleet.kubernetes.clients: `{client}` is neither a namespace nor a range such as 192.0.2.0/24"
        ) from error


def _in(namespace: str | None) -> dict[str, Any]:
    return {"matchLabels": {"kubernetes.io/metadata.name": namespace}} if namespace else {}
