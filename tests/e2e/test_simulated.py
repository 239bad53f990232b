import json
import subprocess
from random import Random
from statistics import median

import pytest

from cluster.cli.tiny_model import write_tiny_model
from tests.support.kube_api import upstream_files
from tests.support.placed import message
from tests.support.real import WARMPOD, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]
PAGES, BLOCK_TOKENS = 60, 384
PAGE_BYTES = 196_608  # of the tiny hybrid
TAU_BENCH = ("https://github.com/sierra-research/tau-bench", "WARMPOD_TEST_TAU_BENCH_CLONE")


def simulate(trace, status, *more):
    """With the pods' own speeds, since they decide which checkpoints are worth a step."""
    options = ["--pods", 2, "--pages", PAGES, "--page-tokens", BLOCK_TOKENS, "--page-mib", PAGE_BYTES / 2**20]
    options += ["--step-tokens", 2048, "--rate", 0.01, *more]
    for name in ("prefill_tokens_per_s", "step_s"):
        options += ["--" + name.replace("_", "-"), median(pod[name] for pod in status["pods"] if pod[name])]
    return json.loads(subprocess.check_output(list(map(str, [WARMPOD, "simulate", trace, "--json", *options]))))


def test_the_simulators_hits_are_within_one_percent_of_a_real_run_of_the_same_trace(tmp_path, tiny_model):
    flags = ["--num-gpu-blocks-override", PAGES + 1, "--block-size", BLOCK_TOKENS, "--max-model-len", 8192]
    trace, answers = tmp_path / "trace.jsonl", []
    # Each system prompt ends far past a block edge, so that it is worth a checkpoint however fast the machine is.
    chats = [[message("system", number % 3, 700 + BLOCK_TOKENS * (number % 3))] for number in range(12)]
    with real_cluster(tmp_path, tiny_model("gdn"), flags, pods=2, record=str(trace)) as cluster:
        for turn in range(5):
            for number, messages in enumerate(chats):
                messages.append(message("user", f"{number} {turn}", 60 + 25 * number))
                answers.append(cluster.post("/v1/chat/completions", messages=messages, max_tokens=2, ignore_eos=True))
                messages.append(message("assistant", f"{turn} {number}", 90))
        status = cluster.settle()
    evicted = status["totals"]["computed"]["evicted"]
    assert evicted > 2000 and messages[0]["content"][:20] not in trace.read_text()
    [row] = simulate(trace, status, "--policy", "warmpod-device")
    real_tokens = sum(answer.cached for answer in answers)
    print(f"{row['hit_tokens']} hit tokens simulated, {real_tokens} real, {evicted} evicted")
    assert row["prompt_tokens"] == sum(answer.body["usage"]["prompt_tokens"] for answer in answers)
    assert row["hit_tokens"] == pytest.approx(real_tokens, rel=0.01)


def airline_chats():
    """Sierra's record (MIT) of GPT-4o as an airline's agent, with its tool calls. A model played the customers."""
    [text] = upstream_files(TAU_BENCH, "main", "historical_trajectories/gpt-4o-airline.json")
    return [run["traj"] for run in json.loads(text)[:16]]


def made_up_chats():
    """For a machine that cannot fetch the others."""
    roles = ["user", "assistant"] * 6
    return [
        [message("system", number % 3, 1000), *(message(role, f"{number} {at}", 300) for at, role in enumerate(roles))]
        for number in range(12)
    ]


def interleaved_requests(chats, turns=10, salts=4):
    """The request before each of a chat's first answers. The chats take their turns in a random order.

    They have several salts. With one prefix for all, the first few requests decide whether the second pod is ever used,
    and a router sends those before it has measured the pods.
    """
    waiting = [[chat[:at] for at, each in enumerate(chat) if each["role"] == "assistant"][:turns] for chat in chats]
    order = [number for number, requests in enumerate(waiting) for _ in requests]
    Random(0).shuffle(order)
    return [{"messages": waiting[chat].pop(0), "max_tokens": 2, "cache_salt": str(chat % salts)} for chat in order]


@pytest.mark.parametrize(
    ("chats", "kind", "host_pages"),
    [(airline_chats, "gdn", 0), (airline_chats, "gdn", 90), (airline_chats, "attention", 0), (made_up_chats, "gdn", 0)],
)
def test_the_hit_rate_from_a_log_is_within_three_points_of_what_real_pods_then_get(tmp_path, chats, kind, host_pages):
    bodies = interleaved_requests(chats())
    model, log, trace = tmp_path / "model", tmp_path / "log.jsonl", tmp_path / "trace.jsonl"
    write_tiny_model(kind, model, "HuggingFaceTB/SmolLM2-135M-Instruct")
    log.write_text("".join(json.dumps(body) + "\n" for body in bodies))
    subprocess.run([WARMPOD, "trace", log, "--model", model, "--output", trace], check=True)

    pages, mamba_groups = (PAGES, 3) if kind == "gdn" else (PAGES // 2, 0)
    flags = ["--num-gpu-blocks-override", pages + 1, "--block-size", BLOCK_TOKENS, "--max-model-len", 10_000]
    tier = {"tier": "host", "host_memory": f"{host_pages * PAGE_BYTES}B"} if host_pages else {}
    with real_cluster(tmp_path, str(model), flags, pods=2, **tier) as cluster:
        answers = [cluster.post("/v1/chat/completions", **body) for body in bodies]
        status = cluster.settle()
    prompt_tokens = sum(answer.body["usage"]["prompt_tokens"] for answer in answers)
    real_rate = sum(answer.cached for answer in answers) / prompt_tokens

    policies = "--policy", "warmpod" if host_pages else "warmpod-device", "--policy", "ceiling"
    cache = "--pages", pages, "--mamba-groups", mamba_groups, "--host-ratio", host_pages / pages
    row, ceiling = simulate(trace, status, *cache, *policies)
    rates = f"{row['hit_rate']:.1%} simulated, {real_rate:.1%} real, {ceiling['hit_rate']:.1%} at the ceiling"
    print(f"{len(bodies)} requests with {prompt_tokens} tokens: {rates}")
    assert row["prompt_tokens"] == prompt_tokens
    assert row["hit_rate"] == pytest.approx(real_rate, abs=0.03)
    assert real_rate < ceiling["hit_rate"] - 0.03, (
        "the caches are so large that a simulator with no eviction would pass"
    )
