import json
import subprocess
from statistics import median

import pytest

from tests.support.placed import message
from tests.support.real import WARMPOD, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]
PAGES, BLOCK_TOKENS = 60, 384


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
    options = ["--pods", 2, "--pages", PAGES, "--page-tokens", BLOCK_TOKENS, "--step-tokens", 2048, "--rate", 0.01]
    for name in ("prefill_tokens_per_s", "step_s"):
        options += ["--" + name.replace("_", "-"), median(pod[name] for pod in status["pods"])]
    command = [WARMPOD, "simulate", trace, "--policy", "warmpod-device", "--json", *options]
    [row] = json.loads(subprocess.check_output(list(map(str, command))))
    real_tokens = sum(answer.cached for answer in answers)
    print(f"{row['hit_tokens']} hit tokens simulated, {real_tokens} real, {evicted} evicted")
    assert row["prompt_tokens"] == sum(answer.body["usage"]["prompt_tokens"] for answer in answers)
    assert row["hit_tokens"] == pytest.approx(real_tokens, rel=0.01)
