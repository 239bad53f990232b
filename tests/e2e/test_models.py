"""One endpoint for a hybrid on two vLLM releases, and for a second model with a LoRA adapter."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support.checks import send_mixed
from tests.support.client import same_output
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import ROOT, Command, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]


def write_adapter(folder, seed=0):
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    shapes, generator = {"lora_A": (8, 256), "lora_B": (256, 8)}, torch.Generator().manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.{part}.weight": torch.randn(
            shape, generator=generator
        )
        for layer in range(4)
        for module in settings["target_modules"]
        for part, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    folder, old = tmp_path_factory.mktemp("models"), {"PYTHONPATH": f"{ROOT}/.tools/vllm-0.30:{ROOT}"}
    groups = [{"name": "new"}, {"name": "old", "env": old, "vllm_flags": "--block-size 512"}]
    adapters = {name: write_adapter(tmp_path_factory.mktemp(name), len(name)) for name in ("tuned", "second")}
    other = [
        "--served-model-name",
        "other",
        "--enable-lora",
        "--lora-modules",
        *(f"{a}={b}" for a, b in adapters.items()),
    ]
    models = [
        {"model": tiny_model("gdn"), "pod_groups": groups},
        {"model": tiny_model("attention"), "name": "other", "vllm_flags": other},
    ]
    with real_cluster(folder, None, models=models, tier=None) as client:
        client.folder, client.adapters = folder, adapters
        yield client


def test_pods_on_two_releases_are_each_predicted_exactly_salts_included(cluster):
    assert cluster.status()["problems"] == []
    assert "0.30.0" in next(cluster.folder.glob("old-*.log")).read_text()
    _, answers = send_mixed(cluster, seed=4, settle=True)
    assert [answer.predicted for answer in answers] == [answer.cached for answer in answers]


@pytest.mark.parametrize("group", ["new", "old"])
def test_salted_prompts_hit_as_predicted_on_each_release(cluster, group):
    """The pod is named, since the router gives cold prompts to whichever idle group it has measured to be faster."""
    [pod] = [pod for pod in pod_ids(cluster) if pod.startswith(group)]
    prompts, answers = send_mixed(cluster, seed=4, settle=True, pod=pod)
    assert [answer.predicted for answer in answers] == [answer.cached for answer in answers]
    salted_hits = {answer.pod for (_, salt), answer in zip(prompts, answers, strict=True) if salt and answer.cached}
    assert salted_hits == {pod}


def test_two_models_and_an_adapter_share_the_endpoint_and_no_cache(cluster):
    assert {model["id"] for model in cluster.http.get("/v1/models").json()["data"]} == {
        "tiny",
        "alias",
        "other",
        "tuned",
        "second",
    }
    prompt, texts = tokens(600, "models"), set()
    for model in ("tiny", "other", "tuned"):
        cold, warm = (cluster.complete(prompt, model=model, max_tokens=8, ignore_eos=True) for _ in range(2))
        assert cold.predicted == cold.cached == 0 and warm.predicted == warm.cached >= 512
        assert warm.pod.startswith("other") == (model != "tiny")
        texts.add(cold.body["choices"][0]["text"])
    assert len(texts) == 3
    assert cluster.http.post("/v1/completions", json={"model": "none", "prompt": "a"}).status_code == 404


def test_an_adapter_whose_file_changes_under_its_name_still_gives_a_cold_runs_output(cluster):
    prompt = tokens(600, "stale")
    before = cluster.greedy(prompt, model="tuned")
    write_adapter(cluster.adapters["tuned"], seed=99)
    cluster.complete(prompt, model="second")  # left to itself, vLLM would now drop the first and read its file again
    warm, cold = cluster.greedy(prompt, model="tuned"), cluster.cold(prompt, model="tuned")
    assert warm.cached >= 512 and same_output(cold, warm) and cold.body["choices"] == before.body["choices"]
    assert cluster.http.post("/v1/load_lora_adapter", json={}).status_code == 404


def test_verify_passes_on_every_model(cluster, tmp_path):
    verify = Command(tmp_path, "verify", "--url", cluster.url)
    assert verify.finish() == 0 and verify.output.count(" pass ") == 12, verify.output
