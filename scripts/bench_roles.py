"""The time between tokens on two real pods, with roles and without: python -m scripts.bench_roles

Streams run while long cold prompts arrive at random. Every set-up gets the same arrivals, at a rate that keeps one pod
busy for a given share of the time. The last set-up is what an operator would try first: no roles, and small chunks.
"""

import argparse
import asyncio
import tempfile
import time
from itertools import count, pairwise
from pathlib import Path
from random import Random
from statistics import fmean, median, quantiles

import aiohttp

from cluster.cli.tiny_model import write_tiny_model
from tests.support.prompts import tokens
from tests.support.real import real_cluster

ROLES = [{"name": role, "role": role, "pods": 1} for role in ("prefill", "decode")]
SETUPS = {
    "no roles": {"pods": 2},
    "roles": {"pod_groups": ROLES},
    "no roles, 256-token chunks": {"pods": 2, "flags": ["--max-num-batched-tokens", "256"]},
}
STREAM_TOKENS = 400


async def token_times(http, prompt, answer_tokens):
    body = {"model": "tiny", "prompt": prompt, "max_tokens": answer_tokens, "ignore_eos": True, "stream": True}
    async with http.post("/v1/completions", json=body) as reply:
        return [time.monotonic() async for line in reply.content if line.startswith(b"data: {")]


async def measure(url, streams, prompts, prompt_tokens, mean_pause_s):
    streamed = []
    first_tokens_s = []
    rng = Random(0)
    seeds = count()

    async def keep_streaming():
        while len(first_tokens_s) < prompts:
            streamed.append(await token_times(http, tokens(40, next(seeds)), STREAM_TOKENS))

    async def ask_long(seed):
        sent = time.monotonic()
        first, *_ = await token_times(http, tokens(prompt_tokens, f"long {seed}"), 8)
        first_tokens_s.append(first - sent)
        ended.append(first)

    ended = []
    async with aiohttp.ClientSession(url, raise_for_status=True) as http, asyncio.TaskGroup() as tasks:
        for _ in range(streams):
            tasks.create_task(keep_streaming())
        for seed in range(prompts):
            await asyncio.sleep(rng.expovariate(1 / mean_pause_s))
            tasks.create_task(ask_long(seed))
    gaps_s = [later - earlier for times in streamed for earlier, later in pairwise(times) if later < max(ended)]
    p99_s = quantiles(gaps_s, n=100)[98]
    return {
        "P50 between tokens": median(gaps_s),
        "P99 between tokens": p99_s,
        "long prompts' TTFT": fmean(first_tokens_s),
    }


def prefill_s(cluster, prompt_tokens):
    """It also warms each pod up."""
    for pod in cluster.pods():
        cluster.complete(tokens(prompt_tokens, f"warm {pod['id']}"), pod=pod["id"])
    started = time.monotonic()
    cluster.complete(tokens(prompt_tokens, "timed"), settle=False)
    return time.monotonic() - started


def main(streams, prompts, prompt_tokens, busy_share):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tiny_model("gdn", folder / "model")
        baseline = mean_pause_s = None
        for setup, settings in SETUPS.items():
            with real_cluster(folder, str(folder / "model"), tier="host", **settings) as cluster:
                alone_s = prefill_s(cluster, prompt_tokens)
                mean_pause_s = mean_pause_s or alone_s / busy_share
                result = asyncio.run(measure(cluster.url, streams, prompts, prompt_tokens, mean_pause_s))
            baseline = baseline or result
            figures = (
                f"{name} {value * 1000:.0f} ms ({value / baseline[name]:.2f}x)" for name, value in result.items()
            )
            print(f"{setup:<28}", ", ".join(figures), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--prompts", type=int, default=20)
    parser.add_argument("--prompt-tokens", type=int, default=6000)
    parser.add_argument("--busy-share", type=float, default=0.7)
    main(**vars(parser.parse_args()))
