"""Classes, limits and a batch job on two real pods with two routers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.agreement import check_cluster, read_log
from tests.support.batches import run_killed_halfway, shuffled_batch, unavoidable_tokens
from tests.support.client import compared_tokens, same_output, wait_for
from tests.support.prompts import tokens
from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

SLOTS = 2
TENANTS = {
    "chat": {"keys": "chat", "class": "interactive"},
    "jobs": {"keys": "jobs", "class": "batch"},
    "limited": {"keys": "limited", "tokens_per_minute": 1000},
}
seeds = count()


@pytest.fixture(scope="module", params=["gdn", "mamba2"])
def cluster(request, tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("classes")
    flags = ["--max-num-seqs", str(SLOTS), "--num-gpu-blocks-override", "26"]
    flags += ["--max-model-len", "4096"]
    # With 16 bits, the logprobs of a long answer of Mamba2's differ between any decode and a prefill of its tokens.
    flags += ["--dtype", "float32"] if request.param == "mamba2" else []
    settings = {"pods": 2, "routers": 2, "tier": "host", "admin_key": "admin", "access_log": str(folder / "access.log")}
    with real_cluster(folder, tiny_model(request.param), flags, tenants=TENANTS, **settings) as client:
        client.tolerance = 0.01 if request.param == "mamba2" else 0.15
        client.log = folder / "access.log"
        client.block_tokens = client.pods()[0]["block_tokens"]
        client.pod = client.pods()[0]["id"]
        yield client


def chat(cluster, prompt_tokens=40, **options):
    return cluster.complete(tokens(prompt_tokens, next(seeds)), settle=False, service_tier="priority", **options)


def long_answer(cluster, prompt, **options):
    return cluster.greedy(prompt, settle=False, max_tokens=3 * cluster.block_tokens, service_tier="flex", **options)


def chosen_logprobs(answer):
    return answer.body["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize("lacks", ["a slot", "memory"])
def test_a_preempted_answer_equals_its_undisturbed_run_and_computes_at_most_one_block_again(cluster, lacks):
    """Only one token is allowed at each place, so that no near tie ends the comparison. The logprobs show the state."""
    block = cluster.block_tokens
    prompts = (
        [tokens(200, number) for number in range(SLOTS)] if lacks == "a slot" else [tokens(7 * block + 100, "long")]
    )
    forced = {"pod": cluster.pod, "allowed_token_ids": [65]}
    undisturbed = [long_answer(cluster, prompt, cache_salt="apart", **forced) for prompt in prompts]
    before = cluster.settle()["totals"]
    logged = len(read_log(cluster.log))
    with ThreadPoolExecutor() as threads:
        answers = [threads.submit(long_answer, cluster, prompt, **forced) for prompt in prompts]
        while not any(answer.done() for answer in answers):
            threading.Event().wait(0.7)
            chat(cluster, 40 if lacks == "a slot" else 10 * block + 100, pod=cluster.pod)
    after = cluster.settle()["totals"]
    preemptions, recomputed = (after[name] - before[name] for name in ("preemptions", "recomputed_tokens"))
    print(f"{preemptions} preemptions computed {recomputed} tokens again, in blocks of {cluster.block_tokens}")
    assert preemptions >= 2 and recomputed <= preemptions * cluster.block_tokens
    assert sum(line["preemptions"] for line in read_log(cluster.log)[logged:]) == preemptions
    for expected, answer in zip(undisturbed, answers, strict=True):
        errors = [abs(a - b) for a, b in zip(chosen_logprobs(expected), chosen_logprobs(answer.result()), strict=True)]
        print(f"the largest difference of {len(errors)} logprobs is {max(errors):.3f}")
        assert max(errors) < cluster.tolerance
    assert not any(after["pool_faults"].values())


def test_preempted_greedy_answers_have_the_tokens_of_their_undisturbed_runs(cluster):
    prompts = [tokens(200, f"greedy {number}") for number in range(4 * SLOTS)]
    undisturbed = [cluster.cold(prompt, max_tokens=60) for prompt in prompts]
    before = cluster.settle()["totals"]["preemptions"]
    with ThreadPoolExecutor(len(prompts)) as threads:
        options = {"settle": False, "max_tokens": 60, "headers": {"authorization": "Bearer jobs"}}
        answers = [threads.submit(cluster.greedy, prompt, **options) for prompt in prompts]
        while not all(answer.done() for answer in answers):
            chat(cluster)
    assert cluster.settle()["totals"]["preemptions"] > before
    assert all(same_output(cold, answer.result()) for cold, answer in zip(undisturbed, answers, strict=True))
    assert sum(len(compared_tokens(cold)) for cold in undisturbed) > len(prompts)


def test_under_a_steady_overload_of_chats_a_batch_request_still_ends(cluster):
    ended = threading.Event()

    def keep_chatting():
        while not ended.is_set():
            chat(cluster, max_tokens=20, ignore_eos=True, pod=cluster.pod)

    with ThreadPoolExecutor(8 * SLOTS) as threads:
        chats = [threads.submit(keep_chatting) for _ in range(8 * SLOTS)]
        try:
            wait_for(lambda: sum(router["waiting"] for router in cluster.status()["routers"]))
            answer = cluster.greedy(tokens(300, "starved"), settle=False, service_tier="flex", pod=cluster.pod)
        finally:
            ended.set()
    assert answer.body["usage"]["completion_tokens"] == 16 and not any(each.exception() for each in chats)
    check_cluster(cluster, cluster.log)


def test_a_tenants_cached_tokens_cost_a_tenth_of_its_limit(cluster):
    body = {"model": "tiny", "prompt": tokens(513, "limited"), "max_tokens": 1}
    statuses = []
    for _ in range(12):
        statuses.append(cluster.http.post("/v1/completions", json=body, headers={"authorization": "Bearer limited"}))
        cluster.settle()
    # The first costs 514, and each other 51.2 + 2. A request gets in while less than 1000 is used.
    assert [reply.status_code for reply in statuses] == [200] * 11 + [429]


def test_a_batch_that_is_killed_and_run_again_has_each_answer_once_and_computes_each_prefix_once(cluster, tmp_path):
    lines = shuffled_batch(200, prefixes=10, prefix_tokens=1024, suffix_tokens=128)
    (tmp_path / "in").write_text("".join(lines))
    rows, computed = run_killed_halfway(cluster, tmp_path / "in", tmp_path / "out", "jobs")
    assert sorted(int(row["custom_id"]) for row in rows if not row["error"]) == list(range(200)) and len(rows) == 200
    ratio = computed / unavoidable_tokens(cluster, lines)
    print(f"it computed {ratio:.3f}x the unavoidable tokens")
    assert ratio <= 1.2  # the requests that were in flight at the kill are a larger share of so few
