"""How fast pages move, as a share of what the hardware allows. Run it from the checkout: python -m scripts.bench_device

It needs torch, and for the pod-to-pod rows msgspec and xxhash. Each figure is a median of rounds in
which our code and its limit take turns, so both see the same machine. The bytes are checked after each path.
"""

import argparse
import importlib.util
import json
import multiprocessing
import random
import secrets
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from cluster.pool.pages import Pages
from cluster.pool.slab import Slab
from cluster.pool.views import bytes_at
from scripts.model_steps import GraphStep, Work, eager_step, slowdown

Row = dict[str, Any]

GAP_BYTES = 4096  # between slots, so that no two can be copied as one
GRANULE_BYTES = 2 << 20  # in which a GPU maps memory
PEER_BATCH_BYTES = 32 << 20  # as a restore reads
LOOPBACK = "127.0.0.1"


class Shape(NamedTuple):
    name: str
    groups: int
    layers: int  # in each group
    heads: int
    block_tokens: int
    head_bytes: int  # one token's key and value

    @property
    def block_bytes(self) -> int:
        return self.layers * self.heads * self.block_tokens * self.head_bytes


SHAPES = [
    # Qwen3-Next-80B: 12 layers of attention and 36 of Gated DeltaNet, whose state sets the size of every page.
    Shape("hybrid-80b", groups=4, layers=12, heads=2, block_tokens=544, head_bytes=1024),
    Shape("dense-8b", groups=1, layers=32, heads=8, block_tokens=64, head_bytes=512),  # Llama 3.1 8B
    Shape("dense-70b", groups=1, layers=80, heads=1, block_tokens=64, head_bytes=512),  # Llama 3.1 70B, one of 8 ranks
]


class Cache:
    """Laid out as vLLM does by default on a GPU (v1/worker/extensible_kv_cache.py). Half of its blocks are moved.

    The layers lie in one range of addresses, which the groups overlay. Each has a storage of its own, and after it a
    gap that stands for the blocks that vLLM reserved and did not map.
    """

    def __init__(self, shape: Shape, device: torch.device, moved_bytes: int) -> None:
        moved = max(moved_bytes // shape.block_bytes, 2)
        self.shape = shape
        self.device = device
        self.blocks = 2 * moved
        self.moved_bytes = moved * shape.block_bytes
        layer_bytes = self.blocks * shape.block_bytes // shape.layers
        spacing_bytes = (layer_bytes // GRANULE_BYTES + 1) * GRANULE_BYTES
        self.flat = torch.empty(shape.layers * spacing_bytes, dtype=torch.uint8, device=device)
        mapped = self.flat.view(shape.layers, spacing_bytes)[:, :layer_bytes]
        mapped.view(torch.int32).random_()
        self.layers = self._as_pages(mapped)
        self._own_layers = [self._as_pages(bytes_at(each.data_ptr(), layer_bytes, each.device)) for each in mapped]
        block_ids = random.Random(0).sample(range(self.blocks), self.blocks)
        self.saved_ids = block_ids[:moved]
        self.restored_ids = block_ids[moved:]
        self.offsets = scattered_offsets(shape, moved, seed=1)

    def _as_pages(self, layers: torch.Tensor) -> torch.Tensor:
        """The last axis becomes vLLM's four: blocks, heads, tokens and bytes."""
        heads = self.shape.heads
        tokens = self.shape.block_tokens
        if self.device.type == "cpu":
            return layers.unflatten(-1, (self.blocks, heads, tokens, -1))
        return layers.unflatten(-1, (self.blocks, tokens, heads, -1)).transpose(-3, -2)  # a token's heads are together

    def pages(self, slab: Slab, always_stage: bool) -> Pages:
        names = [[f"{group}.{layer}" for layer in range(self.shape.layers)] for group in range(self.shape.groups)]
        tensors = {name: layer for group in names for name, layer in zip(group, self._own_layers, strict=True)}
        return Pages(tensors, names, self.blocks, slab, always_stage=always_stage)

    def copies(self, block_ids: list[int]) -> list[tuple[list[tuple[int, int]], int]]:
        placed = enumerate(zip(block_ids, self.offsets, strict=True))
        return [([(number % self.shape.groups, block_id)], offset) for number, (block_id, offset) in placed]

    def check(self, slab: Slab, block_ids: list[int], path: str) -> None:
        for block_id, offset in zip(block_ids, self.offsets, strict=True):
            if (
                not self.layers[:, block_id]
                .flatten()
                .cpu()
                .equal(slab.tensor[offset : offset + self.shape.block_bytes])
            ):
                sys.exit(f"Wrong bytes in block {block_id} after {path} of {self.shape.name}")


def scattered_offsets(shape: Shape, count: int, seed: int) -> list[int]:
    return [slot * (shape.block_bytes + GAP_BYTES) for slot in random.Random(seed).sample(range(count), count)]


def seconds(work: Work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(ours: Work, limit: Work, size_bytes: int, rounds: int) -> Row:
    ours(), limit()
    times = [(seconds(ours), seconds(limit)) for _ in range(rounds)]
    return {
        "gb_per_s": round(size_bytes / median(ours_s for ours_s, _ in times) / 1e9, 2),
        "limit_gb_per_s": round(size_bytes / median(limit_s for _, limit_s in times) / 1e9, 2),
        "of_limit": round(median(limit_s / ours_s for ours_s, limit_s in times), 3),
    }


def contiguous_copy(target: torch.Tensor, source: torch.Tensor, device: torch.device) -> Work:
    runtime = torch.get_device_module(device)
    stream = runtime.Stream()

    def copy() -> None:
        with runtime.stream(stream):
            target.copy_(source)  # it returns when the copy has ended

    return copy


def device_rows(cache: Cache, slab: Slab, rounds: int, always_stage: bool) -> Iterator[Row]:
    device = cache.device
    pages = cache.pages(slab, always_stage)
    on_device = cache.flat[: cache.moved_bytes].clone()
    on_host = torch.empty_like(on_device, device="cpu", pin_memory=True) if device.type != "cpu" else on_device.clone()
    steps = {"step": eager_step(device)}
    if device.type == "cuda":
        steps["graph_step"] = GraphStep(device)
    slab.tensor.zero_()
    cache.layers[:, cache.restored_ids] = 0
    fence = pages.fence()
    saved = cache.copies(cache.saved_ids)
    restored = cache.copies(cache.restored_ids)
    paths = [
        ("save", lambda: pages.save(saved, fence), contiguous_copy(on_host, on_device, device), cache.saved_ids),
        (
            "restore",
            lambda: pages.restore(restored, fence),
            contiguous_copy(on_device, on_host, device),
            cache.restored_ids,
        ),
    ]
    for path, ours, limit, block_ids in paths:
        row = {"path": f"{path}-staged" if always_stage else path} | compare(ours, limit, cache.moved_bytes, rounds)
        for name, step in steps.items():
            row[f"{name}_slowdown"] = slowdown(step, ours, rounds)
            row[f"limit_{name}_slowdown"] = slowdown(step, limit, rounds)
        cache.check(slab, block_ids, path)
        yield row


def fill(slab: Slab) -> torch.Tensor:
    """The same bytes in every process."""
    slab.tensor.view(torch.int64).random_(generator=torch.Generator().manual_seed(0))
    return slab.tensor


def open_peer(slab: Slab, key: bytes, folder: str) -> Any:
    from cluster.pool.transport import open_transport
    from cluster.protocol.reports import PoolSettings

    settings = PoolSettings(host_bytes=slab.size_bytes, folder=folder, peer_host=LOOPBACK, peer_key=key)
    return open_transport(slab, settings, rank=0, on_scheduler_node=True)


def serve_as_source(key: bytes, slab_bytes: int, sent_bytes: int, parent: Connection) -> None:
    from cluster.pool.peers import PeerServer
    from cluster.pool.table import TierTable

    slab = Slab(slab_bytes, "cpu")
    fill(slab)
    with TemporaryDirectory() as folder, closing(open_peer(slab, key, folder)):
        port = PeerServer(LOOPBACK, key, "", 1, TierTable(0), folder, [""])
        with socket.create_server((LOOPBACK, 0)) as listener:
            parent.send((port.address, listener.getsockname()))
            reader, _ = listener.accept()
        while reader.recv(1):
            reader.sendall(slab.view(0, sent_bytes))


@contextmanager
def peer_source(slab: Slab, sent_bytes: int) -> Iterator[tuple[Any, str, socket.socket]]:
    """Starts a source in another process. Yields our transport, the source's address, and a plain connection to it."""
    key = secrets.token_bytes(32)
    processes = multiprocessing.get_context("spawn")
    from_source, to_parent = processes.Pipe(duplex=False)
    source = processes.Process(target=serve_as_source, args=(key, slab.size_bytes, sent_bytes, to_parent))
    source.daemon = True
    source.start()
    to_parent.close()
    peer_address, bare_address = from_source.recv()
    with (
        TemporaryDirectory() as folder,
        closing(open_peer(slab, key, folder)) as transport,
        socket.create_connection(bare_address) as bare,
    ):
        yield transport, peer_address, bare
    source.join()


def peer_row(shape: Shape, slab: Slab, moved_bytes: int, rounds: int) -> Row:
    """From another process's slab into ours, beside one TCP connection that carries as many bytes in one piece."""
    from cluster.pool.peer_reader import READ_AHEAD

    count = moved_bytes // shape.block_bytes
    places = zip(scattered_offsets(shape, count, seed=2), scattered_offsets(shape, count, seed=3), strict=True)
    spans = [(remote, local, shape.block_bytes) for remote, local in places]
    batch = max(PEER_BATCH_BYTES // shape.block_bytes, 1)

    def read() -> None:
        reading: deque[Any] = deque()
        for first in range(0, count, batch):
            if len(reading) == READ_AHEAD:
                reading.popleft().wait(time.monotonic() + 60)
            reading.append(transport.read(peer_address, spans[first : first + batch]))
        for each in reading:
            each.wait(time.monotonic() + 60)

    def receive() -> None:
        bare.sendall(b"?")
        left = slab.view(0, moved_bytes)
        while left:
            left = left[bare.recv_into(left, 0, socket.MSG_WAITALL) or sys.exit("The source has ended") :]

    with peer_source(slab, moved_bytes) as (transport, peer_address, bare):
        row = compare(read, receive, moved_bytes, rounds)
        slab.tensor.zero_()
        read()
    expected = fill(Slab(slab.size_bytes, "cpu"))
    for remote, local, size_bytes in spans:
        if not slab.tensor[local : local + size_bytes].equal(expected[remote : remote + size_bytes]):
            sys.exit(f"Wrong bytes at offset {local} after a read of {shape.name} from a peer")
    return {"path": "peer"} | row


def peer_rows(cache: Cache, slab: Slab, rounds: int) -> Iterator[Row]:
    try:
        importlib.import_module("cluster.pool.transport")
    except ImportError as error:
        print(f"Leaving out the pod-to-pod row: {error}", file=sys.stderr)
        return
    yield peer_row(cache.shape, slab, cache.moved_bytes, rounds)


def find_device() -> torch.device:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return torch.device(accelerator.type, 0) if accelerator else torch.device("cpu")


def measure(device: torch.device, moved_bytes: int, rounds: int) -> Iterator[Row]:
    torch.set_num_threads(1)  # one core copies, and one steps
    name = "cpu" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    for shape in SHAPES:
        cache = Cache(shape, device, moved_bytes)
        slab = Slab(len(cache.offsets) * (shape.block_bytes + GAP_BYTES), device)
        slab.wait_for_pinning()
        rows = list(device_rows(cache, slab, rounds, always_stage=False))
        if device.type == "cpu":  # an accelerator's path, which copies twice
            rows += device_rows(cache, slab, rounds, always_stage=True)
        rows += peer_rows(cache, slab, rounds)
        for row in rows:
            yield {"shape": shape.name} | row | {"device": name, "pinned": slab.pinned_bytes == slab.size_bytes}


def describe(row: Row) -> str:
    text = f"{row['device']}  {row['shape']:<11}{row['path']:<15}{row['gb_per_s']:6.2f} GB/s"
    text += f"  {row['of_limit']:.2f}x of {row['limit_gb_per_s']:5.2f} GB/s"
    for label, key in (("eager steps", "step_slowdown"), ("graph steps", "graph_step_slowdown")):
        if key in row:
            text += f"  {label} {row[key]:+.0%} (beside the plain copy {row[f'limit_{key}']:+.0%})"
    return text


def positive(text: str) -> int:
    if int(text) <= 0:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one list of rows")
    parser.add_argument("--mib", type=positive, default=512, help="moved in each round")
    parser.add_argument("--rounds", type=positive, default=9)
    options = parser.parse_args()
    rows = measure(find_device(), options.mib << 20, options.rounds)
    if options.json:
        print(json.dumps(list(rows), indent=2))
    else:
        for row in rows:
            print(describe(row), flush=True)


if __name__ == "__main__":
    main()
