"""Rules of KubeRay's operator that a config can break. It would accept the file, and then make no working cluster.

They are in ray-operator/controllers/ray: most in utils/validation.go, and the ports in common/service.go.
"""

from typing import Any

from cluster.errors import WarmpodError
from cluster.launch.manifests.kuberay.merging import SETTING

MAX_NAME_CHARS = 47  # of a RayService, in characters
HEAD_GROUP = "headgroup"  # Ray's autoscaler knows the head by this name
HEAD_PORT_NAMES = ("dashboard", "gcs-server", "serve")
HEAD_VARIABLES = {
    "RAY_REDIS_ADDRESS": "set `head_fault_tolerance` instead",
    "REDIS_USERNAME": "give it in the URL of `head_fault_tolerance` instead",
    "RAY_enable_autoscaler_v2": "the file already chooses that autoscaler",
}


def check(name: str, cluster: dict[str, Any]) -> None:
    if len(name) > MAX_NAME_CHARS:
        raise WarmpodError(f"name: KubeRay allows {MAX_NAME_CHARS} characters, and {name} has {len(name)}")
    names = [HEAD_GROUP, *(group["groupName"] for group in cluster["workerGroupSpecs"])]
    for each in names:
        if names.count(each) > 1:
            raise WarmpodError(f"On Kubernetes, two groups would be named `{each}`: rename one of the `pod_groups`")
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        if group["template"]["spec"].get("restartPolicy", "Never") != "Never":
            raise WarmpodError(f"{SETTING}: KubeRay's autoscaler allows no `restartPolicy` but Never")
    _check_head(cluster["headGroupSpec"]["template"]["spec"]["containers"], "gcsFaultToleranceOptions" in cluster)


def _check_head(containers: list[dict[str, Any]], fault_tolerant: bool) -> None:
    if any(container["name"] == "autoscaler" for container in containers):
        raise WarmpodError(f"{SETTING}: KubeRay adds a container of its own named `autoscaler` to the head")
    refused = dict(HEAD_VARIABLES)
    if fault_tolerant:
        refused["REDIS_PASSWORD"] = HEAD_VARIABLES["REDIS_USERNAME"]
    for variable in containers[0].get("env", []):
        if advice := refused.get(variable["name"]):
            raise WarmpodError(f"{SETTING}: KubeRay refuses {variable['name']} on the head: {advice}")
    declared = {port.get("name") for port in containers[0].get("ports", [])}
    for name in HEAD_PORT_NAMES:
        if name not in declared:
            raise WarmpodError(f"{SETTING}: KubeRay needs the head's port named `{name}`")
