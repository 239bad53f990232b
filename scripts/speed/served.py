"""A whole cluster on Serve's HAProxy path, with one real engine and fake ones, beside vllm-router and smg."""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from statistics import median

import aiohttp
import msgspec
import psutil
from msgspec import msgpack
from msgspec.structs import replace

from cluster.index import leases
from cluster.index.publisher import Publisher
from cluster.launch.processes import die_with_parent, free_port
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.protocol.hints import Hints
from cluster.protocol.pod_api import SECRET_HEADER
from cluster.protocol.pod_info import PodInfo, RenderSettings
from scripts.peers import peer
from scripts.speed.common import chat, message, next_turn, rng, show
from tests.support.fake import NAMES, eventually, running
from tests.support.real import real_cluster

SECRET = "benchmark"


class Bench:
    def __init__(self, cluster, redis, real_info, http):
        self.cluster, self.redis, self.real_info, self.http = cluster, redis, real_info, http
        ours = (
            each for each in cluster.command.processes() if each.name() == "haproxy" or ":router" in each.cmdline()[0]
        )
        self.ours, self.hints = list(ours), None  # those of the last request that had any

    async def ask(self, url, messages, model="fake", chunks=1, **headers):
        """Returns the status, and the seconds until the first chunk."""
        body = json.dumps({"model": model, "messages": messages, "max_tokens": 1, "stream": True}).encode()
        headers, started = headers | {"content-type": "application/json", "x-chunks": str(chunks)}, time.perf_counter()
        async with self.http.post(f"{url}/v1/chat/completions", data=body, headers=headers) as reply:
            await reply.content.readany()
            first_s = time.perf_counter() - started
            await reply.read()
            self.hints = reply.headers.get("x-hints") or self.hints
            return reply.status, first_s

    async def first_s(self, *arguments, **options):
        status, seconds = await self.ask(*arguments, **options)
        assert status == 200, status
        return seconds

    @asynccontextmanager
    async def fake_pod(self, slots):
        port = free_port()
        engine = subprocess.Popen(
            [sys.executable, "-m", "scripts.fake_engine", str(port), str(slots)], preexec_fn=die_with_parent
        )
        render_settings = RenderSettings(self.real_info.model, ("--served-model-name", "fake"))
        info = replace(
            self.real_info,
            id=f"fake-{port}",
            url=f"http://127.0.0.1:{port}",
            names=("fake",),
            render_settings=render_settings,
        )
        publisher = Publisher(self.redis, NAMES, replace(info, slots=slots, context_tokens=16384))
        async with running(publisher.run()):
            await asyncio.sleep(3)
            await eventually(lambda: self.cluster.status()["state"] == "ready", 120)
            yield info.url
            publisher.info = replace(info, state="gone")
            await publisher.flush()
        engine.kill()


def family(process):
    return [process, *process.children(recursive=True)]


def cpu_s(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def memory_mb(processes):
    return sum(process.memory_info().rss for process in processes) / 1e6


async def turn(bench):
    messages, times = chat(13_400), []
    ways = [(bench.cluster.url, {}), (bench.real_info.url, {SECRET_HEADER: SECRET})]
    for _ in range(24):
        times.append([])
        for url, headers in ways:
            times[-1].append(1000 * await bench.first_s(url, next_turn(messages), "tiny", **headers))
            await asyncio.sleep(0.2)
    show(
        "TTFT of a cached turn of 14,000 tokens, against the engine alone",
        *map(median, zip(*times[4:], strict=True)),
        "ms",
    )


async def path(bench):
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(bench.fake_pod(1000))
        rivals = {
            name: stack.enter_context(peer(name, [engine], "--policy", "cache_aware"))
            for name in ("vllm-router", "smg")
        }
        urls = {"direct": engine, "warmpod": bench.cluster.url} | {name: each.url for name, each in rivals.items()}
        processes = {"warmpod": bench.ours} | {name: family(psutil.Process(each.pid)) for name, each in rivals.items()}
        processes["proxy"] = [each for each in bench.ours if each.name() == "haproxy"]
        times, routing, serving = {name: [] for name in urls}, [], []
        for _ in range(20):
            messages = chat(6400)
            for number in range(14):
                next_turn(messages)
                for name, url in urls.items():
                    times[name] += [1000 * await bench.first_s(url, messages)][: number >= 4]
                    await asyncio.sleep(0.01)
                routing.append(1000 * msgspec.json.decode(bench.hints, type=Hints).routing_s)
                serving.append(1000 * (await bench.ask(urls["warmpod"] + "/nowhere", messages))[1])
                await asyncio.sleep(0.01)
        added = {name: median(times[name]) - median(times["direct"]) for name in urls}

        async def streams(name, count, chunks):
            async def one():
                await asyncio.sleep(rng.random() * 0.02 * count / 8)  # so that their chunks do not come in step
                await bench.first_s(urls.get(name, urls["warmpod"]), [message("user", 5)], chunks=chunks)

            before = cpu_s(processes[name])
            await asyncio.gather(*(one() for _ in range(count)))
            return cpu_s(processes[name]) - before

        chunk_us = {name: 1e6 * median([await streams(name, 32, 200) for _ in range(3)]) / 6400 for name in processes}
        for name in rivals:
            show(f"Delay added to a 40 KB chat's first chunk, against {name}", added["warmpod"], added[name], "ms")
            show(f"CPU for each streamed chunk, against {name}", chunk_us["warmpod"], chunk_us[name], "us")
        print(
            f"  Of our delay, rendering and choosing is {median(routing):.1f} ms. A 404 takes {median(serving):.1f} ms."
        )
        print(f"  Of our CPU for a chunk, {chunk_us['proxy']:.0f} us is HAProxy's.")
        few = await streams("warmpod", 32, 200), memory_mb(bench.ours)
        show("10x the streams: CPU", await streams("warmpod", 320, 200), few[0], "s")
        show("10x the streams: the routers' memory", memory_mb(bench.ours), few[1], "MB")


async def overload(bench, slots=16, chunks=26, seconds=20):
    """Requests come at a steady rate, however many are answered. Each takes a slot for half a second."""

    async def completed_per_s(rate):
        outcomes, asking, memory = Counter(), [], []

        async def ask():
            status, _ = await bench.ask(bench.cluster.url, [message("user", 2000)], chunks=chunks)
            outcomes[status] += started + 2 < time.perf_counter() < started + seconds

        started = time.perf_counter()
        for number in range(int(rate * seconds)):
            await asyncio.sleep(started + number / rate - time.perf_counter())
            asking.append(asyncio.create_task(ask()))
            memory += [memory_mb(bench.ours)] if number % int(rate * seconds / 4) == 0 else []
        await asyncio.gather(*asking)
        print(
            f"  {rate:.0f}/s offered: {dict(outcomes)}; the router's memory in MB: {[round(each) for each in memory]}"
        )
        return outcomes[200] / (seconds - 2)

    async with bench.fake_pod(slots):
        capacity = slots / 0.5
        peak = max([await completed_per_s(share * capacity) for share in (1, 1.2)])
        show("Completed at 3x capacity, against the peak", await completed_per_s(3 * capacity), peak, "/s")


async def memory(bench, prompts=20_000):
    async def client():
        for _ in range(prompts // 40):
            await bench.first_s(bench.cluster.url, [message("user", 3000)])

    async with bench.fake_pod(1000):
        sizes = []
        for _ in range(10):
            await asyncio.gather(*(client() for _ in range(4)))
            sizes.append(round(memory_mb(bench.ours)))
        print(f"The router's memory in MB, after each 2,000 of {prompts:,} unique prompts of 3,000 tokens: {sizes}")


MEASURES = {each.__name__: each for each in (turn, path, overload, memory)}


async def measure(folder, parts):
    url, server = start_redis(ensure_redis(print), folder)
    redis, settings = leases.connect(url), {"redis": url, "tier": None, "environment": {"WARMPOD_SECRET": SECRET}}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        with real_cluster(folder, str(folder / "model"), **settings) as cluster:
            info = msgpack.decode(await redis.get(NAMES.key("pods", cluster.pods()[0]["id"])), type=PodInfo)
            for part in parts:
                await MEASURES[part](Bench(cluster, redis, info, http))
    server.kill()
