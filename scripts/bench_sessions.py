"""Agents whose sessions are twice the host memory, on two real pods: python -m scripts.bench_sessions

Each agent sends a turn, waits for its answer, pauses, and goes on. Every set-up gets the same memory and the same
conversations. smg's engines are warmpod's pods with `--tier off` and LMCache's connector, so they get our match unit.
"""

import argparse
import asyncio
import string
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

import httpx

from cluster.cli.tiny_model import write_tiny_model
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.sim.agents import Agents
from cluster.sim.policies import NAMED
from cluster.sim.results import summarize
from cluster.sim.setup import Setup
from cluster.sim.traces import Request, Trace
from scripts.bench_pool import ONE_THREAD
from scripts.peers import LMCACHE_ENVIRONMENT, SECRET, lmcache, peer, pod_infos, relay
from tests.support.prompts import tokens
from tests.support.real import real_cluster

PODS = 2
AGENTS = 16
FIRST_TOKENS = 17_000
TURN_TOKENS = 200
TURNS = 30
ANSWER_TOKENS = 8
MEAN_PAUSE_S = 2.0
JOINING_S = 60  # the agents join one by one for this long, which is not measured
TOKEN_BYTES = 512  # of the tiny model's attention
SESSION_TOKENS = FIRST_TOKENS + TURNS * TURN_TOKENS // 2
HOST_BYTES = AGENTS * SESSION_TOKENS * TOKEN_BYTES // 2 // PODS
DEVICE_BYTES = HOST_BYTES // 2
CONTEXT_TOKENS = 24_576
STEP_TOKENS = 2048
SIMULATED_SEEDS = 10


class Turn(NamedTuple):
    sent_s: float
    ended_s: float
    prompt_tokens: int
    cached_tokens: int


class Figures(NamedTuple):
    turns_per_s: float
    hit_rate: float


def conversation(name):
    """Each turn's prompt, and the pause after it. A letter is a token."""
    rng = Random(name)
    text = "".join(rng.choices(string.ascii_letters, k=FIRST_TOKENS + TURNS * TURN_TOKENS))
    return [(text[: FIRST_TOKENS + turn * TURN_TOKENS], rng.expovariate(1 / MEAN_PAUSE_S)) for turn in range(TURNS)]


async def play(url, seconds):
    turns = []
    started_s = time.monotonic()

    async def agent(number, client):
        await asyncio.sleep(number * JOINING_S / AGENTS)
        for conversations in count():
            for prompt, pause_s in conversation(f"{number} {conversations}"):
                sent_s = time.monotonic() - started_s
                body = {"model": "tiny", "prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
                usage = (await client.post("/v1/completions", json=body)).raise_for_status().json()["usage"]
                cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
                turns.append(Turn(sent_s, time.monotonic() - started_s, usage["prompt_tokens"], cached_tokens))
                await asyncio.sleep(pause_s)

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
        agents = [asyncio.create_task(agent(number, client)) for number in range(AGENTS)]
        failed, running = await asyncio.wait(agents, timeout=JOINING_S + seconds, return_when="FIRST_EXCEPTION")
        for each in running:
            each.cancel()
        await asyncio.gather(*failed)
    measured = [turn for turn in turns if turn.sent_s >= JOINING_S]
    hit_rate = sum(turn.cached_tokens for turn in measured) / sum(turn.prompt_tokens for turn in measured)
    return Figures(sum(turn.ended_s >= JOINING_S for turn in turns) / seconds, hit_rate)


@contextmanager
def warm_cluster(folder, more_flags=(), **settings):
    flags = ["--kv-cache-memory-bytes", str(DEVICE_BYTES), "--max-num-batched-tokens", str(STEP_TOKENS), *more_flags]
    environment = ONE_THREAD | LMCACHE_ENVIRONMENT | {"WARMPOD_SECRET": SECRET}
    model = str(folder.parent / "model")
    with real_cluster(folder, model, flags, environment=environment, pods=PODS, **settings) as cluster:
        for pod in cluster.pods():
            cluster.complete(tokens(3000, pod["id"]), pod=pod["id"], max_tokens=ANSWER_TOKENS)
        yield cluster


def measured_setup(cluster):
    """What the simulator needs to know of these pods. Two cold prompts show how a token's cost grows."""
    pod = cluster.pods()[0]
    token_s = []
    for length in (FIRST_TOKENS // 4, FIRST_TOKENS):
        prompt = tokens(length, length)
        cluster.settle()
        started_s = time.perf_counter()
        cluster.complete(prompt, settle=False)
        token_s.append((time.perf_counter() - started_s) / length)
    growth_s = max(token_s[1] - token_s[0], 1e-9) / (FIRST_TOKENS * 3 / 8)  # for each token of context
    first_token_s = token_s[0] - growth_s * FIRST_TOKENS / 8
    page_bytes = pod["block_tokens"] * TOKEN_BYTES
    return Setup(
        pods=PODS,
        pages=DEVICE_BYTES // page_bytes,
        page_tokens=pod["block_tokens"],
        page_mib=page_bytes / 2**20,
        host_ratio=HOST_BYTES / DEVICE_BYTES,
        disk_ratio=8 * HOST_BYTES / DEVICE_BYTES,
        prefill_tokens_per_s=1 / first_token_s,
        doubling_tokens=round(first_token_s / growth_s),
        step_s=pod["step_s"],
        step_tokens=STEP_TOKENS,
    )


def simulate(policy, setup, seconds, seed, unit_tokens=16):
    sessions = []
    for number in range(AGENTS):
        at_s = 0.0
        requests = []
        for prompt, pause_s in conversation(f"{number} {seed}"):
            keys = list(range(len(prompt) // unit_tokens))
            requests.append(Request(at_s, len(prompt), ANSWER_TOKENS, keys))
            at_s += pause_s
        sessions.append(requests)
    agents = Agents(NAMED[policy], Trace(unit_tokens, sessions, timed=False), setup)
    for number in range(AGENTS):
        agents.join(number * JOINING_S / AGENTS)
    agents.run_until(JOINING_S + seconds)
    result = summarize(policy, agents.turns, agents.router.fleet.gaps, JOINING_S, JOINING_S + seconds)
    return Figures(result.turns_per_s, result.hit_rate)


def run_warmpod(folder, disk_folder, seconds):
    """Returns the real figures, the simulated ones, and the pods' block."""
    disk = {"disk_cache": str(disk_folder)} if disk_folder else {}
    with warm_cluster(folder, tier="host", host_memory=HOST_BYTES, **disk) as cluster:
        setup = measured_setup(cluster)
        real = asyncio.run(play(cluster.url, seconds))
    policy = "warmpod+disk" if disk else "warmpod"
    replays = [simulate(policy, setup, seconds, seed) for seed in range(SIMULATED_SEEDS)]
    return real, Figures(*map(fmean, zip(*replays, strict=True))), setup.page_tokens


def run_smg(folder, disk_folder, seconds, block_tokens):
    with ExitStack() as stack:
        redis_url, server = start_redis(ensure_redis(print), folder)
        stack.callback(server.kill)
        flags = stack.enter_context(lmcache(folder, block_tokens, PODS * HOST_BYTES, disk_folder))
        cluster = stack.enter_context(warm_cluster(folder, flags, redis=redis_url))
        workers = [relay(info.url) for info in pod_infos(cluster, redis_url)]
        router = stack.enter_context(peer("smg", workers, "--policy", "cache_aware"))
        return asyncio.run(play(router.url, seconds))


def main(seconds, tiers):
    with tempfile.TemporaryDirectory() as root:
        write_tiny_model("gdn", Path(root, "model"), context_tokens=CONTEXT_TOKENS)
        for tier in tiers:
            folder = Path(root, tier)
            folder.mkdir()
            disk_folder = folder / "disk" if tier == "disk" else None
            ours, simulated, block_tokens = run_warmpod(folder, disk_folder, seconds)
            show(f"warmpod, {tier}", ours)
            show(f"warmpod, {tier}, simulated", simulated)
            theirs = run_smg(folder, disk_folder, seconds, block_tokens)
            show(f"smg with LMCache, {tier}", theirs)
            print(f"warmpod completes {ours.turns_per_s / theirs.turns_per_s:.2f}x the turns", flush=True)


def show(name, figures):
    print(f"{name:<28}{figures.turns_per_s:5.2f} turns/s, hit rate {figures.hit_rate:.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="that are measured, of each set-up")
    parser.add_argument("--tiers", nargs="+", choices=["host", "disk"], default=["host", "disk"])
    main(**vars(parser.parse_args()))
