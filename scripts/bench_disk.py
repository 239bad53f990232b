"""A restore from a pod's disk, against a plain sequential read: python -m scripts.bench_disk [FOLDER]

A session's entries go from their files, through their checksums and host memory, to the pages of a CPU's cache.
The kernel's cache of the files is dropped before each read.
"""

import argparse
import os
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from cluster.pool.loader import LoadAttempt, Loader, PieceSources
from cluster.pool.moves import Copy, Load
from cluster.pool.pages import Pages
from cluster.pool.pieces import DISK, Pieces
from cluster.pool.slab import Slab
from cluster.pool.slots import SlotPages
from cluster.pool.store.backends import open_backend
from scripts.bench_device import positive, seconds

SESSION_BYTES = 1 << 30
LAYERS = 8
BATCH_BYTES = 32 << 20
DEADLINE_S = 600


def forget(files):
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_plainly(file):
    buffer = bytearray(BATCH_BYTES)
    with file.open("rb", buffering=0) as opened:
        while opened.readinto(buffer):
            pass


def compare(folder, block_bytes, rounds):
    blocks = SESSION_BYTES // block_bytes
    batch_slots = max(BATCH_BYTES // block_bytes, 1)
    layers = torch.randint(256, (LAYERS, blocks, block_bytes // LAYERS), dtype=torch.uint8)
    caches = {str(number): layer for number, layer in enumerate(layers)}
    slab = Slab((blocks + batch_slots) * block_bytes, "cpu")
    pages = SlotPages(slab, Pages(caches, [list(caches)], blocks, slab), [block_bytes])
    copies = [Copy(f"{block:08x}", groups=(0,), blocks=(block,), slots=(block,)) for block in range(blocks)]
    held = {copy.entry: copy for copy in copies}
    disk = Pieces(open_backend(str(folder)), pages, held, rank=0, ranks=1, place=DISK)
    pages.save(copies, pages.fence())
    assert len(disk.write(list(held), time.monotonic() + DEADLINE_S).used) == blocks
    plain_file = folder / "plain"
    layers.numpy().tofile(plain_file)
    files = [file for file in folder.rglob("*") if file.is_file()]
    sources = PieceSources(None, lambda _: disk, lambda _: disk)
    loader = Loader(pages, None, sources, staging=[range(blocks, blocks + batch_slots)])
    expected = layers.clone()

    def restore():
        assert loader.run(LoadAttempt(Load(0, from_disk=copies), pages.fence())).succeeded

    plain_s = []
    restore_s = []
    for _ in range(rounds):
        layers.zero_()
        forget(files)
        plain_s.append(seconds(lambda: read_plainly(plain_file)))
        restore_s.append(seconds(restore))
        assert torch.equal(layers, expected)
    plain, ours = (blocks * block_bytes / median(times) / 1e9 for times in (plain_s, restore_s))
    print(f"Blocks of {block_bytes / 1e6:4.1f} MB: {ours:.2f} GB/s against {plain:.2f} GB/s, {ours / plain:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="on the disk to measure; by default, the temporary folder")
    parser.add_argument("--rounds", type=positive, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for block_bytes in (12 << 20, 2 << 20):
        with TemporaryDirectory(dir=args.folder) as folder:
            compare(Path(folder), block_bytes, args.rounds)


if __name__ == "__main__":
    main()
