"""The names, labels and safe defaults that a fleet's Kubernetes objects share."""

import re
from dataclasses import dataclass
from typing import Any, Self

from cluster.config.settings import Config

CLUSTER_LABEL = "warmpod/cluster"
ROLE_LABEL = "warmpod/role"
GROUP_LABEL = "warmpod/group"
EXTERNAL_LABEL = "warmpod/external"  # on the servers of an external group, with the value of `CLUSTER_LABEL`
USER_ID = 1000  # every image in deploy/images has this user, and a group with the same id
HOME = "/home/warmpod"

# Together they meet the `restricted` level of the Pod Security Standards.
POD_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": USER_ID,
    "runAsGroup": USER_ID,
    "fsGroup": USER_ID,
    "fsGroupChangePolicy": "OnRootMismatch",  # or each pod would walk through all the weights on the volume claim
    "seccompProfile": {"type": "RuntimeDefault"},
}
CONTAINER_SECURITY = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def dns_label(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")


@dataclass(frozen=True)
class Objects:
    name: str  # of the RayService, the Secret and the endpoint; the other names start with it
    namespace: str | None

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(dns_label(f"warmpod-{config.name}"), config.fleet.kubernetes.namespace)

    def new(self, version: str, kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
        metadata: dict[str, Any] = {"name": name}
        if self.namespace:
            metadata["namespace"] = self.namespace
        metadata["labels"] = {"app.kubernetes.io/name": "warmpod", CLUSTER_LABEL: self.name}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}

    def claim(self, name: str) -> dict[str, Any]:
        """Any default storage class can give it."""
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "4Gi"}}}
        return self.new("v1", "PersistentVolumeClaim", name, spec)

    def pod_labels(self, role: str) -> dict[str, str]:
        """They leave `app.kubernetes.io/name` to KubeRay, whose Service for the head selects by it."""
        return {CLUSTER_LABEL: self.name, ROLE_LABEL: role}

    def from_secret(self, key: str) -> dict[str, Any]:
        return {"valueFrom": {"secretKeyRef": {"name": self.name, "key": key}}}
