"""A whole cluster on Serve's HAProxy path, with one real engine and fake ones, beside vllm-router and smg."""

import asyncio
import json
import secrets
import subprocess
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from statistics import median

import aiohttp
import psutil
from msgspec.structs import replace

from cluster.index import leases
from cluster.index.publisher import Publisher
from cluster.launch.processes import die_with_parent, free_port
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.protocol.pod_api import TOKEN_HEADER, token_for
from cluster.protocol.pod_info import RenderSettings
from scripts.fake_engine import GAP_S
from scripts.peers import SECRET, peer, pod_infos
from scripts.speed.common import chat, message, next_turn, show
from scripts.speed.streaming import cpu_s, stream_for_a_while
from tests.support.fake import NAMES, eventually, running
from tests.support.passing import cmdline_of, name_of
from tests.support.real import real_cluster

RIVALS = ("vllm-router", "smg")
ROUNDS = 3


class Bench:
    def __init__(self, cluster, redis, real_info, http):
        self.cluster = cluster
        self.redis = redis
        self.real_info = real_info
        self.http = http
        ours = (
            each
            for each in cluster.command.processes()
            if name_of(each) == "haproxy" or ":router" in cmdline_of(each)[0]
        )
        self.ours = list(ours)
        self.routers = [each for each in self.ours if name_of(each) != "haproxy"]
        self.pod_headers = {TOKEN_HEADER: token_for(SECRET, real_info.url)}  # to call the real pod directly
        self.routing_s = 0  # of the last request through a router
        real_pod = family(psutil.Process(real_info.pid).parent())  # it is idle while a fake engine streams
        self.all = [each for each in cluster.command.processes() if each not in real_pod]

    async def ask(self, url, messages, model="fake", chunks=1, **headers):
        """Returns the status, and the seconds until the first chunk."""
        body = json.dumps({"model": model, "messages": messages, "max_tokens": chunks, "stream": True}).encode()
        headers = headers | {"content-type": "application/json"}
        started = time.perf_counter()
        async with self.http.post(f"{url}/v1/chat/completions", data=body, headers=headers) as reply:
            first = await reply.content.readany()
            first_s = time.perf_counter() - started
            answer = first + await reply.read()
            assert not reply.ok or model != "fake" or answer.count(b" word") == chunks, answer
            self.routing_s = float(reply.headers.get("x-routing-s", self.routing_s))
            return reply.status, first_s

    async def first_s(self, *arguments, **options):
        status, seconds = await self.ask(*arguments, **options)
        assert status == 200, status
        return seconds

    @asynccontextmanager
    async def fake_pod(self, slots, gap_s=GAP_S, flags=(), **changes):
        """Yields the publisher of a pod that serves `fake`. It is like the real pod, but for the `changes`."""
        port = free_port()
        command = [sys.executable, "-m", "scripts.fake_engine", str(port), str(slots), str(gap_s)]
        engine = subprocess.Popen(command, preexec_fn=die_with_parent)
        info = replace(self.real_info, **{"names": ("fake",), "context_tokens": 16384} | changes)
        render_settings = RenderSettings(info.model, ("--served-model-name", "fake", *flags))
        url = f"http://127.0.0.1:{port}"
        info = replace(info, id=f"fake-{port}", url=url, slots=slots, render_settings=render_settings)
        publisher = Publisher(self.redis, NAMES, info)
        async with running(publisher.run()):
            await asyncio.sleep(3)
            await eventually(lambda: self.cluster.status()["state"] == "ready", 120)
            yield publisher
            publisher.info = replace(info, state="gone")
            await publisher.flush()
        engine.kill()


def family(process):
    return [process, *process.children(recursive=True)]


def memory_mb(processes):
    return sum(process.memory_info().rss for process in processes) / 1e6


async def turn(bench):
    messages = chat(13_400)
    times = []
    ways = [(bench.cluster.url, {}), (bench.real_info.url, bench.pod_headers)]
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


@asynccontextmanager
async def beside_rivals(bench, names=RIVALS, gap_s=GAP_S):
    """Yields the URLs of one fake engine, of warmpod and of each rival, and the rivals' processes."""
    async with AsyncExitStack() as stack:
        engine = (await stack.enter_async_context(bench.fake_pod(2000, gap_s))).info.url
        rivals = {name: stack.enter_context(peer(name, [engine], "--policy", "cache_aware")) for name in names}
        urls = {"direct": engine, "warmpod": bench.cluster.url} | {name: each.url for name, each in rivals.items()}
        yield urls, {name: family(psutil.Process(each.pid)) for name, each in rivals.items()}


async def path(bench):
    async with beside_rivals(bench) as (urls, _):
        times = {name: [] for name in urls}
        routing = []
        for _ in range(12):
            messages = chat(6400)
            for number in range(14):
                next_turn(messages)
                for name, url in urls.items():
                    # Ours must have a rest to collect. With one, vllm-router's first chunk comes a whole gap late.
                    chunks = 1 if name in RIVALS else 2
                    times[name] += [1000 * await bench.first_s(url, messages, chunks=chunks)][: number >= 4]
                    await asyncio.sleep(0.01)
                routing += [1000 * bench.routing_s][: number >= 4]
    added = {name: median(times[name]) - median(times["direct"]) for name in urls}
    for name in RIVALS:
        show(f"Delay added to a 40 KB chat's first chunk, against {name}", added["warmpod"], added[name], "ms")
    print(f"  Of our delay, parsing, rendering and choosing is {median(routing):.1f} ms.")
    print(f"  The engine alone takes {median(times['direct']):.1f} ms.")


async def streams(bench):
    async with beside_rivals(bench) as (urls, processes):
        for count in (32, 1000):
            rounds = {name: [] for name in ("warmpod", *RIVALS)}
            for _ in range(ROUNDS):
                rounds["warmpod"].append(await stream_for_a_while(urls["warmpod"], count, bench.all, bench.ours))
                # No stream may be left to hinder the others.
                await eventually(lambda: bench.cluster.status()["settled"], 60)
                for name in RIVALS:
                    rounds[name].append(await stream_for_a_while(urls[name], count, processes[name]))
            rate, all_us, path_us = map(median, zip(*rounds["warmpod"], strict=True))
            for name in RIVALS:
                their_rate, their_us = map(median, zip(*rounds[name], strict=True))
                show(f"{count} streams: CPU for each chunk, against {name}", all_us, their_us, "us")
                show(f"{count} streams: chunks delivered, against {name}", rate, their_rate, "/s")
            print(f"  Of our CPU, {path_us:.1f} us is the proxy's and the routers'. The rest is Ray's own.")


async def idle(bench, seconds=20):
    await asyncio.sleep(seconds / 2)  # for the start's last work
    before_s = cpu_s(bench.all)
    await asyncio.sleep(seconds)
    print(f"An idle cluster uses {(cpu_s(bench.all) - before_s) / seconds:.1%} of a core, without its pod.")


async def overload(bench, slots=16, chunks=26, seconds=20):
    """Requests come at a steady rate, however many are answered. Each takes a slot for half a second."""

    async def completed_per_s(rate):
        outcomes = Counter()
        asking = []
        memory = []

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


async def abandoned(bench, count=1000, at_once=20):
    """Each body is a chat of 3,000 tokens, and 1 MB in a field that the engine ignores."""

    async def leave_after_first_chunk():
        body = {"model": "fake", "messages": [message("user", 3000)], "max_tokens": 5000, "stream": True}
        body["padding"] = secrets.token_hex(500_000)
        async with bench.http.post(f"{bench.cluster.url}/v1/chat/completions", json=body) as reply:
            assert reply.status == 200 and await reply.content.readany()
            reply.close()

    async with bench.fake_pod(1000):
        await bench.first_s(bench.cluster.url, [message("user", 3000)])
        before_mb = memory_mb(bench.routers)
        for _ in range(count // at_once):
            await asyncio.gather(*(leave_after_first_chunk() for _ in range(at_once)))
        await asyncio.sleep(5)
        title = f"A router's memory after {count:,} abandoned streams of 1 MB, against before"
        show(title, memory_mb(bench.routers), before_mb, "MB")


MEASURES = {each.__name__: each for each in (idle, turn, path, streams, overload, memory, abandoned)}


@asynccontextmanager
async def running_bench(folder, flags=()):
    """A cluster with one real pod, of the model in `folder`."""
    url, server = start_redis(ensure_redis(print), folder)
    redis = leases.connect(url)
    settings = {"redis": url, "tier": None, "environment": {"WARMPOD_SECRET": SECRET}}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        with real_cluster(folder, str(folder / "model"), flags, **settings) as cluster:
            [info] = pod_infos(cluster, url)
            yield Bench(cluster, redis, info, http)
    server.kill()


async def measure(folder, parts):
    async with running_bench(folder) as bench:
        for part in parts:
            await MEASURES[part](Bench(bench.cluster, bench.redis, bench.real_info, bench.http))
