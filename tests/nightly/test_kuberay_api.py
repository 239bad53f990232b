"""The rendered files on a real Kubernetes API server, with KubeRay's own CRDs. Its operator does not run."""

import json
from copy import deepcopy

import pytest

from tests.support.client import wait_for
from tests.support.kube_api import KUBERAY, PROMETHEUS_OPERATOR, START_S, kube_api, upstream_files
from tests.support.kuberay_files import as_pod, rendered, rendered_example
from tests.support.real import ROOT

pytestmark = pytest.mark.long

KUBERAY_CRDS = [f"ray-operator/config/crd/bases/ray.io_{kind}.yaml" for kind in ("rayservices", "rayclusters")]
SERVICE_MONITOR_CRD = "example/prometheus-operator-crd/monitoring.coreos.com_servicemonitors.yaml"
DRY_RUN = "--dry-run=server"
ALL_ELSE = """{head_fault_tolerance: 'rediss://ray:${GCS}@elsewhere', devices: {cpu: 9}, network_policy: false,
    pod_templates: {all: {spec: {hostNetwork: false, volumes: [{name: a, secret: {defaultMode: 0400}}]}}}}"""


@pytest.fixture(scope="module", params=["v1.5.1", "v1.7.0"])
def api(request, tmp_path_factory):
    definitions = upstream_files(KUBERAY, request.param, *KUBERAY_CRDS)
    with kube_api(tmp_path_factory.mktemp("kubernetes")) as api:
        api.install(definitions)
        api.kubectl("create", "namespace", "inference")
        yield api


def succeeds(done):
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def committed(name):
    return (ROOT / "deploy" / "rendered" / f"{name}.kuberay.yaml").read_text()


def as_cluster(file, name):
    """As the operator makes it from the RayService (constructRayClusterForRayService)."""
    metadata = file.service["metadata"] | {"name": name}
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": file.cluster}


def test_a_file_applies_whole_where_kuberay_is_the_only_addition(api):
    for text in (committed("mixed"), rendered("device: cpu\nrouters: 1\nport: 80", ALL_ELSE).text):
        assert succeeds(api.apply(text)).count(" created\n") == text.count("\nkind: ")
        succeeds(api.apply(text))


def test_the_file_with_a_service_monitor_applies_with_prometheus_operators_crd(api):
    api.install(upstream_files(PROMETHEUS_OPERATOR, "v0.93.0", SERVICE_MONITOR_CRD))
    assert succeeds(api.apply(committed("kubernetes"))).count(" created\n") == committed("kubernetes").count("\nkind: ")
    [scrape] = api.get("servicemonitor", "warmpod-chat", "--namespace=inference")["spec"]["endpoints"]
    assert scrape["honorLabels"]


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("enableInTreeAutoscaling:", "enableAutoscaling:", 'unknown field "spec.rayClusterConfig.enableAutoscaling"'),
        ("runAsUser: 1000", "runAsUser: '1000'", "must be of type integer"),
        ("mode: token", "mode: key", 'Unsupported value: "key"'),
        ("minAvailable:", "minimum:", 'unknown field "spec.minimum"'),
    ],
)
def test_a_broken_file_is_rejected(api, right, wrong, cause):
    done = api.apply(rendered("name: broken").text.replace(right, wrong), DRY_RUN)
    assert done.returncode != 0 and cause in done.stderr


def test_a_misspelt_field_in_the_operators_pod_template_is_rejected(api):
    done = api.apply(rendered("name: typo", "{pod_templates: {head: {spec: {nodeSelecter: {a: b}}}}}").text, DRY_RUN)
    assert done.returncode != 0 and "headGroupSpec.template.spec.nodeSelecter" in done.stderr


def pods_of(file):
    """With the autoscaler's container, which the operator adds to the head (DefaultHeadPodTemplate)."""
    pods = {name: as_pod(name, deepcopy(template)) for name, template in file.templates.items()}
    options = {key: file.cluster["autoscalerOptions"][key] for key in ("securityContext", "env")}
    pods["head"]["spec"]["containers"].append({"name": "autoscaler", "image": "ray", **options})
    return pods


def test_every_pod_is_valid_and_restricted_but_for_those_that_mount_ascends_driver(api):
    api.kubectl("create", "namespace", "restricted")
    api.kubectl("label", "namespace", "restricted", "pod-security.kubernetes.io/enforce=restricted")

    def create(pods, namespace):
        items = {"apiVersion": "v1", "kind": "List", "items": list(pods)}
        return api.apply(items, DRY_RUN, f"--namespace={namespace}")

    mixed = pods_of(rendered_example("mixed"))
    with_driver = [mixed.pop(name) for name in ("npu-910b", "npu-310p")]
    groups = "pod_groups: [{name: a, device: 910b}, {name: b, device: cpu}, {name: c, device: rocm}]\nport: 80"
    for pods in (
        mixed,
        pods_of(rendered_example("kubernetes")),
        pods_of(rendered(groups, "{mount_ascend_driver: no}")),
    ):
        assert succeeds(create(pods.values(), "restricted")).count(" created") == len(pods)
    succeeds(create(with_driver, "default"))
    refusals = create(with_driver, "restricted").stderr.splitlines()
    only_volumes = 'violates PodSecurity "restricted:latest": restricted volume types'
    assert len(refusals) == 2 and all(only_volumes in each and each.endswith('"hostPath")') for each in refusals)


def test_the_command_in_the_files_first_lines_brings_a_running_cluster_up_to_date(api):
    before, after = (
        rendered(f"name: grown\n{keys}", "{namespace: inference}") for keys in ("pods: 2", "pods: 5\nimage: newer")
    )
    for document in (before.text, as_cluster(before, "warmpod-grown-abcde"), after.text):
        succeeds(api.apply(document))
    command = "\n".join(line.removeprefix("#") for line in after.text.splitlines() if line.startswith("#   "))
    succeeds(api.run("bash", "-o", "pipefail", "-c", command))
    workers = api.get("raycluster", "warmpod-grown-abcde", "--namespace=inference")["spec"]["workerGroupSpecs"][1]
    assert (workers["maxReplicas"], workers["template"]["spec"]["containers"][0]["image"]) == (5, "newer")


def test_a_node_drain_takes_one_of_a_groups_pods_at_a_time(api):
    file = rendered("name: drained\npods: 3")
    for document in (file.text, as_cluster(file, "drained")):
        succeeds(api.apply(document))
    owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": "drained", "controller": True}
    owner["uid"] = api.get("raycluster", "drained")["metadata"]["uid"]
    ready = json.dumps({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})
    for name in "abc":
        pod = as_pod(name, file.templates["pod"])
        pod["metadata"]["ownerReferences"] = [owner]
        succeeds(api.apply(pod))
        api.kubectl("patch", "pod", name, "--subresource=status", f"--patch={ready}")
    alone = ["--controllers=disruption-controller", "--secure-port=0", "--leader-elect=false"]
    api.start("kube-controller-manager", "--kubeconfig=kubeconfig", *alone)
    wait_for(lambda: api.get("pdb", "warmpod-drained-pods-pod")["status"]["currentHealthy"] == 3, START_S, 1)

    def evict(name):
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        return api.run(
            "kubectl", "create", f"--raw=/api/v1/namespaces/default/pods/{name}/eviction", "-f-", text=eviction
        )

    succeeds(evict("a"))
    assert "would violate the pod's disruption budget" in evict("b").stderr
