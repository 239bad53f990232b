"""A prefill pod, and a decode pod with two data-parallel ranks of a dense model, which run apart from each other."""

from itertools import islice

import pytest

from tests.support.client import compared_tokens, same_output, wait_for
from tests.support.prompts import tokens
from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

GROUPS = [
    {"name": "prefill", "role": "prefill", "pods": 1, "vllm_flags": ["--max-num-batched-tokens", "512"]},
    {"name": "decode", "role": "decode", "pods": 1, "vllm_flags": ["--data-parallel-size", "2"]},
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    folder, flags = tmp_path_factory.mktemp("ranks"), ["--max-model-len", "8192", "--num-gpu-blocks-override", "200"]
    settings = {"tier": "host", "host_memory": "256MiB", "pod_groups": GROUPS}
    with real_cluster(folder, tiny_model("gdn"), flags, **settings) as client:
        yield client


def test_pages_that_are_sent_ahead_reach_the_rank_that_answers(cluster):
    *ranks, prefill = cluster.pods()
    prompts = (tokens(3000, attempt) for attempt in range(30))
    runs = ((prompt, cluster.cold(prompt, pod=prefill["id"])) for prompt in prompts)
    decisive = list(islice((run for run in runs if len(compared_tokens(run[1])) >= 3), 2))
    answered = []
    for prompt, alone in decisive:
        before = {row["id"]: row["split"] for row in cluster.settle()["pods"]}
        answer = cluster.greedy(prompt)
        assert (answer.prefill_pod, answer.cached) == (prefill["id"], 0) and same_output(alone, answer)
        after = {row["id"]: row["split"] for row in cluster.settle()["pods"]}
        readers = [name for name in after if after[name]["read_ahead_bytes"] > before[name]["read_ahead_bytes"]]
        assert readers == [answer.pod] and after[answer.pod]["tail_tokens"] - before[answer.pod]["tail_tokens"] <= 16
        answered.append(answer.pod)
    assert sorted(answered) == [rank["id"] for rank in ranks]


def test_draining_one_rank_drains_the_pod_and_hands_both_caches_over(cluster):
    *ranks, prefill = cluster.pods()
    prompts = [tokens(840, rank["id"]) for rank in ranks]
    for rank, prompt in zip(ranks, prompts, strict=True):
        cluster.complete(prompt, pod=rank["id"])
    cluster.settle()
    cluster.http.post(f"/warmpod/pods/{ranks[1]['id']}/drain").raise_for_status()
    assert [row["id"] for row in cluster.pods()] == [prefill["id"]]
    wait_for(lambda: all(row["pod"] != ranks[0]["pod"] for row in cluster.status()["pods"]), 120)
    answers = [cluster.complete(prompt, pod=prefill["id"], settle=False) for prompt in prompts]
    assert [answer.cached for answer in answers] == [832, 832]
    assert not [problem for problem in cluster.status()["problems"] if ranks[0]["pod"] in problem]
