"""What the KubeRay file gives a fleet. test_kuberay_api.py applies it to a real API server."""

import os
import re
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest
import yaml
from redis import AuthenticationError, Redis

from cluster.config.config_file import load_config
from cluster.errors import WarmpodError
from cluster.launch.manifests import ray_up, serve
from cluster.launch.processes import free_port
from cluster.launch.redis_server import ensure_redis
from tests.support.client import wait_for
from tests.support.kuberay_files import EXAMPLES, Rendered, check_serve_config, rendered, rendered_example
from tests.support.programs import program
from tests.support.real import ROOT

ROUTERS = "warmpod-routers"
TWO_GROUPS = "pod_groups: [{name: a, pods: 2, vllm_flags: -tp 2}, {name: b, pods: 1, max_pods: 2}]"  # 6 GPUs at most


@pytest.fixture(scope="module", params=EXAMPLES)
def file(request):
    return rendered_example(request.param)


def node_types(file):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    cluster = {"metadata": {"name": "cluster", "namespace": "default"}, "spec": file.cluster}
    return _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]


def test_the_applications_pass_serves_schema_and_build(file, monkeypatch):
    check_serve_config(file.service["spec"]["serveConfigV2"], monkeypatch)


def test_rays_autoscaler_sees_each_groups_devices_label_and_bounds():
    types = node_types(rendered_example("mixed"))
    assert (types["npu-310p"]["resources"]["NPU"], types["gpu"]["resources"]["GPU"]) == (2, 2)
    assert types["npu-310p"]["labels"] == {"warmpod/device": "310p"}
    assert (types["gpu"]["min_workers"], types["gpu"]["max_workers"]) == (2, 3)


def test_each_deployment_fits_the_workers_of_its_own_group_and_no_others(monkeypatch):
    from actors.app import build

    for variable in ("WARMPOD_SECRET", "WARMPOD_API_KEY"):
        monkeypatch.setenv(variable, "secret")
    groups = "[{name: routers, device: cpu}, {name: gpu, resources: {fast: 0.5}}, {name: npu, device: 910b}]"
    file = rendered(f"tier: redis://store\npod_groups: {groups}")
    options = {name: each.get("ray_actor_options") for name, each in file.deployments.items()}
    for application in file.applications[1:]:
        pods = build(application["args"])._bound_deployment
        options[pods.name] = pods.ray_actor_options

    def fits(wanted, node):
        amounts = wanted["resources"] | {"GPU": wanted.get("num_gpus", 0)}
        return all(node["resources"].get(name, 0) >= amount for name, amount in amounts.items())

    types = node_types(file)
    places = {name: [group for group in types if fits(wanted, types[group])] for name, wanted in options.items()}
    pods = {f"pods-{name}": [name] for name in ("routers", "gpu", "npu")}
    assert places == {"router": [ROUTERS], "evictor": [ROUTERS]} | pods


def test_each_router_has_a_worker_and_only_those_are_behind_the_endpoint():
    file = rendered("routers: 5\nport: 9000")
    assert (file.workers[ROUTERS]["maxReplicas"], file.deployments["router"]["max_replicas_per_node"]) == (5, 1)
    assert file.deployments["router"]["max_surge_percent"] == 0
    endpoint = file.of_kind("Service")[0]["spec"]
    assert file.selected(endpoint["selector"]) == [ROUTERS] and endpoint["ports"][0]["port"] == 9000


def test_a_single_routers_successor_fits_beside_it_and_the_evictor():
    file = rendered("routers: 1\ntier: redis://store")
    assert "max_replicas_per_node" not in file.deployments["router"]
    [(resource, router)] = file.deployments["router"]["ray_actor_options"]["resources"].items()
    evictor = file.deployments["evictor"]["ray_actor_options"]["resources"][resource]
    assert node_types(file)[ROUTERS]["resources"][resource] >= 2 * router + evictor


@pytest.mark.parametrize(
    ("devices", "spare_pods", "upgrade"),
    [
        ("{}", [0, 0], "None"),
        ("{cuda: 6}", [0, 0], "None"),
        ("{cuda: 7}", [0, 1], "None"),
        ("{cuda: 8}", [1, 0], "None"),
        ("{cuda: 10}", [1, 1], "None"),
        ("{cuda: 11}", [1, 1], "NewCluster"),
        ("{910b: 99}", [0, 0], "None"),
    ],
)
def test_a_rollout_asks_for_no_more_devices_than_the_fleet_has(devices, spare_pods, upgrade):
    file = rendered(TWO_GROUPS, f"{{devices: {devices}}}")
    assert [file.deployments[f"pods-{name}"]["max_surge_percent"] for name in "ab"] == spare_pods
    assert [file.workers[name]["maxReplicas"] - 2 for name in "ab"] == spare_pods
    assert file.service["spec"]["upgradeStrategy"] == {"type": upgrade}


def test_a_spare_pod_can_be_asked_for_or_declined():
    assert rendered("spare_pod: true").workers["pod"]["maxReplicas"] == 2
    assert rendered("spare_pod: false", "{devices: {cuda: 9}}").workers["pod"]["maxReplicas"] == 1


def test_everything_is_in_the_namespace_if_one_is_given():
    assert {each["metadata"]["namespace"] for each in rendered_example("kubernetes").documents} == {"inference"}
    assert not any("namespace" in each["metadata"] for each in rendered().documents)


def test_no_container_runs_as_root_or_without_limits(file):
    for name, template in file.templates.items():
        assert template["spec"]["securityContext"]["runAsUser"] == 1000
        assert file.container(name)["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert all(amounts.keys() >= {"cpu", "memory"} for amounts in file.container(name)["resources"].values())
        assert file.container(name)["resources"].keys() == {"requests", "limits"}
        # The head's autoscaler is the only one that calls the API server.
        assert template["spec"].get("automountServiceAccountToken", True) == (name == "head")


def test_a_user_who_is_not_root_can_listen_on_a_low_port():
    [sysctl] = rendered("port: 80").templates[ROUTERS]["spec"]["securityContext"]["sysctls"]
    assert sysctl["name"] == "net.ipv4.ip_unprivileged_port_start" and int(sysctl["value"]) <= 80


def test_each_group_may_lose_one_pod_at_a_time():
    file = rendered(TWO_GROUPS)
    budgets = [each["spec"] for each in file.of_kind("PodDisruptionBudget")]
    kept = {tuple(file.selected(each["selector"]["matchLabels"])): each["minAvailable"] for each in budgets}
    assert kept == {(ROUTERS,): 1, ("a",): 1, ("b",): 0}


def test_an_evicted_worker_has_time_to_drain():
    from actors.pod_actor import DRAIN_S

    file = rendered()
    for name in file.workers:
        ray_waits_s = int(file.variables(name)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert DRAIN_S + 10 < ray_waits_s < file.templates[name]["spec"]["terminationGracePeriodSeconds"]


async def test_a_worker_is_ready_only_while_its_pod_serves_and_its_proxy_answers(tmp_path, monkeypatch):
    from actors.pod_actor import PodActor

    class Proxy(BaseHTTPRequestHandler):
        status = 200

        def do_GET(self):
            self.send_response(self.status if self.path == "/-/healthz" else 404)
            self.end_headers()

    async def unreachable():
        raise TimeoutError

    program("wget")
    pod, ready_file = object.__new__(PodActor), tmp_path / "ready"
    monkeypatch.delattr("actors.pod_actor.PodActor.__del__")  # only Serve awaits it
    pod._process = SimpleNamespace(ended=None, gauges=unreachable)
    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        file = rendered(f"port: {proxy.server_port}")
        assert "WARMPOD_READY_FILE" in file.variables("pod")
        monkeypatch.setenv("WARMPOD_READY_FILE", str(ready_file))

        def is_ready():
            return subprocess.run(file.container("pod")["readinessProbe"]["exec"]["command"]).returncode == 0

        assert not is_ready()
        await pod.check_health()
        assert is_ready()
        Proxy.status = 503
        assert not is_ready()
        Proxy.status, pod._process.ended = 200, "The engine died."
        os.utime(ready_file, (0, 0))
        with pytest.raises(RuntimeError):
            await pod.check_health()
        assert not is_ready()
        proxy.shutdown()


def test_weights_and_their_digests_are_kept_on_the_volume_claim():
    variables = rendered_example("mixed").variables("gpu")
    assert (variables["HF_HOME"], variables["WARMPOD_CACHE_DIR"]) == ("/data/huggingface", "/data/warmpod")
    assert "WARMPOD_CACHE_DIR" not in rendered().variables("pod")


def test_a_cpu_pod_starts_no_more_threads_than_it_has_cores(monkeypatch):
    from cluster.config.devices import profile

    file = rendered("device: cpu")
    for name, value in file.variables("pod").items():
        monkeypatch.setenv(name, value)
    [group] = load_config(None, {"model": "m", "device": "cpu"}).groups
    environment = os.environ | profile(group).environment
    assert environment["OMP_NUM_THREADS"] == file.container("pod")["resources"]["requests"]["cpu"]


def test_ascends_driver_is_mounted_to_read_unless_the_runtime_brings_it():
    def driver_mounts(kubernetes):
        mounts = rendered("device: 910b", kubernetes).container("pod")["volumeMounts"]
        return [mount["readOnly"] for mount in mounts if mount["mountPath"] != "/dev/shm"]

    with_driver, secrets_alone = driver_mounts("{}"), driver_mounts("{mount_ascend_driver: false}")
    assert set(with_driver) == {True} and len(with_driver) > 1 and secrets_alone == [True]


def admitted(file, name):
    """Each source that may reach a pod of that template, with its ports."""
    policies = [each["spec"] for each in file.of_kind("NetworkPolicy")]
    rules = [each["ingress"][0] for each in policies if name in file.selected(each["podSelector"]["matchLabels"])]
    return [(source, rule.get("ports")) for rule in rules for source in rule.get("from", ["anyone"])]


def test_from_outside_the_fleet_only_the_endpoint_and_the_operators_way_in_are_open():
    file = rendered(kubernetes="{head_fault_tolerance: true}")
    labels = {"warmpod/cluster": "warmpod-default"}
    assert file.selected(labels) == list(file.templates)
    within = ({"podSelector": {"matchLabels": labels}}, None)
    operator = {
        "namespaceSelector": {},
        "podSelector": {"matchLabels": {"app.kubernetes.io/component": "kuberay-operator"}},
    }
    more = {"head": [(operator, [{"port": 8265}])], ROUTERS: [("anyone", [{"port": 8000}])]}
    for name in file.templates:
        assert admitted(file, name) == [within, *more.get(name, [])]
    assert rendered(kubernetes="{network_policy: false}").of_kind("NetworkPolicy") == []


def test_clients_and_the_operator_can_be_limited_to_namespaces_and_ranges():
    file = rendered(kubernetes="{clients: [apps, 192.0.2.0/24], operator_namespace: ray}")
    apps, ray = ({"matchLabels": {"kubernetes.io/metadata.name": name}} for name in ("apps", "ray"))
    sources = [source for source, _ in admitted(file, ROUTERS)[1:]]
    assert sources == [{"namespaceSelector": apps}, {"ipBlock": {"cidr": "192.0.2.0/24"}}]
    assert admitted(file, "head")[1][0]["namespaceSelector"] == ray


def test_a_service_monitor_comes_only_on_request_and_keeps_our_pod_label():
    assert rendered().of_kind("ServiceMonitor") == []
    file = rendered(kubernetes="{service_monitor: {release: mine}}")
    [monitor] = file.of_kind("ServiceMonitor")
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    [service] = [each for each in file.of_kind("Service") if wanted <= each["metadata"]["labels"].items()]
    [scrape] = monitor["spec"]["endpoints"]
    assert scrape["honorLabels"] and scrape["port"] == service["spec"]["ports"][0]["name"]
    assert scrape["authorization"]["credentials"] == {"name": "warmpod-default", "key": "WARMPOD_VIEW_KEY"}
    assert service["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "warmpod"
    assert monitor["metadata"]["labels"]["release"] == "mine"


@pytest.mark.parametrize(("keys", "needed"), [("", False), ("admin_key: key", True)])
def test_an_open_endpoint_is_scraped_without_a_key(keys, needed):
    file = rendered(f"allow_no_key: true\n{keys}", "{service_monitor: true}")
    assert ("authorization" in file.of_kind("ServiceMonitor")[0]["spec"]["endpoints"][0]) == needed
    assert ("WARMPOD_VIEW_KEY" in file.text.splitlines()[0]) == needed


def test_the_heads_fault_tolerance_is_one_setting():
    assert "gcsFaultToleranceOptions" not in rendered().cluster
    file = rendered(kubernetes="{head_fault_tolerance: true, redis_image: mine}")
    options = file.cluster["gcsFaultToleranceOptions"]
    name = re.fullmatch("redis://(.*):6379", options["redisAddress"])[1]
    [service] = [each for each in file.of_kind("Service") if each["metadata"]["name"] == name]
    assert file.selected(service["spec"]["selector"]) == [name] and file.container(name)["image"] == "mine"
    assert options["redisPassword"]["valueFrom"] == file.variables(name)["REDISCLI_AUTH"]
    [_, claim], [volume] = file.of_kind("PersistentVolumeClaim"), file.templates[name]["spec"]["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    waits = {name: "RAY_gcs_rpc_server_reconnect_timeout_s" in file.variables(name) for name in file.groups}
    assert waits == {"head": False, ROUTERS: True, "pod": True}


@pytest.mark.parametrize(("password", "key"), [("s3cret", "WARMPOD_HEAD_REDIS_PASSWORD"), ("${GCS}", "GCS")])
def test_the_head_can_use_a_redis_of_the_operators_whose_password_stays_in_the_secret(password, key):
    file = rendered(kubernetes=f"{{head_fault_tolerance: 'valkeys://ray:{password}@elsewhere'}}")
    assert file.cluster["gcsFaultToleranceOptions"] == {
        "redisAddress": "rediss://elsewhere:6379",
        "redisUsername": {"value": "ray"},
        "redisPassword": {"valueFrom": {"secretKeyRef": {"name": "warmpod-default", "key": key}}},
    }
    assert "s3cret" not in file.text and file.text.splitlines()[0].endswith(f", {key}")
    assert len(file.of_kind("Deployment")) == 1


def test_the_index_can_be_a_valkey_server_elsewhere():
    file = rendered("redis: valkeys://:s3cret@elsewhere")
    assert file.of_kind("Deployment") == []
    assert {each["args"]["redis"] for each in file.applications} == {"rediss://:${WARMPOD_REDIS_PASSWORD}@elsewhere"}


@pytest.mark.parametrize(("name", "on_disk"), [("warmpod-default-redis", "no"), ("warmpod-default-head-redis", "yes")])
def test_a_real_redis_starts_with_its_password_in_no_command_line_and_passes_its_probe(tmp_path, name, on_disk):
    container = rendered(kubernetes="{head_fault_tolerance: true}").container(name)
    binary, port, password = Path(ensure_redis(print)), free_port(), 'a "b" \\c $d'
    # These only move the two programs to loopback and a free port.
    wrappers = {
        "redis-server": f'echo "$@" > arguments; exec {binary} "$@" --bind 127.0.0.1 --port {port}',
        "redis-cli": f'exec {binary.with_name(binary.name.replace("server", "cli"))} -p {port} "$@"',
    }
    for wrapper, script in wrappers.items():
        (tmp_path / wrapper).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / wrapper).chmod(0o755)

    def start(command, password):
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "REDISCLI_AUTH": password}
        return subprocess.Popen(command, env=environment, cwd=tmp_path)

    probe = container["readinessProbe"]["exec"]["command"]
    server = start(container["command"], "")  # Redis would take an empty password for none
    try:
        assert server.wait(20) != 0 and start(probe, password).wait() != 0
        server = start(container["command"], password)
        wait_for(lambda: start(probe, password).wait() == 0, 20, 0.02)
        assert (tmp_path / "arguments").read_text() == "-\n"
        with Redis("127.0.0.1", port, password=password) as client:
            assert client.config_get("appendonly") == {"appendonly": on_disk}
        with Redis("127.0.0.1", port, retry=None) as stranger, pytest.raises(AuthenticationError):
            stranger.ping()
        assert start(probe, "wrong").wait() != 0
    finally:
        server.kill()
        server.wait()


KUBERNETES_ONLY = """{namespace: space, redis_image: mine, head_fault_tolerance: 'redis://:s3cret@elsewhere',
    service_monitor: true, clients: [apps], pod_templates: {all: {spec: {priorityClassName: high}}}}"""


def test_a_setting_of_kubernetes_changes_no_application():
    assert rendered(kubernetes=KUBERNETES_ONLY).applications == rendered().applications
    assert Rendered("model: m\nfleet: {hosts: [a]}").applications == rendered().applications


@pytest.mark.parametrize("target", [ray_up, serve])
def test_a_setting_of_kubernetes_reaches_no_other_target(tmp_path, monkeypatch, target):
    monkeypatch.setenv("HOME", str(tmp_path))
    fleets = [{"hosts": ["a"]}, {"hosts": ["a"], "kubernetes": yaml.safe_load(KUBERNETES_ONLY)}]
    without, given = (target.render(load_config(None, {"model": "m", "fleet": fleet})) for fleet in fleets)
    assert given == without


@pytest.mark.parametrize(
    ("top", "kubernetes", "cause"),
    [
        ("pods_per_gpu: 2", "{}", "whole devices"),
        ("host: 192.0.2.1", "{}", "its own address"),
        (TWO_GROUPS, "{devices: {cuda: 5}}", "the pods need 6 of cuda, and the fleet has 5"),
        ("spare_pod: true", "{devices: {cuda: 1}}", "the pods need 2 of cuda, and the fleet has 1"),
        ("", "{devices: {gpu: 1}}", "fleet.kubernetes.devices.gpu"),
        ("", "{namespace: Mine}", "fleet.kubernetes.namespace"),
        ("", "{namspace: mine}", "unknown key `fleet.kubernetes.namspace` (did you mean `namespace`?)"),
        ("", "{pod_templates: {engine: {}}}", "did you mean `engines`?"),
        ("", "{clients: [192.0.2.1/24]}", "`192.0.2.1/24` is neither"),
        ("", "{clients: [My_Apps]}", "`My_Apps` is neither"),
        ("", "{head_fault_tolerance: maybe}", "must be true, false, or a URL"),
        ("", "{head_fault_tolerance: 'redis://a/2'}", "with no database"),
        ("", "{head_fault_tolerance: 'redis://a:port'}", "must be true, false, or a URL"),
        ("", "{pod_templates: {engines: {spec: {hostNetwork: true}}}}", "network_policy to false"),
    ],
)
def test_a_mistake_is_named(top, kubernetes, cause):
    with pytest.raises(WarmpodError, match=re.escape(cause)):
        rendered(top, kubernetes)


def test_the_manuals_configs_render():
    configs = re.findall("```yaml\n(.*?)```", (ROOT / "docs" / "kubernetes.md").read_text(), re.DOTALL)
    first, with_templates = map(Rendered, configs)
    assert first.service["metadata"]["namespace"] == "inference"
    assert with_templates.container("long")["resources"]["limits"]["rdma/hca"] == "1"


@pytest.mark.parametrize(
    ("settings", "image"),
    [
        ("", "warmpod:cuda"),
        ("image: mine:1", "mine:1"),
        ("device: 910b", "warmpod:cpu-vllm-0.30"),
        ("pod_groups: [{name: a, device: 910b}, {name: b, device: 310p}]", "warmpod:cpu-vllm-0.30"),
        ("pod_groups: [{name: a, device: 910b}, {name: b}]", "warmpod:cpu"),
    ],
)
def test_the_head_and_the_routers_get_an_image_with_the_pods_vllm(settings, image):
    file = rendered(settings)
    assert [file.container(name)["image"] for name in ("head", ROUTERS)] == [image, image]


def test_usage_is_on_a_claim_that_only_the_head_mounts():
    file = rendered()
    [claim] = file.of_kind("PersistentVolumeClaim")
    volume = {"name": "state", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
    assert [name for name, template in file.templates.items() if volume in template["spec"]["volumes"]] == ["head"]
    assert {"name": "state", "mountPath": file.applications[0]["args"]["state_dir"]} in file.container("head")[
        "volumeMounts"
    ]
    assert "storageClassName" not in claim["spec"] and "affinity" not in file.templates["head"]["spec"]


def test_a_second_clusters_head_starts_where_the_claim_is_attached():
    file = rendered(kubernetes="{devices: {cuda: 8}}")
    [term] = file.templates["head"]["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert (file.selected(term["labelSelector"]["matchLabels"]), term["topologyKey"]) == (
        ["head"],
        "kubernetes.io/hostname",
    )


def test_a_state_dir_of_the_operators_must_be_on_a_volume():
    spec = "{volumes: [{name: own, nfs: {}}], containers: [{name: ray, volumeMounts: [{name: own, mountPath: /own}]}]}"
    file = rendered("state_dir: /own/usage", f"{{pod_templates: {{head: {{spec: {spec}}}}}}}")
    assert not file.of_kind("PersistentVolumeClaim")
    with pytest.raises(WarmpodError, match="on none of the head's volumes"):
        rendered("state_dir: /own/usage")
