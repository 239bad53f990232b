"""Gated DeltaNet pods that differ in block size and context, behind keys."""

import signal

import pytest

from tests.support.checks import send_mixed
from tests.support.client import Client
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import Command, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    groups = [
        {"name": "coarse", "vllm_flags": "--block-size 384 --prefix-match-unit 384"},
        {"name": "short", "vllm_flags": "--block-size 512 --max-model-len 4096"},
    ]
    folder, keys = tmp_path_factory.mktemp("mixed"), {"api_key": "user", "admin_key": "admin"}
    with real_cluster(folder, tiny_model("gdn"), stop_with=signal.SIGINT, pod_groups=groups, **keys) as client:
        yield client


def test_a_warm_prefix_and_two_long_prompts_add_16128_of_20500_to_one_pods_row(cluster):
    prefix = tokens(8192, "prefix")
    cluster.complete(prefix)
    before = {pod["id"]: pod["hbm"] for pod in cluster.settle()["pods"]}
    answers = [cluster.complete(prefix + tokens(10250 - 8192, seed), max_tokens=5) for seed in (1, 2)]
    assert [(answer.predicted, answer.cached) for answer in answers] == [(8064, 8064)] * 2
    added = [
        (
            pod["hbm"]["hit_tokens"] - before[pod["id"]]["hit_tokens"],
            pod["hbm"]["query_tokens"] - before[pod["id"]]["query_tokens"],
        )
        for pod in cluster.settle()["pods"]
    ]
    assert added == [(16128, 20500), (0, 0)]


def test_pods_with_different_block_sizes_are_each_predicted_exactly(cluster):
    assert [(pod["block_tokens"], pod["match_tokens"]) for pod in cluster.pods()] == [(384, 384), (512, 16)]
    _, answers = send_mixed(cluster, seed=3, settle=True)
    assert [answer.predicted for answer in answers] == [answer.cached for answer in answers]
    # The router gives cold prompts to whichever idle group it has measured to be faster, so each pod is named too.
    for pod in pod_ids(cluster):
        _, answers = send_mixed(cluster, seed=3, settle=True, pod=pod)
        assert [answer.predicted for answer in answers] == [answer.cached for answer in answers]
        assert {answer.pod for answer in answers if answer.cached} == {pod}


def test_a_prompt_below_one_block_never_hits_without_a_finer_unit(cluster):
    answers = [cluster.complete(tokens(300, "below"), pod=cluster.pods()[0]["id"]) for _ in range(2)]
    assert [(answer.predicted, answer.cached) for answer in answers] == [(0, 0)] * 2


def test_a_pod_whose_context_is_too_short_is_left_out_although_it_is_warm(cluster):
    (coarse, short), prompt = (pod["id"] for pod in cluster.pods()), tokens(4000, "context")
    cluster.complete(prompt, pod=short)
    assert cluster.complete(prompt, max_tokens=96, stop=list("abcd")).pod == short
    assert cluster.complete(prompt, max_tokens=97, stop=list("abcd")).pod == coarse
    assert {cluster.http.get("/v1/models").json()["data"][0]["max_model_len"] for _ in range(4)} == {16384}


def test_the_keys_guard_inference_and_status(cluster, tmp_path):
    assert Client(cluster.url).http.get("/v1/models").status_code == 401
    assert Client(cluster.url, key="user").complete("hello", settle=False).cached == 0
    refused = Command(tmp_path, "status", "--url", cluster.url, "--key", "user")
    assert refused.finish() == 1 and "give the admin key" in refused.output
    assert Command(tmp_path, "status", "--url", cluster.url, environment={"WARMPOD_ADMIN_KEY": "admin"}).finish() == 0
