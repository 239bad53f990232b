"""Parts of the router and of the hook, timed in this process."""

import asyncio
import gc
import json
import os
import sys
import time
import tracemalloc
from itertools import count
from statistics import fmean, median
from unittest.mock import patch

import psutil
from msgspec import msgpack
from vllm.utils.hashing import sha256_cbor

from cluster.config.settings import Config
from cluster.index import leases
from cluster.index.mirror import Mirror, MirroredPod
from cluster.index.schema import Update
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.prefix.holders import Holders
from cluster.prefix.holdings import TIERS, Change
from cluster.prefix.keys import Prompt, prompt_keys
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.pod_info import PoolInfo, RenderSettings
from cluster.router.inflight import InflightRequests
from cluster.router.live_fleet import LiveFleet
from cluster.router.pod_watch import PodWatch
from cluster.router.tokenize import dry_run, no_engine
from cluster.router.tokenize.renderer import Renderer
from cluster.routing.plan import Planner
from cluster.routing.request import HashedPrompt, Rendering, RoutedRequest
from cluster.sim.setup import Setup
from scripts.speed.common import chat, next_turn, rng, show
from tests.support.fake import NAMES, eventually, info, running
from tests.support.prompts import tokens
from tests.support.scheduler import Engine

LAYOUT = Setup().layout(16)
PATH = "/v1/chat/completions"
ENTRIES_A_POD = 4_000_000 // 256


def keys(count):
    return [rng.getrandbits(64) for _ in range(count)]


async def stock_front(render_settings, tasks, context_tokens):
    """vLLM's own API app with no engine, which tokenizes each prompt whole."""
    with patch.object(no_engine, "plain_backend", lambda renderer: None):
        return await dry_run.DryRun.load(render_settings.model, list(render_settings.flags), tasks, context_tokens)


async def render(folder):
    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    renderer = Renderer()
    render_settings = RenderSettings(str(folder / "model"))
    await renderer.preload()
    await renderer.load(render_settings, ("generate",), 200_000)
    stock = await stock_front(render_settings, ("generate",), 200_000)

    async def ours_s(messages):
        raw = json.dumps({"messages": messages, "max_tokens": 1}).encode()
        started = time.perf_counter()
        assert (await renderer.render(render_settings, PATH, raw, json.loads(raw), [LAYOUT.scheme])).prompts
        return time.perf_counter() - started

    async def stock_s(messages):
        raw = json.dumps({"messages": messages, "max_tokens": 1}).encode()
        started = time.perf_counter()
        prompt_keys((await stock.calls(PATH, raw))[0].prompt, LAYOUT.scheme, sha256_cbor)
        return time.perf_counter() - started

    messages = chat(126_000)
    turns = [(await ours_s(next_turn(messages)), await stock_s(messages)) for _ in range(15)][4:]
    show(
        "Render, tokenize and hash the next turn of 128,000 tokens",
        *(1000 * median(each) for each in zip(*turns, strict=True)),
        "ms",
    )
    times = []
    peaks = []
    for words in (128_000, 12_800):
        times.append(1000 * median([await ours_s(next_turn(chat(words))) for _ in range(5)]))
        tracemalloc.start()
        await ours_s(next_turn(chat(words)))
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    show("10x the length of a cold prompt: time", *times, "ms")
    show("10x the length of a cold prompt: Python's memory", *peaks, "MB")


def _filled_fleet(pods):
    """Each pod holds a shared system prompt, and conversations of its own. Also returns the cost of filling it."""
    inflight = InflightRequests("router")
    mirror, store_mirror = (Mirror(None, NAMES, inflight.announce) for _ in range(2))  # they never connect
    fleet = LiveFleet(
        Config(model="fake"), mirror, store_mirror, inflight, PodWatch(mirror, None), lambda pod: True, lambda: 1
    )
    system = keys(128)
    chats = []
    holders = fleet.mirror.holders[LAYOUT] = Holders(LAYOUT)
    snapshots = []
    for _ in range(pods):
        chats.append(own := system + keys(747))
        path = own[31::32] + own[-1:], [system[-1], own[-1]]
        held = [Change(group, entries, [], tier) for tier in TIERS for group, entries in enumerate(path)]
        shares = {(0, 0): 0.16, (1, 0): 0.04, (0, 1): 0.64, (1, 1): 0.16}
        held += [Change(group, keys(int(share * ENTRIES_A_POD)), [], tier) for (group, tier), share in shares.items()]
        snapshots.append(msgpack.encode(held))
    gc.collect()
    before_bytes = psutil.Process().memory_info().rss
    started = time.perf_counter()
    for number, snapshot in enumerate(snapshots):
        pool = PoolInfo(None, True, 1, "peers", f"pod{number}")
        fleet.mirror.adopt(info(str(number), layout=LAYOUT, pool=pool, context_tokens=1 << 20))
        holders.add_pod(str(number))
        holders.apply(str(number), msgpack.decode(snapshot, type=list[Change]))
    return fleet, inflight, chats, time.perf_counter() - started, psutil.Process().memory_info().rss - before_bytes


def _deciding(pods):
    fleet, inflight, chats, load_s, grown_bytes = _filled_fleet(pods)
    planner = Planner(fleet, placing=True, short_first=True, rng=rng)
    sent = []
    gc.freeze()

    def decision_s():
        own = rng.choice(chats) + keys(20)
        prompt = HashedPrompt(16 * len(own) + 5, {LAYOUT.scheme: own}, True, own)
        request = RoutedRequest(PATH, prompt_tokens=prompt.tokens, renderings={RenderSettings(): Rendering([prompt])})
        started = time.perf_counter()
        plan = planner.plan(request, fleet.ready_for(None))
        planner.remember(request, plan)
        elapsed = time.perf_counter() - started
        sent.append(inflight.open(plan.pod.id, plan.hints, [prompt]))
        inflight.announce(plan.hints.ticket)
        if len(sent) > pods:
            inflight.close(sent.pop(0), served=True)
        return elapsed

    return decision_s, load_s, grown_bytes


async def decide(folder):
    async def alone(pods):
        """In a process of its own, whose memory is fresh."""
        script = f"from scripts.speed.inside import _filled_fleet as f; print(*f({pods})[3:])"
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, stdout=asyncio.subprocess.PIPE)
        return list(map(float, (await process.communicate())[0].split()[-2:]))

    large_s, large_bytes = await alone(256)
    small_s, small_bytes = await alone(26)
    print(f"Mirror memory at 4 million entries: {large_bytes / 256 / ENTRIES_A_POD:.0f} bytes each")
    show("10x the entries: time to load", large_s, small_s, "s")
    show("10x the entries: memory", large_bytes / 1e6, small_bytes / 1e6, "MB")
    deciders = [_deciding(pods)[0] for pods in (256, 8)]
    times = [[decision_s() for decision_s in deciders] for _ in range(2000)]
    show(
        "A decision at 256 pods and 4 million entries, against 8 pods",
        *(1000 * fmean(each) for each in zip(*times, strict=True)),
        "ms",
    )


async def events(folder):
    """A pod at 20,000 tokens/s ends ten steps a second. Each stores and evicts its blocks in three tiers."""
    url, server = start_redis(ensure_redis(print), folder)
    redis = leases.connect(url)
    for name, entries, seconds in (("a hybrid's pages of 512", 5, 10), ("attention blocks of 16", 125, 1)):
        await redis.flushall()
        mirror = Mirror(redis, NAMES, lambda ticket: None)
        pods = list(map(str, range(256)))
        updates = 10 * seconds
        mirror.holders[LAYOUT] = Holders(LAYOUT)
        for pod in pods:
            mirror.pods[pod] = MirroredPod(info(pod, layout=LAYOUT), synced=True)
            pipe = redis.pipeline()
            old = []
            mirror.holders[LAYOUT].add_pod(pod)
            for number in range(1, updates + 1):
                new = keys(entries)
                changes = [Change(0, new, old, tier) for tier in (*TIERS, 1)]
                old = new
                pipe.xadd(NAMES.updates(pod), {"update": msgpack.encode(Update(number, changes))}, id=f"{number}-0")
            await leases.renew(pipe, NAMES, "pods", pod, mirror.pods[pod].info, 600).execute()
        started = time.perf_counter()
        async with running(mirror.run()):
            await eventually(
                lambda mirror=mirror, last=updates: all(pod.latest.number == last for pod in mirror.pods.values()), 120
            )
        show(
            f"Events applied, against those of 256 pods with {name}",
            256 * updates / (time.perf_counter() - started),
            2560,
            "/s",
        )
    server.kill()


async def hook(folder):
    """vLLM's real scheduler with no model: 32 requests decode, and a prompt of 2,000 tokens comes every 20 steps."""
    groups = [("mamba", 512)] * 3 + [("full", 512)]
    seeds = count()
    engines = [Engine(groups, unit=16, blocks=2048, hook=hooked, step_tokens=8192) for hooked in (True, False)]
    engines[0].scheduler.warmpod._send = msgpack.encode
    engines[1].scheduler.kv_cache_manager.block_pool.enable_kv_cache_events = False
    totals = [0, 0]
    gc.freeze()
    for step in range(-700, 2000):
        prompt = Prompt(tokens(2000, next(seeds))) if step % 20 == 0 else None
        for place, engine in enumerate(engines):
            if prompt:
                engine.add(prompt, 640, scheduler_hints=SchedulerHints(0, True, True, [1008]))
            started = time.thread_time()
            engine.step()
            totals[place] += (time.thread_time() - started) * (step >= 0)
    print(f"The hook's share of a 10 ms step, with vLLM's events: {(totals[0] - totals[1]) / 2000 / 0.01:.1%}")
