"""Fake pods with made-up figures, behind a real router on a thread of its own, for the browser to read."""

import asyncio
import random
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

from msgspec import msgpack

from cluster.config.settings import Config
from cluster.index import leases
from cluster.index.counters import TTFT_BOUNDS, Counters, one_in_bucket
from cluster.index.event_log import add_event
from cluster.index.schema import SAMPLE_S, TOTALS, USAGE, Progress, RequestRecord
from cluster.protocol.pod_info import PoolInfo
from cluster.router.records.ledger import Ledger, RunningSum, ledger_path
from cluster.router.records.usage import utc_day
from tests.support.fake import NAMES, FakeCluster, settled


def made_up(rng):
    prompt, ttft_s = rng.randint(20_000, 60_000), rng.uniform(0.1, 0.6)
    local = int(prompt * rng.uniform(0.5, 0.8))
    external = int((prompt - local) * rng.uniform(0.2, 0.5))
    evicted = (prompt - local - external) // 4
    counters = Counters(1, local, prompt, external, prompt - local, saved_s=(local + external) / 20_000, ttft_s=ttft_s)
    counters.computed = {"evicted": evicted, "never_seen": prompt - local - external - evicted}
    counters.ttft_buckets, counters.predictions, counters.exact_predictions = one_in_bucket(TTFT_BOUNDS, ttft_s), 1, 1
    return counters


def _without_hits(counters):
    prompt = counters.hbm_query_tokens
    return Counters(1, 0, prompt, 0, prompt, computed={"never_seen": prompt}, ttft_s=0.1, ttft_buckets=[1])


def _usage(counters, models):
    usage = Counters()
    for place, each in enumerate(counters):
        counts = [each.requests, each.hbm_query_tokens, each.hit_tokens, 7 * each.requests]
        usage += Counters(usage={f"search {models[place % len(models)]}": counts})
    return usage


async def _fill(fleet, names, models, gone, hits):
    """Gives the pods an hour's past, with a request every two minutes, of which the last was two minutes ago."""
    rng, redis, now = random.Random(0), leases.connect(fleet.redis_url), int(time.time())
    every, pipe = [*names, *gone], redis.pipeline()
    counters = [Counters() for _ in every]
    for ago_s in range(3600, 0, -SAMPLE_S):
        if ago_s % 120 == 0 and ago_s < 3600:
            added = [made_up(rng) if hits else _without_hits(made_up(rng)) for _ in every]
            counters = [ours + more for ours, more in zip(counters, added, strict=True)]
        elif len(every) > 3 and ago_s > 120:
            continue  # a large fleet gets fewer samples, which are quicker to make
        samples = {TOTALS: sum(counters, Counters()), USAGE: _usage(counters, models)}
        for name, each in (samples | dict(zip(every, counters, strict=True))).items():
            moment_ms = (now - ago_s) // SAMPLE_S * SAMPLE_S * 1000
            pipe.xadd(NAMES.history(name), {"counters": msgpack.encode(each)}, id=f"{moment_ms}-0")
    sums = [RunningSum("all", utc_day(now), *name.split(" ", 1), row) for name, row in samples[USAGE].usage.items()]
    Ledger(ledger_path(Config(model="fake").state_dir, NAMES.cluster)).save(sums)
    for name, each in zip(gone, counters[len(names) :], strict=True):
        pipe.hset(NAMES.progress, name, msgpack.encode(Progress(1, each, at=now)))
        await add_event(redis, NAMES, "died", f"Pod {name} died (`warmpod logs {name}`)", name, "pod")
    for name in every:
        served = {
            "pod": name,
            "prompt_tokens": 900,
            "predicted_tokens": 832,
            "cached_tokens": 832,
            "miss": "never_seen",
        }
        record = RequestRecord(at=now - 120, request_id=f"to-{name}", route="/", status=200, total_s=1, **served)
        pipe.lpush(NAMES.recent, msgpack.encode(record))
    await pipe.execute()
    pods = []
    for place, (name, each) in enumerate(zip(names, counters, strict=False)):
        device, pool = rng.choice(["cuda", "910b"]), PoolInfo(None, False, 1 << 34)
        pods.append(pod := await fleet.add_pod(name, names=(models[place % len(models)],), device=device, pool=pool))
        pod.publisher.counters, pod.publisher.engine.cached_share = each, rng.uniform(0.6, 1)
        pod.hold(f"a prefix that only {name} holds")
    return pods


@contextmanager
def showcase(redis_url, names, models=("chat",), gone=(), hits=True, **settings):
    loop, fleet = asyncio.new_event_loop(), FakeCluster(redis_url)
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def run(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    pods = run(_fill(fleet, names, models, gone, hits)) if names else []
    http = run(fleet.add_router(**{"pods": len(names) or 1} | settings))
    status = names and run(settled(http, authorization="Bearer admin"))
    try:
        yield SimpleNamespace(url=str(http.base_url), pods=pods, status=status, stop=lambda: run(fleet.aclose()))
    finally:
        run(fleet.aclose())
        loop.call_soon_threadsafe(loop.stop)
