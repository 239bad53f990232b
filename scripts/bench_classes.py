"""Classes, limits and batch jobs on two real pods and two routers: python -m scripts.bench_classes [PART...]

floods  Chats beside batch floods that fill every slot, against the same chats with one slot free on each pod.
limits  A tenant that offers three times its tokens a minute, and the chats of another beside it.
batch   `warmpod batch`, killed halfway and run again, against `vllm run-batch` with the same cores and cache.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random
from statistics import quantiles

import aiohttp

from cluster.cli.tiny_model import write_tiny_model
from cluster.launch.ray_cluster import LOOPBACK_ONLY, NO_REPORTS
from tests.support.agreement import read_log
from tests.support.batches import run_killed_halfway, shuffled_batch, unavoidable_tokens
from tests.support.prompts import tokens
from tests.support.real import real_cluster

PODS = 2
SLOTS = 8
FLOOD_TENANTS = ("one", "two", "three")
FLOOD_ANSWER_TOKENS = 400
CHAT_TOKENS = 300
CHAT_ANSWER_TOKENS = 16
LIMIT = 30_000
LIMITED_TOKENS = 500
TENANTS = {name: {"keys": name, "class": "batch"} for name in FLOOD_TENANTS}
TENANTS |= {"chat": {"keys": "chat", "class": "interactive"}, "other": "other"}
TENANTS |= {"limited": {"keys": "limited", "tokens_per_minute": LIMIT}}
SETTINGS = {"pods": PODS, "routers": 2, "tier": "host", "api_key": "api", "admin_key": "admin", "tenants": TENANTS}
PREFIXES = 40
PREFIX_TOKENS = 1024
SUFFIX_TOKENS = 128
# The tiny hybrid's cache. A prefix takes its pages and one checkpoint, and a running request two states and two pages.
PAGE_TOKENS = 384
MAMBA_GROUPS = 3
PREFIX_PAGES = PREFIX_TOKENS // PAGE_TOKENS + 1 + MAMBA_GROUPS
PAGES = PREFIXES // 4 * PREFIX_PAGES + PODS * SLOTS * (2 * MAMBA_GROUPS + 2)
PAGE_BYTES = PAGE_TOKENS * 512
seeds = count()


async def stream(http, key, prompt_tokens, answer_tokens, on_token=lambda: None, pod=None, **more):
    """Returns the time to the first token, or None after a refusal."""
    body = {"model": "tiny", "prompt": tokens(prompt_tokens, next(seeds)), "max_tokens": answer_tokens} | more
    headers = {"x-api-key": key} | ({"x-warmpod-pod": pod} if pod else {})
    sent_at = time.monotonic()
    ttft_s = None
    async with http.post("/v1/completions", json=body | {"ignore_eos": True, "stream": True}, headers=headers) as reply:
        if reply.status == 429:
            return None
        reply.raise_for_status()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                ttft_s = ttft_s or time.monotonic() - sent_at
                on_token()
    return ttft_s


async def chats(http, key, number, pause_s):
    """One at a time. Returns their P90 TTFT."""
    rng = Random(0)
    ttfts_s = []
    for _ in range(number):
        await asyncio.sleep(rng.uniform(0, 2 * pause_s))
        ttfts_s.append(await stream(http, key, CHAT_TOKENS, CHAT_ANSWER_TOKENS))
    return quantiles(ttfts_s, n=10)[8]


async def beside_floods(cluster, floods, number, chat_key="chat"):
    """Each flood stream is its key and its further options. Returns the chats' P90 TTFT, and the floods' tokens/s."""
    before = cluster.settle()["totals"]
    flood_tokens = Counter()

    async def flood(place, key, options):
        answer_tokens = FLOOD_ANSWER_TOKENS * (place + 1) // len(floods)  # so that they do not all end together
        while True:
            await stream(http, key, 100, answer_tokens, lambda: flood_tokens.update([key]), **options)
            answer_tokens = FLOOD_ANSWER_TOKENS

    async with aiohttp.ClientSession(cluster.url, connector=aiohttp.TCPConnector(limit=0)) as http:
        tasks = [asyncio.create_task(flood(place, *each)) for place, each in enumerate(floods)]
        await asyncio.sleep(3)
        flood_tokens.clear()
        began_at = time.monotonic()
        p90_s = await chats(http, chat_key, number, pause_s=0.4)
        tokens_per_s = flood_tokens.total() / (time.monotonic() - began_at)
        for task in tasks:
            assert not task.done(), task.exception()
            task.cancel()
    after = cluster.settle()["totals"]
    return p90_s, tokens_per_s, *(after[name] - before[name] for name in ("preemptions", "recomputed_tokens"))


def bench_floods(cluster, chat_count):
    flex = {"service_tier": "flex"}
    one_free = [("admin", flex | {"pod": pod["id"]}) for pod in cluster.pods() for _ in range(SLOTS - 1)]
    cases = {
        "one slot free": (one_free, "chat"),
        "three tenants": ([(tenant, {}) for tenant in FLOOD_TENANTS] * 16, "chat"),
        "its own key": ([("chat", flex)] * 48, "chat"),
        "one slot free, again": (one_free, "chat"),
        "no classes": ([("api", {})] * 48, "api"),
    }
    asyncio.run(beside_floods(cluster, one_free, 3))
    baseline = None
    for name, (floods, chat_key) in cases.items():
        number = chat_count if chat_key == "chat" else 5
        p90_s, tokens_per_s, preemptions, recomputed = asyncio.run(beside_floods(cluster, floods, number, chat_key))
        baseline = baseline or (p90_s, tokens_per_s)
        print(
            f"{name:<21} P90 TTFT {1000 * p90_s:.0f} ms ({p90_s / baseline[0]:.2f}x),",
            f"floods {tokens_per_s:.0f} tokens/s ({tokens_per_s / baseline[1]:.2f}x),",
            f"{preemptions} preemptions computed {recomputed} tokens again",
            flush=True,
        )


async def beside_limited(url, times_limit, seconds):
    """Returns the other tenant's P90 TTFT, and the limited one's tokens a minute."""
    pause_s = 60 * LIMITED_TOKENS / (times_limit * LIMIT)
    async with aiohttp.ClientSession(url) as http:
        other = asyncio.create_task(chats(http, "other", round(seconds / 1.2), pause_s=1))
        began_at = time.monotonic()
        requests = []
        for number in range(round(seconds / pause_s)):
            await asyncio.sleep(began_at + number * pause_s - time.monotonic())
            requests.append(asyncio.create_task(stream(http, "limited", LIMITED_TOKENS - 1, 1)))
        served = sum(ttft_s is not None for ttft_s in await asyncio.gather(*requests))
        return await other, served * LIMITED_TOKENS * 60 / seconds


def bench_limits(cluster):
    within_s, _ = asyncio.run(beside_limited(cluster.url, 0.95, 40))
    time.sleep(60)  # until those tokens no longer count
    beyond_s, tokens_per_minute = asyncio.run(beside_limited(cluster.url, 3, 120))
    print(f"Offered 3x its limit, a tenant got {tokens_per_minute / LIMIT:.2f}x its limit.")
    print(
        f"Another's P90 TTFT was {1000 * beyond_s:.0f} ms, {beyond_s / within_s:.2f}x that beside one within its limit."
    )


def run_batch(folder, file):
    """Returns the seconds that `vllm run-batch` took, and the tokens that it computed."""
    command = [Path(sys.executable).with_name("vllm"), "run-batch", "-i", file, "-o", folder / "vllm.jsonl"]
    command += ["--model", folder / "model", "--served-model-name", "tiny", "--enforce-eager", *cache_flags(1)]
    command += ["--enable-prefix-caching", "--prefix-match-unit", "16", "--enable-prompt-tokens-details"]
    environment = os.environ | NO_REPORTS | LOOPBACK_ONLY | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    began_at = time.monotonic()
    run = subprocess.run(command, env=environment | {"TORCH_COMPILE_DISABLE": "1"}, capture_output=True, text=True)
    took_s = time.monotonic() - began_at
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    rows = [row["response"]["body"]["usage"] for row in read_log(folder / "vllm.jsonl")]
    return took_s, sum(row["prompt_tokens"] - row["prompt_tokens_details"]["cached_tokens"] for row in rows)


def cache_flags(engines):
    flags = ["--max-num-seqs", PODS * SLOTS // engines, "--num-gpu-blocks-override", PAGES // engines]
    return [*map(str, flags), "--max-model-len", "2048", "--kv-cache-memory-bytes", "256M"]


def bench_batch(folder, prompts):
    lines = shuffled_batch(prompts, PREFIXES, PREFIX_TOKENS, SUFFIX_TOKENS)
    (folder / "batch.jsonl").write_text("".join(lines))
    (folder / "one.jsonl").write_text(lines[0])
    settings = SETTINGS | {"host_memory": PAGES * PAGE_BYTES // PODS}  # it can only repeat what the device holds
    with real_cluster(folder, str(folder / "model"), cache_flags(PODS), **settings) as cluster:
        assert cluster.pods()[0]["block_tokens"] == PAGE_TOKENS
        unavoidable = unavoidable_tokens(cluster, lines)
        began_at = time.monotonic()
        rows, computed = run_killed_halfway(cluster, folder / "batch.jsonl", folder / "answers.jsonl", "api")
        ours_s = time.monotonic() - began_at
        print("Computed tokens, by cause:", cluster.status()["totals"]["computed"])
    assert sorted(row["custom_id"] for row in rows if not row["error"]) == sorted(map(str, range(prompts)))
    print(f"warmpod batch   {ours_s:.0f} s, {computed / unavoidable:.3f}x the unavoidable tokens", flush=True)
    starting_s, _ = run_batch(folder, folder / "one.jsonl")
    theirs_s, computed = run_batch(folder, folder / "batch.jsonl")
    theirs_s -= starting_s
    print(f"vllm run-batch  {theirs_s:.0f} s after its start, {computed / unavoidable:.3f}x the unavoidable tokens")
    print(f"warmpod batch is {theirs_s / ours_s:.2f}x as fast")


def main(parts, chats, prompts):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tiny_model("gdn", folder / "model")
        if {"floods", "limits"} & set(parts):
            with real_cluster(folder, str(folder / "model"), ["--max-num-seqs", str(SLOTS)], **SETTINGS) as cluster:
                if "floods" in parts:
                    bench_floods(cluster, chats)
                if "limits" in parts:
                    bench_limits(cluster)
        if "batch" in parts:
            bench_batch(folder, prompts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["floods", "limits", "batch"])
    parser.add_argument("--chats", type=int, default=30)
    parser.add_argument("--prompts", type=int, default=2000)
    main(**vars(parser.parse_args()))
