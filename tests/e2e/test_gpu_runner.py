"""Two pods of vLLM 0.36, which runs the GPU's own model runner on a CPU too."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from tests.support.checks import decisive_prompts
from tests.support.client import same_output
from tests.support.delta_rule import CHECKPOINT_LINE
from tests.support.pooled import external_tokens, pod_ids
from tests.support.prompts import mixed_prompts, tokens
from tests.support.real import real_cluster
from tests.support.releases import interpreted_036

pytestmark = [pytest.mark.engine, pytest.mark.long]

REQUESTS = 60
MAX_LOGPROB_GAP = 0.15  # bfloat16 rounds differently when a prompt is cut elsewhere
FLAGS = {"gdn": [], "attention": ["--block-size", "64"]}  # a GPU's block


@pytest.fixture(scope="module", params=FLAGS)
def cluster(request, tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp(f"gpu-runner-{request.param}")
    flags = ["--max-model-len", "2048", "--max-num-seqs", "8", "--kv-cache-memory-bytes", "16M", *FLAGS[request.param]]
    pool = {"tier": None, "host_memory": "64MiB", "store_size": "256MiB"}
    model, environment = tiny_model(request.param), interpreted_036(folder)
    with real_cluster(folder, model, flags, environment=environment, pods=2, **pool) as client:
        client.kind, client.folder = request.param, folder
        yield client


def first_logprob(answer):
    return answer.body["choices"][0]["logprobs"]["token_logprobs"][0]


def test_both_pods_pass_their_self_test_with_every_feature(cluster):
    status = cluster.settle()
    assert ["(v0.36.0" in (cluster.folder / f"{pod['id']}.log").read_text() for pod in status["pods"]] == [True, True]
    assert status["problems"] == []


def test_840_tokens_computed_on_one_pod_restore_832_on_the_other_with_the_same_output(cluster):
    a, b = pod_ids(cluster)
    for prompt, cold in islice(decisive_prompts(cluster, 840, "runner"), 2):
        before = external_tokens(cluster)
        assert cluster.complete(prompt, pod=a).cached == 0
        for answer in [cluster.greedy(prompt, pod=pod) for pod in (a, b)]:
            assert (answer.predicted, answer.cached) == (832, 832)
            assert same_output(cold, answer)
        assert external_tokens(cluster) - before == 832


def test_preempted_answers_have_the_logprobs_of_their_undisturbed_runs(cluster):
    pod = pod_ids(cluster)[0]
    prompts = [tokens(40, f"preempted {number}") for number in range(8)]

    def answer(prompt, salt):
        options = {"settle": False, "pod": pod, "max_tokens": 24, "allowed_token_ids": [65], "service_tier": "flex"}
        return cluster.greedy(prompt, cache_salt=salt, **options).body["choices"][0]["logprobs"]["token_logprobs"]

    with ThreadPoolExecutor(len(prompts)) as threads:
        undisturbed = list(threads.map(answer, prompts, ["apart"] * len(prompts)))
        answers = [threads.submit(answer, prompt, "beside chats") for prompt in prompts]
        while not any(each.done() for each in answers):
            cluster.complete(tokens(8, "chat"), settle=False, pod=pod, service_tier="priority")
    assert cluster.settle()["totals"]["preemptions"] > 0
    for expected, each in zip(undisturbed, answers, strict=True):
        assert each.result() == pytest.approx(expected, abs=MAX_LOGPROB_GAP)


def test_mixed_requests_are_predicted_exactly_and_each_hit_gives_a_cold_runs_output(cluster):
    pods, before, answers = pod_ids(cluster), external_tokens(cluster), []
    prompts = list(mixed_prompts("runner", REQUESTS, block=256, longest_blocks=4))
    for turn, (prompt, salt) in enumerate(prompts):
        answers.append(cluster.greedy(prompt, cache_salt=salt, max_tokens=3, pod=pods[turn % 2] if turn % 3 else None))
    assert [answer.predicted for answer in answers] == [answer.cached for answer in answers]
    hits = [(prompt, answer) for (prompt, _), answer in zip(prompts, answers, strict=True) if answer.cached]
    restored = external_tokens(cluster) - before
    assert len(hits) >= 15
    assert 1000 < restored < sum(answer.cached for answer in answers)
    gaps = []
    for prompt, answer in hits:
        cold = cluster.cold(prompt, max_tokens=3)
        assert same_output(cold, answer)
        gaps.append(abs(first_logprob(cold) - first_logprob(answer)))
    print(f"{len(hits)} hits, {restored} tokens restored, logprobs within {max(gaps):.3f} of a cold run's")
    assert max(gaps) < MAX_LOGPROB_GAP
    logs = "".join(log.read_text() for log in cluster.folder.glob("*.log"))
    assert (CHECKPOINT_LINE in logs) == (cluster.kind == "gdn")
