"""The stages that time restores. They give figures, and fail only if they did not measure what they name."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, pairwise

from scripts.gpu_check.clusters import MODEL_NAME
from scripts.gpu_check.outputs import MAX_RECOMPUTED_TOKENS
from tests.support.prompts import tokens

MAX_LONG_PROMPTS = 12
SAVE_S = 0.5  # for another connector's saves, which status does not wait for
GREEDY = {"model": MODEL_NAME, "temperature": 0}


def _first_token(cluster, prompt):
    """Returns the seconds, and the tokens that hit."""
    cluster.settle()
    started = time.perf_counter()
    answer = cluster.complete(prompt, pod=cluster.first, settle=False)
    return time.perf_counter() - started, answer.cached


def _restored_tokens(cluster):
    return cluster.settle()["totals"]["external"]["hit_tokens"]


def restore_time(cluster):
    """The time to the first token of a long prompt: computed, on the device, and restored from host memory."""
    scale = cluster.scale
    runs = []
    min_tokens = scale.long_tokens - cluster.pods()[0]["block_tokens"] - MAX_RECOMPUTED_TOKENS
    for seed in range(scale.repeats + 1):
        prompt = tokens(scale.long_tokens, f"timed {seed}")
        computed_s, _ = _first_token(cluster, prompt)
        device_s, _ = _first_token(cluster, prompt)
        time.sleep(SAVE_S)
        cluster.reset()
        restored_s, restored_tokens = _first_token(cluster, prompt)
        assert restored_tokens >= min_tokens, f"only {restored_tokens} of {len(prompt)} tokens were restored"
        runs.append((computed_s, device_s, restored_s))
    # The first run may compile kernels.
    computed_s, device_s, restored_s = map(statistics.median, zip(*runs[1:], strict=True))
    return {
        "restored_tokens": restored_tokens,
        "computed_s": round(computed_s, 4),
        "device_hit_s": round(device_s, 4),
        "restored_s": round(restored_s, 4),
        "of_computing": round(restored_s / computed_s, 3),
    }


def _stream_gaps(cluster, seed):
    body = {"prompt": tokens(16, seed), "max_tokens": cluster.scale.stream_tokens, "ignore_eos": True, "stream": True}
    headers = {"x-warmpod-pod": cluster.first}
    with cluster.http.stream("POST", "/v1/completions", json=body | GREEDY, headers=headers) as reply:
        arrivals = [time.perf_counter() for line in reply.raise_for_status().iter_lines() if '"choices"' in line]
    return [later - earlier for earlier, later in pairwise(arrivals)]


def _gaps_beside(cluster, prompts):
    """The gaps between the tokens of some streams, while these prompts are sent in turn."""
    threads = ThreadPoolExecutor(cluster.scale.streams)
    streams = [threads.submit(_stream_gaps, cluster, seed) for seed in range(cluster.scale.streams)]
    threads.shutdown(wait=False)
    for prompt in cycle(prompts):
        cluster.complete(prompt, pod=cluster.first, settle=False)
        if all(stream.done() for stream in streams):
            break
    gaps = sorted(gap for stream in streams for gap in stream.result())
    return {"mean_ms": round(1000 * statistics.mean(gaps), 2), "p99_ms": round(1000 * gaps[len(gaps) * 99 // 100], 2)}


def _more_than_the_device_holds(cluster):
    """Sent in turn, each of these has left the device by the time that it comes again."""
    prompts = []
    for seed in range(MAX_LONG_PROMPTS):
        prompts.append(tokens(cluster.scale.long_tokens, f"cycled {seed}"))
        cluster.complete(prompts[-1], pod=cluster.first)
        if cluster.settle()["pods"][0]["cache_fill"] > 0.9:
            break
    for seed in range(2):
        prompts.append(tokens(cluster.scale.long_tokens, f"overflow {seed}"))
        cluster.complete(prompts[-1], pod=cluster.first)
    return prompts


def token_gaps(cluster):
    """The time between tokens: alone, beside long prompts that hit on the device, and beside their restores."""
    cluster.reset()
    prompts = _more_than_the_device_holds(cluster)
    alone = _gaps_beside(cluster, [])
    beside_hits = _gaps_beside(cluster, prompts[-1:])
    before = _restored_tokens(cluster)
    beside_restores = _gaps_beside(cluster, prompts)
    restored_tokens = _restored_tokens(cluster) - before
    assert restored_tokens, "nothing was restored while the streams ran"
    return {
        "alone": alone,
        "beside_hits": beside_hits,
        "beside_restores": beside_restores,
        "restored_tokens": restored_tokens,
    }


STAGES = [restore_time, token_gaps]
