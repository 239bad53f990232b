"""The volume that keeps `state_dir`, and so the usage, when the head's Kubernetes pod goes."""

from pathlib import PurePosixPath
from typing import Any

from cluster.errors import WarmpodError
from cluster.launch.manifests.kuberay.objects import HOME, Objects

# Under the home, Kubernetes would make the mount's parents for root, and `log_dir` is beside it.
STATE_DIR = "/var/lib/warmpod"


def claim_name(objects: Objects) -> str:
    return f"{objects.name}-state"


def beside_other_head(objects: Objects) -> dict[str, Any]:
    """A second cluster's head can mount the claim only on the first one's node. A lone head goes anywhere."""
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": objects.pod_labels("head")}}
    return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def check_mounted(state_dir: str, head_template: dict[str, Any]) -> None:
    folder = PurePosixPath(HOME + state_dir[1:] if state_dir.startswith("~") else state_dir)
    mounts = head_template["spec"]["containers"][0].get("volumeMounts", [])
    if not any(folder.is_relative_to(mount["mountPath"]) for mount in mounts):
        raise WarmpodError(
            f"state_dir: {state_dir} is on none of the head's volumes, so usage would be lost with that pod. "
            "Leave it out, or mount a volume there in fleet.kubernetes.pod_templates.head."
        )
