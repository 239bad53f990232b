"""What the pooled cache gains and costs, on real engines. Run it from the checkout: python -m scripts.bench_pool

A cluster with `--tier off` runs beside one with the cache, and they take turns, so both see the same machine.
`--cache lmcache` puts LMCache in place of our pool.
"""

import argparse
import gc
import random
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean, median

from cluster.cli.tiny_model import write_tiny_model
from cluster.launch.redis_server import ensure_redis, start_redis
from cluster.pool.store.backends import open_backend
from cluster.pool.store.names import Piece, entry_name, with_owner
from cluster.prefix.keys import Prompt
from cluster.protocol.reports import PoolSettings
from cluster.protocol.tenancy import owner_tag
from scripts.peers import LMCACHE_ENVIRONMENT, lmcache
from tests.support.prompts import tokens
from tests.support.real import real_cluster
from tests.support.scheduler import Engine

DEVICE_BLOCKS = 40
ONE_THREAD = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
OUR_CACHES = {"host": {"tier": "host"}, "store": {"tier": None, "peer_restore": False}}
LMCACHE_BYTES = 1 << 30


def ttft_s(cluster, prompt, pod=0, cached=None):
    started = time.perf_counter()
    answer = cluster.complete(prompt, pod=cluster.ids[pod], settle=False)
    elapsed = time.perf_counter() - started
    assert cached in (None, answer.cached), answer.cached
    return elapsed


def show(name, ours_s, theirs_s):
    print(f"{name:<50}{ours_s * 1000:8.0f} ms against {theirs_s * 1000:6.0f} ms: {ours_s / theirs_s:.3f}x")


def restore(plain, pooled, cached):
    computed = []
    on_other_pod = []
    on_same_pod = []
    for seed in range(3):
        prompt = tokens(8001, f"restore {seed}")
        computed.append(ttft_s(plain, prompt, cached=0))
        ttft_s(pooled, prompt, cached=0)
        pooled.reset()
        on_other_pod.append(ttft_s(pooled, prompt, pod=1, cached=cached))
        on_same_pod.append(ttft_s(pooled, prompt, cached=cached))
    show(f"{cached:,} of 8,001 tokens restored on another pod", median(on_other_pod), median(computed))
    show(f"{cached:,} of 8,001 tokens restored on the same pod", median(on_same_pod), median(computed))


def working_set(plain, pooled):
    """Prefixes that fill the device cache four times, each asked for six times on average. First visits count too."""
    block = pooled.pods()[0]["block_tokens"]
    # A prefix takes four blocks of attention, and a state in each of three Mamba groups.
    prefixes = [tokens(4 * block + 1, f"set {seed}") for seed in range(round(4 * DEVICE_BLOCKS / 7))]
    order = random.Random(0).choices(prefixes, k=6 * len(prefixes))
    times = [[ttft_s(each, prefix + tokens(14, turn)) for each in (pooled, plain)] for turn, prefix in enumerate(order)]
    show("Mean TTFT, working set 4x the device cache", *map(fmean, zip(*times, strict=True)))


def no_reuse(plain, pooled):
    """In runs of four with no pause, so that a prompt is computed while the one before is being stored."""
    times = {pooled: [], plain: []}
    for run in range(10):
        for cluster in list(times)[:: 1 if run % 2 else -1]:
            times[cluster] += [ttft_s(cluster, tokens(1200, f"{run} {turn}"), cached=0) for turn in range(4)]
            cluster.settle()
    show("Mean TTFT, nothing reused", *map(fmean, times.values()))


def look_up(folder, keys=37_000):
    """vLLM's real scheduler decodes, with no model, while a prompt is sought whose pages are stored but no state."""
    url, server = start_redis(ensure_redis(print), folder)
    engine = Engine(
        [("full", 64), ("mamba", 64)], unit=16, blocks=20_000, pool=PoolSettings(host_bytes=1 << 24, store=url)
    )
    engine.add(Prompt([1]), answer_tokens=100_000)

    def step_s():
        due = time.perf_counter() + 0.002
        time.sleep(0.002)  # the forward pass, which leaves the interpreter to other threads
        engine.step()
        return time.perf_counter() - due

    usual_s = median(step_s() for _ in range(50))
    sought = engine.scheduler.requests[engine.add(Prompt(tokens(keys * 4 // 5 * 16 + 1, 0)))]
    store = open_backend(url)
    for block_hash in sought.block_hashes[3::4]:
        store.put(
            str(Piece(entry_name(engine.hello.pool.space, 0, with_owner(owner_tag(None), block_hash)), 0, 1)),
            memoryview(b"page"),
        )
    steps_s = []
    gc.freeze()  # as vLLM's engine does once it has started
    while not sought.num_computed_tokens:
        steps_s.append(step_s())
    steps_s.pop()  # it admitted the prompt
    server.kill()
    assert sought.shared_prefix_boundary == sought.num_prompt_tokens - 1 and not engine.faults, engine.faults
    delay_ms = (max(steps_s) - usual_s) * 1000
    print(f"A look-up of {keys:,} keys, over {len(steps_s)} steps, delayed none by more than {delay_ms:.1f} ms")


@contextmanager
def warm_cluster(folder, more_flags=(), **settings):
    flags = ["--num-gpu-blocks-override", str(DEVICE_BLOCKS), "--max-model-len", "8192", *more_flags]
    environment = ONE_THREAD | LMCACHE_ENVIRONMENT
    with real_cluster(folder, str(folder / "model"), flags, environment=environment, **settings) as cluster:
        cluster.ids = [pod["id"] for pod in cluster.pods()]
        for pod in range(settings["pods"]):
            ttft_s(cluster, tokens(3000, f"warm-up {pod}"), pod)
        yield cluster


def main(width, cache):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if cache == "store":
            look_up(folder)
        write_tiny_model("gdn", folder / "model", width=width)
        plain = stack.enter_context(warm_cluster(folder, pods=1, tier="off"))
        if cache == "lmcache":
            block_tokens = plain.pods()[0]["block_tokens"]
            flags = stack.enter_context(lmcache(folder, block_tokens, LMCACHE_BYTES))
            pooled = stack.enter_context(warm_cluster(folder, flags, pods=2, tier="off"))
            restore(plain, pooled, cached=8000 // block_tokens * block_tokens)  # it keeps only whole blocks
        else:
            pooled = stack.enter_context(warm_cluster(folder, pods=2, **OUR_CACHES[cache]))
            restore(plain, pooled, cached=8000)
        working_set(plain, pooled)
        no_reuse(plain, pooled)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256, help="of the model; raise it until 8,000 tokens take seconds")
    parser.add_argument("--cache", choices=[*OUR_CACHES, "lmcache"], default="host", help="what the pods share")
    options = parser.parse_args()
    main(options.width, options.cache)
