"""How long moving one large entry keeps the model's thread from Python's interpreter: python -m scripts.bench_lock

A thread that stands for the model's wakes every 0.2 ms, and notes how late it gets the interpreter's lock. Its waits
for a core are left out. Each round gives its longest wait. A long hold shows in every round, while a busy machine,
which may suspend a thread that has the lock, adds to some. So it prints the least of the rounds, and their median.
"""

import argparse
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from redis import Redis

from cluster.pool.moves import Copy
from cluster.pool.pages import Pages
from cluster.pool.pieces import Pieces
from cluster.pool.slab import Slab
from cluster.pool.slots import SlotPages
from cluster.pool.store.backends import open_backend
from scripts.bench_device import peer_source, positive, seconds
from scripts.model_steps import Work, waited_for_a_core_s
from tests.support.tls import tls_redis

TICK_S = 0.0002
DEADLINE_S = 60
# Like a checkpoint of Qwen3.5-9B: a block of each of three Mamba groups.
GROUPS = 3
LAYERS = 8
LAYER_BYTES = 2 << 20
BLOCK_BYTES = LAYERS * LAYER_BYTES
ENTRY_BYTES = GROUPS * BLOCK_BYTES
ENTRY = Copy("entry", groups=(0, 1, 2), blocks=(0, 1, 2), slots=(0, 1, 2))


def max_wait_s(work: Work) -> tuple[float, float]:
    """It also returns how long the work took."""
    took_s: list[float] = []
    worker = threading.Thread(target=lambda: time.sleep(5 * TICK_S) or took_s.append(seconds(work)))
    worker.start()
    longest_s = 0.0
    before = time.perf_counter() - waited_for_a_core_s()
    while worker.is_alive():
        time.sleep(TICK_S)
        now = time.perf_counter() - waited_for_a_core_s()
        longest_s = max(longest_s, now - before - TICK_S)
        before = now
    return longest_s, took_s[0]


def store_paths(name: str, location: str, pages: SlotPages) -> Iterator[tuple[str, Work]]:
    backend = open_backend(location)
    pieces = Pieces(backend, pages, {ENTRY.entry: ENTRY}, rank=0, ranks=1)

    def write() -> None:
        backend.delete(list(backend.scan()))
        assert pieces.write([ENTRY.entry], time.monotonic() + DEADLINE_S).used

    yield f"write to {name}", write
    yield f"read from {name}", lambda: pages.scatter(ENTRY, next(pieces.fetch([ENTRY])))


def paths(stack: ExitStack) -> Iterator[tuple[str, Work]]:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    slab = Slab(ENTRY_BYTES, "cpu")
    layers = torch.randint(256, (LAYERS, GROUPS, LAYER_BYTES), dtype=torch.uint8)
    caches = {str(number): layer for number, layer in enumerate(layers)}
    pages = SlotPages(slab, Pages(caches, [list(caches)] * GROUPS, GROUPS, slab), [BLOCK_BYTES] * GROUPS)
    yield "nothing", partial(time.sleep, 0.05)
    yield "save to host memory", lambda: pages.save([ENTRY], pages.fence())
    yield "restore from host memory", lambda: pages.restore([ENTRY], pages.fence())

    transport, address, _ = stack.enter_context(peer_source(slab, ENTRY_BYTES))
    yield "read from a peer", lambda: transport.read(address, [(0, 0, ENTRY_BYTES)]).wait(time.monotonic() + DEADLINE_S)

    server = stack.enter_context(tls_redis(folder))
    yield from store_paths("a folder", str(folder), pages)
    yield from store_paths("Redis", server.url, pages)
    yield from store_paths("Redis over TLS", server.tls_url, pages)
    redis = Redis.from_url(server.url)
    value = os.urandom(ENTRY_BYTES)
    yield "redis-py's own SET", lambda: redis.set("plain", value)
    yield "redis-py's own GET", lambda: redis.get("plain")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(f"An entry of {ENTRY_BYTES / 1e6:.0f} MB")
    with ExitStack() as stack:
        for name, work in paths(stack):
            work()
            waits_s, took_s = zip(*(max_wait_s(work) for _ in range(rounds)), strict=True)
            waits = f"least {min(waits_s) * 1000:6.2f} ms, median {median(waits_s) * 1000:6.2f} ms"
            print(f"{name:<27}longest wait: {waits}; it takes {median(took_s) * 1000:4.0f} ms")


if __name__ == "__main__":
    main()
