"""One test for each rule of KubeRay's operator that our files touch. An API server checks none of them.

They were read from KubeRay 1.5.1 and 1.7.0. Each names its function, under ray-operator/controllers/ray.
"""

import json
import re
import shlex

import pytest

from cluster.errors import WarmpodError
from tests.support.kuberay_files import EXAMPLES, rendered, rendered_example

LABEL = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
TOLERANT = "head_fault_tolerance: true"


@pytest.fixture(scope="module", params=EXAMPLES)
def file(request):
    return rendered_example(request.param)


def refused(cause):
    return pytest.raises(WarmpodError, match=re.escape(cause))


def with_head(spec, more=""):
    return rendered(kubernetes=f"{{pod_templates: {{head: {{spec: {spec}}}}}, {more}}}")


def with_head_variable(name, more=""):
    source = "{secretKeyRef: {name: other, key: key}}"
    return with_head(f"{{containers: [{{name: ray, env: [{{name: {name}, valueFrom: {source}}}]}}]}}", more)


def test_the_services_name_is_a_dns_label_of_at_most_47_characters():
    """ValidateRayServiceMetadata."""
    assert rendered("name: 9_Lives_").service["metadata"]["name"] == "warmpod-9-lives"
    assert len(rendered(f"name: {'a' * 39}").service["metadata"]["name"]) == 47
    with refused("KubeRay allows 47 characters"):
        rendered(f"name: {'a' * 40}")


def test_ray_is_the_first_container_of_each_group(file):
    """ValidateRayClusterSpec wants a container, and BuildPod starts Ray in the first."""
    assert {file.container(name)["name"] for name in file.groups} == {"ray"}
    assert with_head("{containers: [{name: logs, image: logs}]}").container("head")["name"] == "ray"
    with refused("`ray` cannot be removed"):
        with_head("{containers: null}")


def test_labels_are_in_each_groups_own_field_and_have_kubernetes_syntax(file):
    """validateRayGroupLabels."""
    for group in file.groups.values():
        assert "labels" not in group["rayStartParams"] and "warmpod/device" in group["labels"]
        for key, value in group["labels"].items():
            assert re.fullmatch(f"([a-z0-9.-]+/)?{LABEL}", key) and re.fullmatch(LABEL, value)


def test_resources_are_given_in_one_place_only(file):
    """validateRayGroupResources."""
    assert all("num-cpus" in group["rayStartParams"] and "resources" not in group for group in file.groups.values())


def test_the_shell_and_the_operator_read_the_same_resources(file):
    """convertParamMap writes the parameter into a command as it is, and getResourcesMap only trims its quotes."""
    for group in file.workers.values():
        parameter = group["rayStartParams"]["resources"]
        [word] = shlex.split(parameter)
        assert json.loads(word) == json.loads(parameter.strip("'\"` ")) != {}
    with refused("into a shell command"):
        rendered("""resources: {"a'b": 1}""")


def test_the_numbers_of_workers_are_in_order(file):
    """ValidateRayClusterSpec."""
    assert all(0 <= each["minReplicas"] <= each["replicas"] <= each["maxReplicas"] for each in file.workers.values())


@pytest.mark.parametrize("groups", ["[{name: a_b}, {name: A-b}]", "[{name: warmpod-routers}]", "[{name: headgroup}]"])
def test_no_two_groups_share_a_name(groups):
    """The operator finds a group's pods by its name, and its webhook refuses a repeated one."""
    with refused("two groups would be named"):
        rendered(f"pod_groups: {groups}")


def test_token_auth_comes_with_a_ray_of_at_least_2_52(file):
    """ValidateRayClusterSpec, and ValidateRayServiceSpec, which refuses Kubernetes's own tokens."""
    assert file.cluster["authOptions"] == {"mode": "token"}
    assert tuple(map(int, file.cluster["rayVersion"].split("."))) >= (2, 52, 0)


def test_the_autoscalers_version_is_chosen_once(file):
    """ValidateRayClusterSpec."""
    assert file.cluster["enableInTreeAutoscaling"] and file.cluster["autoscalerOptions"]["version"] == "v2"
    assert "RAY_enable_autoscaler_v2" not in file.variables("head")
    with refused("RAY_enable_autoscaler_v2"):
        with_head_variable("RAY_enable_autoscaler_v2")


def test_the_autoscalers_options_leave_its_command_alone_and_have_no_negative_time(file):
    """ValidateRayClusterSpec."""
    options = file.cluster["autoscalerOptions"]
    assert options["idleTimeoutSeconds"] >= 0
    assert "KUBERAY_GEN_AUTOSCALER_START_CMD" not in [variable["name"] for variable in options["env"]]


def test_no_container_takes_the_autoscalers_name():
    """DefaultHeadPodTemplate adds that container."""
    with refused("named `autoscaler`"):
        with_head("{containers: [{name: autoscaler, image: other}]}")


@pytest.mark.parametrize("role", ["head", "routers", "engines"])
def test_no_pod_restarts_in_place(role):
    """ValidateRayClusterSpec, with the second autoscaler."""
    templates = "{{pod_templates: {{{}: {{spec: {{restartPolicy: {}}}}}}}}}"
    rendered(kubernetes=templates.format(role, "Never"))
    with refused("no `restartPolicy` but Never"):
        rendered(kubernetes=templates.format(role, "Always"))


@pytest.mark.parametrize(
    ("variable", "more"),
    [("RAY_REDIS_ADDRESS", ""), ("RAY_REDIS_ADDRESS", TOLERANT), ("REDIS_USERNAME", ""), ("REDIS_PASSWORD", TOLERANT)],
)
def test_the_heads_redis_is_named_only_in_the_fault_tolerance_options(file, variable, more):
    """ValidateRayClusterSpec."""
    assert variable not in file.variables("head")
    with refused(f"KubeRay refuses {variable}"):
        with_head_variable(variable, more)


def test_fault_tolerance_uses_none_of_the_older_parameters_and_annotations(file):
    """ValidateRayClusterSpec."""
    assert not file.head["rayStartParams"].keys() & {"redis-password", "redis-username"}
    assert not [key for key in file.service["metadata"].get("annotations", {}) if key.startswith("ray.io/")]


def test_the_upgrade_is_of_a_kind_that_needs_no_gateway_and_is_set_on_the_service(file):
    """ValidateRayServiceSpec and ValidateRayClusterUpgradeOptions."""
    assert file.service["spec"]["upgradeStrategy"]["type"] in ("NewCluster", "None")
    assert "upgradeStrategy" not in file.cluster and "headService" not in file.head


def test_the_head_declares_the_ports_that_the_operator_looks_for(file):
    """getServicePorts, FetchHeadServiceURL and BuildServeService."""
    ports = {port["name"]: port["containerPort"] for port in file.container("head")["ports"]}
    assert ports == {"serve": 8000, "dashboard": 8265, "gcs-server": 6379}
    with refused("port named `dashboard`"):
        with_head("{containers: [{name: ray, ports: [{containerPort: 8265, name: other}]}]}")


def test_the_endpoint_cannot_take_a_port_of_rays():
    """setMissingRayStartParams gives 8080 to the metrics."""
    with refused("Ray has 8080 for its metrics"):
        rendered("port: 8080")


def test_the_label_by_which_the_heads_service_selects_is_left_to_the_operator(file):
    """labelPod lets a template override it, but BuildHeadServiceForRayService still selects by the default."""
    assert "app.kubernetes.io/name" not in file.templates["head"]["metadata"]["labels"]


def test_a_new_group_comes_after_all_that_were_there():
    """shouldUpdateCluster adds a group in place only then."""
    before = rendered("pod_groups: [{name: a}]").cluster
    after = rendered("pod_groups: [{name: a}, {name: b}]").cluster
    assert after["workerGroupSpecs"].pop()["groupName"] == "b" and after == before
