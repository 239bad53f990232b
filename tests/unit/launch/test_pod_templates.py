"""The operator's own pod templates, merged into the KubeRay file."""

import json
import re
from collections import defaultdict
from importlib.resources import files

import kubernetes_validate
import pytest

from cluster.errors import WarmpodError
from cluster.launch.manifests.kuberay.field_types import typed
from tests.support.kuberay_files import as_pod, rendered, rendered_example

REDIS = "warmpod-default-redis"


def with_templates(templates):
    return rendered("pod_groups: [{name: a}, {name: b, instance_type: big}]", f"{{pod_templates: {templates}}}")


def with_container(fields):
    return with_templates(f"{{engines: {{spec: {{containers: [{{name: ray, {fields}}}]}}}}}}").container("a")


def test_the_example_passes_the_schemas_of_kubernetes():
    file = rendered_example("kubernetes")
    built_in = [each for each in file.documents if each["kind"] not in ("RayService", "ServiceMonitor")]
    one_of_each = {each["kind"]: each for each in (*built_in, as_pod("long", file.templates["long"]))}
    for document in one_of_each.values():
        kubernetes_validate.validate(document, "1.34", strict=True)


def test_each_template_reaches_its_own_pods_and_the_innermost_wins():
    def choose(name):
        return f"{{spec: {{nodeSelector: {{pool: {name}}}, tolerations: [{{key: {name}}}]}}}}"

    roles = ", ".join(f"{role}: {choose(role)}" for role in ("all", "routers", "redis", "engines"))
    file = with_templates(f"{{{roles}, groups: {{b: {choose('b')}}}}}")
    specs = {name: template["spec"] for name, template in file.templates.items()}
    pools = {name: spec["nodeSelector"]["pool"] for name, spec in specs.items()}
    assert pools == {"head": "all", "warmpod-routers": "routers", "a": "engines", "b": "b", REDIS: "redis"}
    assert [each["key"] for each in specs["b"]["tolerations"]] == ["all", "engines", "b"]
    assert specs["b"]["nodeSelector"]["node.kubernetes.io/instance-type"] == "big"


def test_redis_takes_the_pull_secrets_of_all_pods_but_not_their_containers_or_volumes():
    spec = "{imagePullSecrets: [{name: s}], containers: [{name: ray, tty: true}], volumes: [{name: v, emptyDir: {}}]}"
    redis = with_templates(f"{{all: {{spec: {spec}}}}}").templates[REDIS]["spec"]
    assert redis == with_templates("{}").templates[REDIS]["spec"] | {"imagePullSecrets": [{"name": "s"}]}


def test_an_rdma_device_a_mount_and_a_variable_join_ours():
    ours = with_container("")
    merged = with_container(
        "resources: {limits: {rdma/hca: 1}}, securityContext: {capabilities: {add: [IPC_LOCK]}}, "
        "volumeMounts: [{name: shm, mountPath: /scratch}], env: [{name: UCX_NET_DEVICES, value: 'mlx5_0:1'}]"
    )
    assert merged["resources"] == ours["resources"] | {"limits": ours["resources"]["limits"] | {"rdma/hca": "1"}}
    assert merged["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert merged["volumeMounts"] == [*ours["volumeMounts"], {"name": "shm", "mountPath": "/scratch"}]
    assert merged["env"] == [*ours["env"], {"name": "UCX_NET_DEVICES", "value": "mlx5_0:1"}]


def test_what_can_have_only_one_source_is_replaced_whole():
    volume = "{name: shm, hostPath: {path: /dev/shm}}"
    template = with_templates(f"{{all: {{spec: {{volumes: [{volume}]}}}}}}").templates["a"]
    shm, secrets = template["spec"]["volumes"]
    assert (shm, secrets["name"]) == ({"name": "shm", "hostPath": {"path": "/dev/shm"}}, "secrets")
    container = with_container("readinessProbe: {tcpSocket: {port: 8000}}, env: [{name: HOME, valueFrom: {}}]")
    assert container["readinessProbe"] == {"tcpSocket": {"port": 8000}}
    assert [each for each in container["env"] if each["name"] == "HOME"] == [{"name": "HOME", "valueFrom": {}}]


def test_the_user_and_groups_can_be_changed_or_left_to_the_cluster():
    changed = "{runAsUser: null, runAsGroup: 1001, supplementalGroups: [44, 109]}"
    file = with_templates(f"{{groups: {{a: {{spec: {{securityContext: {changed}}}}}}}}}")
    security, untouched = (file.templates[name]["spec"]["securityContext"] for name in "ab")
    assert untouched.pop("runAsUser") == 1000
    assert security == untouched | {"runAsGroup": 1001, "supplementalGroups": [44, 109]}


@pytest.mark.parametrize(
    ("resources", "requested", "limit"),
    [
        ("{requests: {memory: 99Gi}}", "99Gi", "99Gi"),
        ("{limits: {memory: 9Gi}}", "9Gi", "9Gi"),
        ("{requests: {memory: 9Gi}, limits: {memory: 99Gi}}", "9Gi", "99Gi"),
        ("{requests: {memory: 99Gi}, limits: {memory: null}}", "99Gi", None),
    ],
)
def test_a_request_never_ends_up_above_our_limit(resources, requested, limit):
    merged = with_container(f"resources: {resources}")["resources"]
    assert (merged["requests"]["memory"], merged["limits"].get("memory")) == (requested, limit)
    assert merged["limits"]["nvidia.com/gpu"] == "1"


def test_the_labels_by_which_we_select_cannot_be_changed():
    file = with_templates("{all: {metadata: {labels: {team: search, warmpod/role: other}}}}")
    assert file.selected({"team": "search"}) == list(file.templates) and file.selected({"warmpod/role": "other"}) == []


def test_values_get_the_types_that_kubernetes_wants():
    spec = "{hostIPC: true, nodeSelector: {priority: 1, tty: true}, volumes: [{name: 1, secret: {defaultMode: 0400}}]}"
    merged = with_templates(f"{{all: {{spec: {spec}}}}}").templates["a"]["spec"]
    assert merged["hostIPC"] is True and merged["nodeSelector"] == {"priority": "1", "tty": "true"}
    assert merged["volumes"][-1] == {"name": "1", "secret": {"defaultMode": 256}}


def test_every_field_of_a_pod_template_gets_a_type_that_its_schema_allows():
    schema = files("kubernetes_validate") / "kubernetes-json-schema/v1.37.0-local-strict/_definitions.json"
    definitions, allowed = json.loads(schema.read_text())["$defs"], defaultdict(set)

    def walk(node, path):
        node = node.get("items", node)
        node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        for field, child in node.get("properties", {}).items():
            walk(child, (*path, field))
        if isinstance(node.get("additionalProperties"), dict):
            walk(node["additionalProperties"], (*path, "priority"))  # a key of the operator's that is also a field
        for choice in node.get("oneOf", [node]):
            kinds = choice.get("type", [])
            allowed[path] |= {kinds} if isinstance(kinds, str) else set(kinds)

    walk(definitions["io.k8s.api.core.v1.PodTemplateSpec"], ("template",))
    samples = {"boolean": ("true", True), "integer": ("7", 7), "string": ("word", "word")}
    checked = [(path, samples[kind]) for path, kinds in allowed.items() for kind in kinds & samples.keys()]
    assert len(checked) > 500
    for path, (text, value) in checked:
        assert repr(typed(text, path)) == repr(value), path
    for path in (path for path, kinds in allowed.items() if kinds - {"null"} == {"string"}):
        assert typed("true", path) == "true", path
        assert typed("7", path) == "7", path


@pytest.mark.parametrize(
    ("templates", "cause"),
    [
        ("{all: {tolerations: []}}", "pod_templates.all: a pod template has `metadata` and `spec`"),
        ("{groups: {c: {}}}", "`c` is none of a, b"),
        ("{head: {spec: text}}", "pod_templates.head.spec must be a mapping"),
        ("{head: {spec: null}}", "`ray` cannot be removed"),
        ("{head: {spec: {tolerations: {key: a}}}}", "spec.tolerations must be a list"),
        ("{redis: {spec: {volumes: [text]}}}", "spec.volumes must be a list whose items each have a `name`"),
        ("{engines: {spec: {containers: [{name: vllm}]}}}", "`vllm` has no image. Ours is named `ray`"),
        ("{all: {spec: {hostIPC: maybe}}}", "spec.hostIPC must be true or false, not maybe"),
        ("{all: {spec: {securityContext: {runAsUser: me}}}}", "runAsUser must be a whole number, not me"),
        ("{all: {spec: {containers: [{name: ray, env: [{name: HF_TOKEN, value: a}]}]}}}", "HF_TOKEN would be written"),
        ("{all: {spec: {containers: [{name: ray, resources: {limits: [a]}}]}}}", "resources.limits must be a mapping"),
    ],
)
def test_a_mistake_is_named(templates, cause):
    with pytest.raises(WarmpodError, match=re.escape(cause)):
        with_templates(templates)
