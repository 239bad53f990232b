"""One pod of a hybrid mixture of experts, with two data-parallel ranks that step together."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import psutil
import pytest
import torch
import transformers

from tests.support.checks import REQUESTS, decisive_prompts, send_mixed
from tests.support.client import same_output, wait_for
from tests.support.open_ports import check_every_port
from tests.support.passing import cmdline_of
from tests.support.peered import HOST_ONLY, Peered
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import START_S, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

FLAGS = ["--data-parallel-size", "2", "--enable-expert-parallel", "--max-model-len", "8192"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    folder, flags = tmp_path_factory.mktemp("ranks"), [*FLAGS, "--num-gpu-blocks-override", "90"]
    with real_cluster(folder, tiny_model("moe"), flags, **HOST_ONLY | {"pods": 1, "host_memory": "64MiB"}) as client:
        yield client


def test_each_rank_has_a_row_and_half_of_the_host_memory(cluster):
    status = cluster.settle()
    first, second = status["pods"]
    assert [(row["id"], row["rank"]) for row in status["pods"]] == [(f"{first['pod']}-r{n}", n) for n in (0, 1)]
    assert (first["pid"], first["match_tokens"], status["problems"]) == (second["pid"], 16, [])
    assert first["pool"]["host_budget_bytes"] == second["pool"]["host_budget_bytes"] == 32 << 20
    assert status["totals"]["requests"] == status["totals"]["hbm"]["query_tokens"] == 0
    for name in (first["pod"], first["id"], second["id"]):
        assert cluster.http.get(f"/warmpod/pods/{name}/log").text.count("The self-test took") == 2


def test_each_rank_answers_as_the_whole_model_does_although_it_has_half_of_the_experts(cluster, tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("moe"), dtype=torch.float32)
    for rank in pod_ids(cluster):
        prompt = tokens(60, rank[-1])
        logprobs = cluster.cold(prompt, pod=rank).body["choices"][0]["logprobs"]
        answer = [int(token.removeprefix("token_id:")) for token in logprobs["tokens"]]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :]
        expected = logits.log_softmax(-1)[range(len(answer)), answer]
        # Rounding can send a token to another expert, so a few may differ by more.
        error = (expected - torch.tensor(logprobs["token_logprobs"])).abs().median()
        print(f"the median logprob differs by {error:.3f}")
        assert error < 0.1


def test_200_of_200_predictions_are_exact(cluster):
    before = cluster.settle()["totals"]
    _, answers = send_mixed(cluster, seed=1, settle=True)
    exact, hits = sum(each.predicted == each.cached for each in answers), sum(each.cached > 0 for each in answers)
    print(f"{exact} of {len(answers)} exact, with {hits} hits")
    assert exact == REQUESTS and hits > 40
    assert {answer.pod for answer in answers} == set(pod_ids(cluster))
    after = cluster.settle()["totals"]
    assert after["cached_tokens"] - before["cached_tokens"] == sum(answer.cached for answer in answers)
    assert after["computed"]["evicted"] > before["computed"]["evicted"] and not any(after["pool_faults"].values())


def test_a_chat_stays_on_its_rank(cluster):
    chats = [[{"role": "user", "content": secrets.token_hex(300)}] for _ in range(4)]
    homes = [cluster.post("/v1/chat/completions", messages=chat, max_tokens=4).pod for chat in chats]
    assert set(homes) == set(pod_ids(cluster))
    for turn in range(3):
        for chat, home in reversed(list(zip(chats, homes, strict=True))):
            chat += [{"role": "assistant", "content": "It is noise."}, {"role": "user", "content": f"Why {turn}?"}]
            answer = cluster.post("/v1/chat/completions", messages=chat, max_tokens=4)
            assert (answer.pod, answer.reason) == (home, "prefix")
            assert answer.predicted == answer.cached >= answer.body["usage"]["prompt_tokens"] - 80


class TestRanksAsPeers(Peered):
    pass


def test_no_port_gives_a_stranger_cache_prompt_or_control(cluster):
    """The silent ports are Gloo's, which takes no new member once a group has formed."""
    [guards] = check_every_port(cluster)
    assert [guard for guard in guards if guard != "silent"] == ["challenge", "challenge", "http"]


def test_a_reset_empties_one_ranks_device(cluster):
    ranks, prompt = pod_ids(cluster), tokens(840, "reset")
    for rank in ranks:
        cluster.complete(prompt, pod=rank)
    cluster.settle()
    cluster.http.post(f"/warmpod/pods/{ranks[1]}/reset").raise_for_status()
    assert [any(group["device_entries"] for group in row["cache_groups"]) for row in cluster.pods()] == [True, False]
    before = cluster.settle()["totals"]
    assert [cluster.complete(prompt, pod=rank).cached for rank in ranks] == [832, 832]
    after = cluster.settle()["totals"]
    assert [after[tier]["hit_tokens"] - before[tier]["hit_tokens"] for tier in ("hbm", "external")] == [832, 832]


def test_one_rank_restores_while_the_other_decodes(cluster):
    busy, reader = pod_ids(cluster)
    prompts = list(islice(decisive_prompts(cluster, 840, "together"), 2))
    for prompt, _ in prompts:
        cluster.complete(prompt, pod=busy)
    cluster.settle()
    body = {"model": "tiny", "prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with cluster.http.stream("POST", "/v1/completions", json=body, headers={"x-warmpod-pod": busy}) as stream:
        next(lines := stream.iter_lines())
        with ThreadPoolExecutor(2) as threads:
            answers = [threads.submit(cluster.greedy, prompt, pod=reader, settle=False) for prompt, _ in prompts]
        for (_, cold), answer in zip(prompts, answers, strict=True):
            assert answer.result().cached == 832 and same_output(cold, answer.result())
        assert cluster.pods()[0]["in_flight"] == 1 and any(lines)
    cluster.settle()  # the client has left, and its abort finds the rank


def test_vllms_metrics_appear_once_for_each_rank(cluster):
    lines, [row, _] = cluster.http.get("/metrics").text.splitlines(), cluster.pods()
    running = [line for line in lines if line.startswith("vllm:num_requests_running{")]
    assert [line.partition(",model_name")[0].partition("{")[2] for line in running] == [
        f'pod="{row["pod"]}",engine="{rank}"' for rank in (0, 1)
    ]
    assert 'warmpod_pods{state="ready"} 1.0' in lines


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_death_of_one_rank_replaces_the_whole_pod(cluster):
    old, server = pod_ids(cluster), psutil.Process(cluster.pods()[0]["pid"])
    processes = [server, *server.children(recursive=True)]
    [core] = [process for process in processes if "EngineCore_DP1" in "".join(cmdline_of(process))]
    core.kill()
    wait_for(lambda: not set(old) & set(pod_ids(cluster)), 60)
    wait_for(lambda: not any(map(is_alive, processes)))
    assert any("a worker may have been killed" in problem for problem in cluster.status()["problems"])
    wait_for(lambda: cluster.status()["state"] == "ready", START_S, pause_s=1)
    answers = [cluster.complete(tokens(840, "new"), pod=rank) for rank in pod_ids(cluster)]
    assert [(each.predicted, each.cached) for each in answers] == [(0, 0), (832, 832)]
