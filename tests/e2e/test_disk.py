"""Two Gated DeltaNet pods with little host memory and a disk."""

import os
import signal

import pytest

from tests.support.checks import decisive_prompts
from tests.support.client import same_output, wait_for
from tests.support.peered import HOST_ONLY, ThroughTheAnswer, peer_restores
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import START_S, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("disk")


@pytest.fixture(scope="module")
def cluster(folder, tiny_model):
    settings = HOST_ONLY | {"host_memory": "12MiB", "disk_cache": "./cache", "disk_size": "1GiB"}
    with real_cluster(folder, tiny_model("gdn"), ["--max-model-len", "2048"], **settings) as client:
        yield client


def only_on_disk(cluster, seed, pod):
    prompt, cold = next(decisive_prompts(cluster, 840, seed))
    cluster.complete(prompt, pod=pod)
    for other in range(16):  # each takes over 1 MiB
        cluster.complete(tokens(840, f"{seed} {other}"), pod=pod)
    cluster.reset()
    return prompt, cold


def assert_restores(cluster, prompt, cold, pod):
    answer = cluster.greedy(prompt, pod=pod)
    assert (answer.predicted, answer.cached) == (832, 832) and same_output(cold, answer)
    assert not any(cluster.settle()["totals"]["pool_faults"].values())


class TestAnswers(ThroughTheAnswer):
    pass


def test_a_session_that_has_left_host_memory_restores_from_its_pods_disk(cluster):
    pod = pod_ids(cluster)[0]
    for seed in range(3):  # a speed needs three restores
        assert_restores(cluster, *only_on_disk(cluster, f"own {seed}", pod), pod)
    pool = cluster.settle()["pods"][0]["pool"]
    assert pool["restore_tokens_per_s"]["disk"] > 0
    assert pool["disk_budget_bytes"] > pool["disk_used_bytes"] > 2 * pool["host_budget_bytes"]


def test_a_session_restores_from_a_peers_disk(cluster):
    source, reader = pod_ids(cluster)
    prompt, cold = only_on_disk(cluster, "peer", source)
    before = peer_restores(cluster)
    assert_restores(cluster, prompt, cold, reader)
    assert peer_restores(cluster) == before + 1


def test_a_purge_deletes_a_tenants_files(cluster, folder):
    def files():
        return set(folder.glob("cache/*/*/warmpod-store/*/*"))

    cluster.settle()
    before = files()
    cluster.complete(tokens(840, "purged"), headers={"authorization": "Bearer red-key"})
    cluster.settle()
    assert files() > before
    cluster.http.post("/warmpod/purge?tenant=red").raise_for_status()
    wait_for(lambda: files() == before)


def test_a_session_restores_from_the_disk_of_a_pod_that_was_killed(cluster):
    killed, other = cluster.pods()
    prompt, cold = only_on_disk(cluster, "killed", killed["id"])
    os.killpg(killed["pid"], signal.SIGKILL)
    [new] = wait_for(lambda: set(pod_ids(cluster)) - {killed["id"], other["id"]}, START_S, 0.5)
    wait_for(lambda: cluster.status()["state"] == "ready")
    assert_restores(cluster, prompt, cold, new)
