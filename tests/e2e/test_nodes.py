"""Pods over two hosts, each with its own network, processes and files. The tests of a class follow each other."""

from unittest import mock

import pytest

from tests.support.checks import decisive_prompts
from tests.support.client import same_output, wait_for
from tests.support.hosts import HEAD, WORKER
from tests.support.pooled import external_tokens, pod_ids
from tests.support.prompts import mixed_prompts, tokens
from tests.support.real import START_S
from tests.support.spanning import drain_node, processes_of, ray_on_hosts, serving

pytestmark = [pytest.mark.engine, pytest.mark.long]

REQUESTS = 40


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """vLLM's CPU build refuses a pipeline stage with no attention layer, so each half of this hybrid has one."""
    from cluster.cli import tiny_model

    def in_two_stages(*arguments):
        config = usual(*arguments)
        config.layer_types = ["linear_attention", "full_attention"] * 2
        return config

    models, usual = tmp_path_factory.mktemp("models"), tiny_model._config
    tiny_model.write_tiny_model("moe", models / "moe")
    with mock.patch.object(tiny_model, "_config", in_two_stages):
        tiny_model.write_tiny_model("gdn", models / "gdn")
    with ray_on_hosts(tmp_path_factory.mktemp("hosts"), models) as hosts:
        yield hosts


def is_whole(hosts, pod):
    return processes_of(hosts, HEAD, pod) and processes_of(hosts, WORKER, pod)


def is_gone(hosts, pod):
    return not processes_of(hosts, HEAD, pod) and not processes_of(hosts, WORKER, pod)


class AcrossHosts:
    def test_each_pod_has_processes_on_both_hosts_and_one_log(self, hosts, cluster):
        assert cluster.status()["problems"] == []
        for pod in cluster.pods():
            assert sorted(pod["nodes"]) == [HEAD, WORKER]
            assert is_whole(hosts, pod["pod"])
            log = cluster.http.get(f"/warmpod/pods/{pod['id']}/log").text
            assert "Application startup complete" in log and "(Node1 pid=" in log

    def test_every_prediction_equals_cached_tokens(self, cluster):
        prompts = mixed_prompts("nodes", REQUESTS, cluster.pods()[0]["block_tokens"], longest_blocks=3)
        answers = [cluster.complete(prompt, cache_salt=salt) for prompt, salt in prompts]
        assert [answer.predicted for answer in answers] == [answer.cached for answer in answers]
        hits = sum(answer.cached > 0 for answer in answers)
        print(f"{REQUESTS} of {REQUESTS} exact, {hits} with a hit")
        assert hits >= 5

    def test_output_is_that_of_a_cold_run_after_a_hit_and_after_a_restore_from_host_memory(self, cluster):
        prompt, cold = next(decisive_prompts(cluster, 840, "host"))
        pod = cluster.complete(prompt).pod
        hit = cluster.greedy(prompt)
        assert (hit.pod, hit.predicted, hit.cached) == (pod, 832, 832) and same_output(cold, hit)
        cluster.reset()
        before = external_tokens(cluster)
        restored = cluster.greedy(prompt, pod=pod)
        assert restored.predicted == restored.cached == external_tokens(cluster) - before == 832
        assert same_output(cold, restored)

    @pytest.mark.parametrize("half", ["first", "further"])
    def test_killing_either_half_replaces_all_of_the_pod(self, hosts, cluster, half):
        pods = cluster.pods()
        pod, (first, further) = pods[0]["pod"], pods[0]["nodes"]
        assert is_whole(hosts, pod)
        if half == "first":
            processes_of(hosts, first, pod)[0].parent().kill()  # its actor, which can then tell nobody
        else:
            processes_of(hosts, further, pod)[0].kill()
            cause = f"Pod {pod} died: killed by SIGKILL"
            [problem] = wait_for(lambda: [each for each in cluster.status()["problems"] if cause in each], 60, 0.2)
            assert f"its part on {further} ended" in problem
        wait_for(lambda: is_gone(hosts, pod), 60, 0.5)

        old = {each["id"] for each in pods}
        *_, new = wait_for(lambda: [each for each in cluster.pods() if each["id"] not in old], START_S, 1)
        wait_for(lambda: cluster.status()["state"] == "ready", 60, 1)
        assert is_whole(hosts, new["pod"])
        answers = [cluster.complete(tokens(840, new["id"]), pod=new["id"]) for _ in range(2)]
        assert [(each.predicted, each.cached) for each in answers] == [(0, 0), (832, 832)]


class TestTensorParallel(AcrossHosts):
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, hosts):
        with serving(hosts, "tensor", "gdn", pods=2, flags="--tensor-parallel-size 2 --nnodes 2") as cluster:
            yield cluster

    def test_a_pod_restores_from_both_halves_of_another(self, cluster):
        (a, b), (prompt, cold) = pod_ids(cluster), next(decisive_prompts(cluster, 840, "peer"))
        cluster.complete(prompt, pod=a)
        before = cluster.settle()["totals"]["peers"]["restores"]
        restored = cluster.greedy(prompt, pod=b)
        assert restored.predicted == restored.cached == 832 and same_output(cold, restored)
        assert cluster.settle()["totals"]["peers"]["restores"] == before + 1


class TestDataParallel(AcrossHosts):
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, hosts):
        flags = "--data-parallel-size 2 --enable-expert-parallel --nnodes 2"
        with serving(hosts, "experts", "moe", pods=1, flags=flags) as cluster:
            yield cluster

    def test_each_rank_restores_from_the_one_on_the_other_host(self, cluster):
        ranks = pod_ids(cluster)
        for source, reader in (ranks, reversed(ranks)):
            prompt, cold = next(decisive_prompts(cluster, 840, f"from {source[-1]}"))
            cluster.complete(prompt, pod=source)
            before = cluster.settle()["totals"]["peers"]["restores"]
            restored = cluster.greedy(prompt, pod=reader)
            assert restored.predicted == restored.cached == 832 and same_output(cold, restored)
            assert cluster.settle()["totals"]["peers"]["restores"] == before + 1


class TestPipelineParallel(AcrossHosts):
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, hosts):
        with serving(hosts, "pipeline", "gdn", pods=1, flags="--pipeline-parallel-size 2 --nnodes 2") as cluster:
            yield cluster

    def test_when_ray_drains_the_further_node_the_pod_drains_and_both_halves_end(self, hosts, cluster):
        [pod] = cluster.pods()
        assert is_whole(hosts, pod["id"])
        drain_node(hosts, pod["nodes"][1])
        wait_for(lambda: is_gone(hosts, pod["id"]), 120, 0.5)
        assert "Application shutdown complete" in (hosts.home(pod["node"]) / "logs" / f"{pod['id']}.log").read_text()
