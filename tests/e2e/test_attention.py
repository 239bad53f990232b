"""A plain attention model with a LoRA adapter, and a Redis that the operator runs."""

import json
import signal

import pytest
import torch
from redis import Redis
from safetensors.torch import save_file

from cluster.launch.redis_server import ensure_redis, start_redis
from tests.support.checks import Exactness
from tests.support.client import wait_for
from tests.support.prompts import tokens
from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("attention")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}))
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    weights = {f"{layer}.lora_A.weight": torch.ones(8, 256) / 50, f"{layer}.lora_B.weight": torch.ones(256, 8) / 50}
    save_file(weights, folder / "adapter_model.safetensors")
    flags = ["--num-gpu-blocks-override", "20", "--max-model-len", "1024"]
    flags += ["--enable-lora", "--lora-modules", f"adapter={folder}"]
    url, redis = start_redis(ensure_redis(print), folder)
    try:
        with real_cluster(folder, tiny_model("attention"), flags, pods=2, redis=url) as client:
            client.redis_url, client.redis = url, redis
            yield client
    finally:
        redis.kill()
        redis.wait()


class TestAttention(Exactness):
    pass


def test_an_adapters_prefixes_are_apart_from_the_base_models(cluster):
    prompt = tokens(300, "adapter")
    pod = cluster.complete(prompt).pod
    answers = [cluster.complete(prompt, model="adapter", pod=pod) for _ in range(2)]
    assert [(answer.predicted, answer.cached) for answer in answers] == [(0, 0), (256, 256)]


def test_warm_prefixes_are_found_while_redis_is_frozen_and_after_it_is_emptied(cluster):
    cluster.reset()
    prompts = [tokens(200, seed) for seed in range(12)]
    pods = [cluster.complete(prompt).pod for prompt in prompts]
    cluster.settle()
    cluster.redis.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: cluster.status()["state"] == "degraded")
        assert [cluster.complete(prompt, settle=False).pod for prompt in prompts] == pods
        prompts.append(tokens(200, "unseen by Redis"))
        pods.append(cluster.complete(prompts[-1], settle=False).pod)
    finally:
        cluster.redis.send_signal(signal.SIGCONT)
    Redis.from_url(cluster.redis_url).flushall()
    wait_for(lambda: cluster.status()["state"] == "ready")
    answers = [cluster.complete(prompt) for prompt in prompts]
    assert [(answer.pod, answer.predicted, answer.cached) for answer in answers] == [(pod, 128, 128) for pod in pods]
