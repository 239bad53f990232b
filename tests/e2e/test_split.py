"""A prefill pod and a decode pod."""

import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.agreement import check_cluster
from tests.support.client import compared_tokens, same_output, wait_for
from tests.support.prompts import tokens
from tests.support.real import TAMPERING, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

GROUPS = [
    {"name": "prefill", "role": "prefill", "pods": 1, "vllm_flags": ["--max-num-batched-tokens", "512"]},
    {"name": "decode", "role": "decode", "pods": 1, "vllm_flags": ["--max-num-seqs", "32"]},
]


@pytest.fixture(scope="module", params=["gdn", "mamba2"])
def cluster(request, tmp_path_factory, tiny_model):
    folder, flags = tmp_path_factory.mktemp("split"), ["--max-model-len", "8192", *TAMPERING]
    settings = {"tier": "host", "host_memory": "256MiB", "pod_groups": GROUPS}
    with real_cluster(folder, tiny_model(request.param), flags, **settings) as client:
        client.decode, client.prefill = client.pods()
        yield client


def with_one_pods_answer(cluster, seed):
    """A prompt whose first tokens are not tied, and its answer from the decode pod alone."""
    for attempt in range(30):
        prompt = tokens(3000, f"{seed} {attempt}")
        if len(compared_tokens(alone := cluster.cold(prompt, pod=cluster.decode["id"]))) >= 3:
            return prompt, alone
    raise AssertionError("the model has too few decisive prompts")


def grown(before, after, *path):
    for key in path:
        before, after = before[key], after[key]
    return after - before


def test_a_cold_prompt_is_computed_once_gives_one_pods_output_and_counts_as_no_hit(cluster):
    prompt, alone = with_one_pods_answer(cluster, "cold")
    before = cluster.settle()["totals"]
    answer = cluster.greedy(prompt)
    assert (answer.prefill_pod, answer.pod, answer.reason) == (cluster.prefill["id"], cluster.decode["id"], "split")
    assert (answer.predicted, answer.cached) == (0, 0) and same_output(alone, answer)
    status = cluster.settle()
    after = status["totals"]
    print(f"the decode pod computed {grown(before, after, 'split', 'tail_tokens')} tokens")
    assert 0 < grown(before, after, "split", "tail_tokens") <= cluster.decode["match_tokens"]
    assert [grown(before, after, name) for name in ("requests", "prompt_tokens", "cached_tokens")] == [1, 3000, 0]
    assert grown(before, after, "computed", "never_seen") + grown(before, after, "computed", "evicted") == 3000
    assert grown(before, after, "hbm", "query_tokens") == 3000 and not status["problems"]
    assert not any(after["pool_faults"].values())


def test_a_chats_next_short_turn_uses_no_prefill_pod(cluster):
    def turn(*contents):
        messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]
        return cluster.post("/v1/chat/completions", messages=messages, max_tokens=4)

    document = secrets.token_hex(1500)
    first, second = turn(document), turn(document, "It is noise.", "Are you sure?")
    assert (first.prefill_pod, second.prefill_pod, second.pod) == (cluster.prefill["id"], None, first.pod)
    assert second.predicted == second.cached > first.body["usage"]["prompt_tokens"] - 64


def test_a_split_prompt_with_a_cached_start_reports_that_start_alone(cluster):
    start = tokens(1024, "start")
    cluster.complete([*start, 5])
    answer = cluster.complete(start + tokens(2000, "rest"))
    assert answer.prefill_pod and answer.predicted == answer.cached == 1024
    check_cluster(cluster)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_every_route_streams_a_split_answer_once(cluster, path):
    text = secrets.token_hex(1000)
    asked = {"input": text, "max_output_tokens": 16}
    if path != "/v1/responses":
        asked = {"messages": [{"role": "user", "content": text}], "max_tokens": 16}
    reply = cluster.http.post(path, json={"model": "tiny", "stream": True} | asked)
    assert (reply.status_code, reply.headers["x-warmpod-prefill-pod"]) == (200, cluster.prefill["id"])
    assert sum(map(reply.text.count, ["data: [DONE]", "event: response.created", "event: message_start"])) == 1
    assert cluster.post(path, cache_salt="another", **asked).cached == 0


def test_several_choices_share_one_prefill(cluster):
    answer = cluster.complete(tokens(2000, "choices"), n=3, temperature=1, max_tokens=4, min_tokens=4)
    assert answer.prefill_pod and (len(answer.body["choices"]), answer.cached) == (3, 0)
    assert answer.body["usage"]["completion_tokens"] == 12


def test_pages_move_in_mid_prompt_and_the_answer_outlives_the_prefill_pod(cluster, tmp_path):
    def split_totals():
        return cluster.status()["totals"]["split"]

    (prompt, alone), gate = with_one_pods_answer(cluster, "killed"), tmp_path / "gate"
    cluster.settle()
    before = split_totals()
    with ThreadPoolExecutor(1) as thread:
        answering = thread.submit(cluster.greedy, prompt, headers={"x-tamper": f"hold-prefill {gate}"})
        try:
            wait_for(gate.exists)
            wait_for(lambda: split_totals()["read_ahead_bytes"] > before["read_ahead_bytes"])
        finally:
            os.killpg(cluster.prefill["pid"], signal.SIGKILL)
        answer = answering.result()
    assert (answer.prefill_pod, answer.pod, answer.cached) == (None, cluster.decode["id"], 0)
    assert same_output(alone, answer)
    wait_for(lambda: split_totals()["failed"] == before["failed"] + 1)
