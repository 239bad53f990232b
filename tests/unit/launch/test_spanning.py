"""How a pod across nodes is counted, placed and rendered."""

import pytest

from actors.app import build
from actors.environment import engine_environment
from cluster.config.devices import GIB, host_tier_bytes, profile
from cluster.config.nodes import nodes_per_pod
from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.launch.counts import fit_to_nodes
from cluster.launch.local import running_cluster
from cluster.launch.manifests import ray_up
from tests.support.kuberay_files import rendered

LARGE = "--tensor-parallel-size 8 --pipeline-parallel-size 2 --nnodes 2"


def config_of(flags, **settings):
    return Config(**{"model": "m", "device": "cuda", "vllm_flags": flags} | settings)


def test_kuberay_gives_16_ranks_on_two_nodes_two_kubernetes_pods_of_8_gpus(monkeypatch):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    file = rendered(f"vllm_flags: {LARGE}")
    cluster = {"metadata": {"name": "cluster", "namespace": "default"}, "spec": file.cluster}
    workers = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["pod"]
    assert (workers["min_workers"], workers["max_workers"], workers["resources"]["GPU"]) == (2, 2, 8)
    resources = file.container("pod")["resources"]
    assert (resources["limits"]["nvidia.com/gpu"], resources["requests"]["memory"]) == ("8", f"{(16 + 8 * 8) << 10}Mi")
    assert "wget" not in file.container("pod")["readinessProbe"]["exec"]["command"][-1]

    monkeypatch.setenv("WARMPOD_SECRET", "secret")
    pods = build(file.applications[1]["args"])._bound_deployment._replica_config
    assert pods.placement_group_strategy == "STRICT_SPREAD" and pods.ray_actor_options["num_gpus"] == 8
    assert pods.placement_group_bundles == [{"GPU": 8, "warmpod-pod": 1}] * 2
    assert pods.placement_group_bundle_label_selector == [{"warmpod/device": "!in(cpu,rocm,910b,310p)"}] * 2


@pytest.mark.parametrize(("gpus", "max_workers"), [(63, 6), (64, 8)])
def test_kuberay_counts_spare_pods_and_evictions_in_whole_pods(gpus, max_workers):
    file = rendered(f"vllm_flags: {LARGE}\npods: 2\nmax_pods: 3", f"{{devices: {{cuda: {gpus}}}}}")
    assert (file.workers["pod"]["minReplicas"], file.workers["pod"]["maxReplicas"]) == (4, max_workers)
    assert file.of_kind("PodDisruptionBudget")[-1]["spec"]["minAvailable"] == 3


@pytest.mark.parametrize(
    ("flags", "gpus", "nodes", "pods"),
    [
        (LARGE, [8] * 4, 2, 2),
        (LARGE, [8] * 5, 2, 2),
        (LARGE, [32, 8], 2, 1),  # no node holds both halves of a pod
        ("-tp 8 -pp 2", [8] * 4, 2, 2),
        ("-tp 8 -pp 2", [6] * 4, 4, 1),
        ("-dp 16 --enable-expert-parallel", [8] * 4, 2, 2),
        ("-dp 3 -tp 4", [8] * 3, 3, 2),  # two nodes would halve a rank
        ("-tp 8", [8, 8], 1, 2),
        ("-tp 4", [6, 6], 1, 2),
    ],
)
def test_pods_are_spread_and_counted_by_what_each_node_has(flags, gpus, nodes, pods):
    config, shortages = fit_to_nodes(config_of(flags), {"cuda": gpus})
    [group] = config.groups
    assert (nodes_per_pod(group.flags), group.pods, group.spare_pod, shortages) == (nodes, pods, False, [])


@pytest.mark.parametrize(("gpus", "spare_pod"), [([8] * 4, True), ([24, 8], False)])
def test_a_spare_pod_needs_nodes_of_its_own(gpus, spare_pod):
    config, _ = fit_to_nodes(config_of(LARGE, pods=1), {"cuda": gpus})
    assert config.groups[0].spare_pod is spare_pod


@pytest.mark.parametrize(
    ("settings", "by_node", "words"),
    [
        ({}, {"cuda": [16]}, "needs 2 node(s) with 8 device(s), and the nodes have room for 0"),
        ({}, {"cuda": [8]}, "need 16 GPU(s), and 8 were found"),
        ({"device": "cpu", "pods": 2}, {"cpu": [1, 1, 1]}, "need 4 CPU node(s), and 3 were found"),
    ],
)
def test_too_few_nodes_are_named(settings, by_node, words):
    _, [shortage] = fit_to_nodes(config_of(LARGE, **settings), by_node)
    assert words in shortage


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ("-tp 4 -n 3", {}, "4 rank.* evenly"),
        ("--nnodes 2", {}, "1 rank.* evenly"),
        ("-tp 2 --nnodes two", {}, "positive whole number"),
        (f"{LARGE} --node-rank 1", {}, "Remove --node-rank"),
        (f"{LARGE} --master_addr=10.0.0.1", {}, "Remove --master-addr"),
        (f"{LARGE} --headless", {}, "Remove --headless"),
        (f"{LARGE} --distributed-executor-backend ray", {}, "`mp` executor"),
        ("-tp 8 -dp 3 --nnodes 2", {}, "whole data-parallel ranks"),
        ("-tp 16 -dp 2 --nnodes 4", {}, "whole data-parallel ranks"),
        (LARGE, {"VLLM_HOST_IP": "10.0.0.1"}, "one VLLM_HOST_IP"),
    ],
)
def test_what_cannot_span_nodes_is_refused(flags, env, words):
    [group] = config_of("", env=env).groups
    with pytest.raises(WarmpodError, match=words):
        profile(group.model_copy(update={"vllm_flags": flags.split()}))


def test_one_machine_and_too_few_hosts_are_refused(tmp_path):
    (tmp_path / "config.json").touch()
    with pytest.raises(WarmpodError, match="--nnodes needs several machines"):
        running_cluster(config_of(LARGE, model=str(tmp_path)), print).__enter__()
    with pytest.raises(WarmpodError, match="spans 2 hosts, and there are 1"):
        ray_up.render(config_of(LARGE, fleet={"hosts": ["head"]}))


def test_each_rank_gets_the_host_memory_that_it_would_have_on_one_node(monkeypatch):
    monkeypatch.setattr("cluster.config.devices.node_memory_bytes", lambda: 100 * GIB)
    one, two = (config_of(flags) for flags in ("-tp 8", LARGE))
    assert host_tier_bytes(one, one.groups[0], {"GPU": 8}, 1) == 40 * GIB
    assert host_tier_bytes(two, two.groups[0], {"GPU": 8}, 1) == 80 * GIB


def test_the_workers_of_a_pod_on_one_node_keep_to_loopback(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    [group] = config_of("-tp 8").groups
    environment = engine_environment(group, profile(group), None)
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_IF_IP")
    assert [environment[name] for name in names] == ["lo", "=lo", "127.0.0.1"]


def test_the_workers_use_their_nodes_interface_unless_the_operator_names_another(monkeypatch):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("HCCL_IF_IP", "192.0.2.7")
    [group] = config_of(LARGE, env={"NCCL_SOCKET_IFNAME": "ib0"}).groups
    environment = engine_environment(group, profile(group), None)
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_IF_IP")
    assert [environment[name] for name in names] == ["lo", "ib0", "192.0.2.7"]
