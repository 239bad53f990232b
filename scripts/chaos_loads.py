"""The loads of the chaos run: work that is merely heavy, beside ordinary clients. Each returns what went wrong."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import uvloop

from tests.support import heavy

BODIES = {
    "200,000 messages": partial(heavy.many_messages, 200_000),
    "50,000 tools": partial(heavy.many_tools, 50_000),
    "62 MiB of token ids": partial(heavy.many_ids, 62 << 18),
    "1.8 million messages": partial(heavy.many_messages, 1_800_000, b"Hi."),
}
SLOWEST_REFUSAL = 2
MAX_GROWTH = 1.2
BURST_SHARE = 0.1
TIMINGS = 5
MEMORY_BACK_S = 10
BURST_CONNECTIONS = 1500


def run_loads(cluster, routers):
    """`routers` are their processes."""
    loads = {
        "64 choices of 10,000 tokens with 20 logprobs": partial(_choices, cluster, 10_000),
        "64 choices of 1,000 tokens with 20 logprobs": partial(_choices, cluster, 1000),
        "40 streams with 20 logprobs": partial(_streams, cluster),
        **{name: partial(_body, cluster, routers, make) for name, make in BODIES.items()},
    }
    members = heavy.members(cluster)
    wrong = []
    for name, load in loads.items():
        print(name)
        with heavy.bystanders(cluster) as others:
            time.sleep(2)
            wrong += load()
        print(f"  beside it: {dict(others.outcomes)}; none waited over {others.max_wait_s:.1f} s for a chunk")
        wrong += [f"beside {name}: {outcome}" for outcome in others.outcomes if outcome != "right"]
    wrong += _burst(cluster)
    return wrong if heavy.members(cluster) == members else [*wrong, "a pod or a router was replaced"]


def _choices(cluster, answer_tokens):
    started = time.monotonic()
    body = heavy.MANY_LOGPROBS | {"max_tokens": answer_tokens}
    reply = cluster.http.post(heavy.COMPLETION, json=body, timeout=heavy.PATIENCE_S)
    result = f"{len(reply.content) >> 20} MiB" if reply.is_success else reply.text
    print(f"  status {reply.status_code} after {time.monotonic() - started:.1f} s: {result}")
    return [] if reply.is_success or "over the limit" in reply.text else [result]


def _streams(cluster):
    def stream(number):
        return heavy.stream(cluster, prompt=f"{number} with logprobs", logprobs=20, max_tokens=500)[0]

    with ThreadPoolExecutor(40) as threads:
        outcomes = list(threads.map(stream, range(40)))
    print(f"  {outcomes.count('right')} of them ended well")
    return [outcome for outcome in outcomes if outcome != "right"]


def _body(cluster, routers, make):
    def refuse(path, raw):
        started = time.monotonic()
        reply = cluster.http.post(path, content=raw, headers=heavy.JSON)
        assert reply.status_code == 400, reply.text
        return time.monotonic() - started, reply.json()["error"]["message"]

    def growth():
        return max(router.memory_info().rss / rss for router, rss in zip(routers, before, strict=True))

    before = [router.memory_info().rss for router in routers]
    body = make()
    plain = heavy.plain_text(len(body[1]))
    ours, plains = zip(*((refuse(*body), refuse(*plain)) for _ in range(TIMINGS)), strict=True)
    body_s, plain_s = (median(seconds for seconds, _ in each) for each in (ours, plains))
    time.sleep(MEMORY_BACK_S)
    print(f"  {len(body[1]) / 2**20:.1f} MiB refused in {body_s:.2f} s, {body_s / plain_s:.2f}x plain text's time;")
    print(f"  the router's memory is then {growth():.2f}x; {ours[0][1]}")
    checks = {"a slow refusal": body_s <= SLOWEST_REFUSAL * plain_s, "memory not returned": growth() <= MAX_GROWTH}
    return [name for name, passed in checks.items() if not passed]


def _burst(cluster):
    gc.freeze()  # a full collection would walk all of torch in this client, and count as the router's delay
    seen = uvloop.run(heavy.burst(cluster, BURST_CONNECTIONS, answer_tokens=64))
    print(f"{BURST_CONNECTIONS} connections at once drained in {seen.drain_s:.1f} s: {dict(seen.statuses)}")
    for name, seconds in seen.slowest_s.items():
        print(f"  the slowest {name} took {seconds:.1f} s, {seconds / seen.drain_s:.3f}x that")
    print(f"  status counted up to {seen.max_waiting} waiting", *seen.problems, sep="; ")
    checks = {
        "a request of the burst failed": seen.statuses.keys() <= {200, 429},
        "a slow answer in the burst": max(seen.slowest_s.values()) <= BURST_SHARE * seen.drain_s,
        "status counted none as waiting": seen.max_waiting > 0,
    }
    return [name for name, passed in checks.items() if not passed]
