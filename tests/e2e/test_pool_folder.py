"""Two Mamba2 pods whose store is a folder."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checks import decisive_prompts
from tests.support.client import same_output, wait_for
from tests.support.pooled import Pooled, pod_ids
from tests.support.real import SMALL_POOL, START_S, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model):
    return shutil.copytree(tiny_model("mamba2"), tmp_path_factory.mktemp("weights") / "model")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, model):
    flags, settings = ["--num-gpu-blocks-override", "90", "--max-model-len", "8192"], SMALL_POOL | {"tier": "./store"}
    with real_cluster(tmp_path_factory.mktemp("folder"), str(model), flags, pods=2, **settings) as client:
        yield client


class TestMamba2(Pooled):
    pass


def test_other_weights_under_the_same_name_restore_nothing_and_are_named(cluster, model):
    (kept, replaced), (prompt, old_cold) = pod_ids(cluster), next(decisive_prompts(cluster, 840, "weights"))
    cluster.complete(prompt, pod=kept)
    weights = load_file(model / "model.safetensors")
    save_file({name: each.flip(0) for name, each in weights.items()}, model / "new", {"format": "pt"})
    (model / "new").replace(model / "model.safetensors")
    cluster.http.post(f"/warmpod/pods/{replaced}/drain").raise_for_status()
    [new] = wait_for(lambda: set(pod_ids(cluster)) - {kept, replaced}, START_S, 0.5)
    status = wait_for(lambda: (status := cluster.status())["state"] == "degraded" and status)
    assert sorted(status["restore_groups"]) == sorted([[kept], [new]])
    for pod in status["pods"]:
        assert f"{pod['weights']} on {pod['id']}" in status["problems"][0]
        assert cluster.greedy([1], pod=pod["id"]).body["system_fingerprint"].endswith(pod["weights"])
    answer = cluster.greedy(prompt, pod=new)
    assert answer.predicted == answer.cached == 0
    assert answer.body["choices"] == cluster.cold(prompt, pod=new).body["choices"]
    assert not same_output(old_cold, answer)
