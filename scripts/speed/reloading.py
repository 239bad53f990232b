"""A router loads a large index from Redis, and loads it again, while another process asks for its health."""

import asyncio
import gc
import sys
import time
from random import Random
from typing import NamedTuple

from cluster.index import leases
from cluster.index.schema import Update, encode_update
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.prefix.holdings import Change
from cluster.sim.setup import Setup
from scripts.speed.common import show
from tests.support.fake import NAMES, FakeCluster, eventually, info

LAYOUT = Setup().layout(16)
ENTRIES = 4_000_000
SHARES = {(0, 0): 0.16, (1, 0): 0.04, (0, 1): 0.64, (1, 1): 0.16}  # of a pod's entries, by group and tier
SHARED_KEYS = 128  # a system prompt that all pods hold
# For each line of its input, it prints the slowest answer since the last.
ASK_HEALTH = """
import http.client, select, sys, time
router, slowest_s = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1])), 0
while True:
    started = time.perf_counter()
    router.request("GET", "/health")
    router.getresponse().read()
    slowest_s = max(slowest_s, time.perf_counter() - started)
    if select.select([sys.stdin], [], [], 0.005)[0]:
        if not sys.stdin.readline():
            break
        print(slowest_s, flush=True)
        slowest_s = 0
"""


class Timing(NamedTuple):
    wall_s: float
    cpu_s: float
    slowest_health_ms: float


def _show(name, timing, first):
    show(f"  {name}", timing.wall_s, first.wall_s, "s")
    print(
        f"    CPU time {timing.cpu_s / first.cpu_s:.2f}x, slowest health {timing.slowest_health_ms:.0f} ms", flush=True
    )


def _snapshot(pod, entries, number, new_share):
    """`new_share` of its keys are in no other snapshot."""
    changes = []
    for (group, tier), share in SHARES.items():
        count = int(share * entries) - SHARED_KEYS
        new = int(new_share * count)
        seeds = {"all": SHARED_KEYS, f"{pod}": count - new, f"{pod} {number}": new}
        packed = b"".join(Random(f"{seed} {group} {tier}").randbytes(8 * keys) for seed, keys in seeds.items())
        changes.append(Change(group, memoryview(packed).cast("Q").tolist(), [], tier))
    return encode_update(Update(number, changes))


async def _measure(url, pod_count):
    redis = leases.connect(url)
    pods = [f"pod{number}" for number in range(pod_count)]
    await redis.flushall()
    async with FakeCluster(url) as cluster:
        port = (await cluster.add_router()).base_url.port
        mirror = cluster.routers[0].fleet.mirror
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        asker = await asyncio.create_subprocess_exec(sys.executable, "-c", ASK_HEALTH, str(port), **pipes)
        gc.freeze()

        async def slowest_health_ms():
            asker.stdin.write(b"\n")
            return 1000 * float(await asker.stdout.readline())

        async def timed(pipe, done):
            await slowest_health_ms()
            started = time.perf_counter()
            used_s = time.process_time()
            await pipe.execute()
            await eventually(done, 120)
            return Timing(time.perf_counter() - started, time.process_time() - used_s, await slowest_health_ms())

        async def load(number, new_share):
            """A gap in a pod's numbers makes the router load its snapshot."""
            pipe = redis.pipeline()
            for pod in pods:
                await redis.set(NAMES.snapshot(pod), _snapshot(pod, ENTRIES // pod_count, number, new_share))
                pipe.xadd(NAMES.updates(pod), {"update": encode_update(Update(number))}, id=f"{number}-0")
                leases.renew(pipe, NAMES, "pods", pod, info(pod, layout=LAYOUT), 600)
            return await timed(pipe, lambda: sum(p.latest.number == number for p in mirror.pods.values()) == pod_count)

        first = await load(2, 0)
        print(f"{pod_count} pods with {ENTRIES:,} entries in all.")
        print(f"  First load: {first.wall_s:.2f} s")
        print(f"    CPU time {first.cpu_s:.2f} s, slowest health {first.slowest_health_ms:.0f} ms")
        _show("Reload with a tenth of the keys replaced", await load(4, 0.1), first)
        _show("Reload with all keys replaced", await load(6, 1), first)
        masks = mirror.holders[LAYOUT].masks
        pipe = redis.pipeline()
        for pod in pods:
            leases.renew(pipe, NAMES, "pods", pod, info(pod, state="gone"))
        _show("Removal", await timed(pipe, lambda: not any(map(any, masks))), first)
        asker.stdin.close()
        await asker.wait()


async def reload(folder):
    url, server = start_redis(ensure_redis(print), folder)
    try:
        await _measure(url, 256)
        await _measure(url, 1)
    finally:
        server.kill()
