"""The caches are on this machine's accelerator if it has one."""

import ctypes
import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cluster.pool import dma
from cluster.pool import pages as pages_module
from cluster.pool.pages import Pages
from cluster.pool.slab import Slab
from cluster.pool.views import bytes_at
from scripts.bench_device import find_device

BLOCKS, LAYERS, GAP_BYTES = 24, 4, 33
DEVICE = find_device()


def halves(*shape):
    return torch.randint(1 << 15, shape, dtype=torch.int16, device=DEVICE).view(torch.bfloat16)


def with_own_storages(layers):
    """As vLLM's `committed_views` gives them: evenly spaced, with each storage ending at the layer's last block."""
    views = [bytes_at(each.data_ptr(), each.nbytes, DEVICE).view(each.dtype).view(each.shape) for each in layers]
    views[0].owner = layers
    return views


LAYOUTS = {
    "a storage for each layer": lambda: with_own_storages(halves(LAYERS, BLOCKS + 5, 2, 4, 8)[:, :BLOCKS]),
    "an allocation for each layer": lambda: [halves(BLOCKS, 2, 4, 8) for _ in range(LAYERS)],
    "layer by layer": lambda: list(halves(LAYERS, BLOCKS, 2, 4, 8)),
    "a token's heads together": lambda: list(halves(LAYERS, BLOCKS, 4, 2, 8).transpose(2, 3)),
    "block by block": lambda: list(halves(BLOCKS, LAYERS, 2, 4, 8).transpose(0, 1)),
    "padded pages": lambda: list(halves(LAYERS, BLOCKS, 70)[..., 1:64]),
    "split by the kernel": lambda: list(halves(LAYERS, BLOCKS * 2, 2, 2, 8)),
    "keys and values apart": lambda: [(halves(BLOCKS, 4, 8), halves(BLOCKS, 4, 6)) for _ in range(LAYERS)],
    "unevenly spaced": lambda: [layers[place] for layers in [halves(8, BLOCKS, 16)] for place in (0, 1, 5, 3)],
    "shared by layers": lambda: list(halves(2, BLOCKS, 16)) * 2,
    "odd bytes": lambda: list(torch.randint(256, (LAYERS, BLOCKS, 3, 7), dtype=torch.uint8, device=DEVICE)),
}


class Cache:
    """Two groups of different sizes."""

    def __init__(self, layers):
        self.tensors = {str(place): layer for place, layer in enumerate(layers)}
        self.groups = [list(self.tensors), list(self.tensors)[:1]]
        self.slab = Slab(1 << 20, DEVICE)
        self.slab.wait_for_pinning()
        self.pages = Pages(self.tensors, self.groups, BLOCKS, self.slab)

    def entry(self, blocks):
        """The format that stores hold, one page at a time."""
        data = b""
        for group, block in blocks:
            caches = [self.tensors[layer] for layer in self.groups[group]]
            tensors = [tensor for cache in caches for tensor in (cache if isinstance(cache, tuple) else [cache])]
            for tensor in {tensor.data_ptr(): tensor for tensor in tensors}.values():
                data += tensor.chunk(BLOCKS)[block].contiguous().view(torch.uint8).cpu().numpy().tobytes()
        return data

    def place(self, entries, gap_bytes):
        copies, offset = [], gap_bytes
        for blocks in entries:
            copies.append((blocks, offset))
            offset += self.pages.size_bytes(blocks) + gap_bytes
        return random.Random(0).sample(copies, len(copies))


def through_driver(monkeypatch, memcpy):
    monkeypatch.setattr(dma, "_driver_memcpy", lambda: memcpy)
    monkeypatch.setattr(pages_module, "open_dma", lambda staging, slab, stream: dma.CudaDma(staging, slab, 0))


def copy_on_cpu(target, source, size_bytes, stream):
    ctypes.memmove(target, source, size_bytes)
    return 0


@pytest.fixture(params=["staged by torch", "staged by the driver", "direct", "direct by torch"])
def path(request, monkeypatch):
    """Without a GPU, the driver is a stand-in."""
    if request.param == "staged by torch":
        monkeypatch.setattr(pages_module, "open_dma", lambda staging, slab, stream: dma.TorchDma(staging, slab))
    elif DEVICE.type == "cpu":
        through_driver(monkeypatch, copy_on_cpu)
    monkeypatch.setattr(pages_module, "STAGING_BYTES", 1500)
    monkeypatch.setattr(dma, "REGION_BYTES", 200)
    monkeypatch.setattr(pages_module, "DIRECT_FROM_BYTES", 0 if request.param.startswith("direct") else 1 << 20)
    if request.param == "direct by torch":  # as on an accelerator
        monkeypatch.setattr(pages_module, "_suits_numpy", lambda device: False)


@pytest.mark.parametrize("gap_bytes", [0, GAP_BYTES])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_entries_keep_their_format_and_nothing_else_is_touched(path, layout, gap_bytes):
    cache = Cache(LAYOUTS[layout]())
    entries = [((0, 7), (1, 2)), ((1, 11),), *(((0, block),) for block in (5, 0, 9, 3, 10))]
    copies, expected = cache.place(entries, gap_bytes), bytearray(cache.slab.size_bytes)
    for blocks, offset in copies:
        expected[offset : offset + cache.pages.size_bytes(blocks)] = cache.entry(blocks)
    cache.pages.save(copies, cache.pages.fence())
    assert cache.slab.view(0, len(expected)) == expected

    others = [(0, block) for block in (*range(12), 13, 16, 18, 20)]
    before = cache.entry(others)
    moved = [(tuple((group, block + 12) for group, block in blocks), offset) for blocks, offset in copies]
    cache.pages.restore(moved, cache.pages.fence())
    assert [cache.entry(blocks) for blocks, _ in moved] == [cache.entry(blocks) for blocks, _ in copies]
    assert cache.entry(others) == before


def test_threads_do_not_mix_their_bytes(path):
    cache = Cache(list(halves(LAYERS, BLOCKS, 4096)))
    wanted = [cache.entry([(0, block)]) for block in range(12)]

    def move(block):
        offset = block * len(wanted[0])
        for _ in range(50):
            cache.pages.save([([(0, block)], offset)], cache.pages.fence())
            cache.pages.restore([([(0, block + 12)], offset)], cache.pages.fence())
            assert cache.entry([(0, block + 12)]) == wanted[block]

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(move, range(12)))


def test_a_long_prompt_of_a_deep_model_takes_few_calls(monkeypatch):
    calls = []
    for name in ("index_select", "_foreach_copy_"):
        real = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *args, real=real, **more: calls.append(real(*args, **more)))
    tensors = {str(place): layer for place, layer in enumerate(halves(32, 2000, 16))}
    pages = Pages(tensors, [list(tensors)], 2000, Slab(4 << 20, DEVICE))
    pages.save([([(0, block)], block * 2048) for block in range(2000)], pages.fence())
    assert 0 < len(calls) <= 16


@pytest.mark.parametrize("layers", [32, 80])
def test_a_batch_takes_one_kernel_when_each_layer_has_its_own_storage(monkeypatch, layers):
    kernels = []
    for owner, name in ((torch, "index_select"), (torch.Tensor, "index_copy_")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real, **more: kernels.append(real(*args, **more)))
    cache = Cache(with_own_storages(halves(layers, BLOCKS + 5, 64, 2, 4)[:, :BLOCKS]))
    assert len({layer.untyped_storage().data_ptr() for layer in cache.tensors.values()}) == layers
    copies = cache.place([[(0, block)] for block in range(8)], GAP_BYTES)
    cache.pages.save(copies, cache.pages.fence())
    cache.pages.restore(copies, cache.pages.fence())
    assert len(kernels) == 2


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it unmaps host memory")
def test_no_copy_touches_the_unmapped_addresses_between_layers(path):
    layer_bytes = BLOCKS * mmap.PAGESIZE // 8
    mapping = mmap.mmap(-1, LAYERS * 2 * layer_bytes)
    halves_of_layers = torch.frombuffer(mapping, dtype=torch.uint8).random_().view(LAYERS, 2, BLOCKS, -1)
    for gap in halves_of_layers[:, 1]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(gap.data_ptr()), ctypes.c_size_t(layer_bytes), 0) == 0
    cache = Cache(with_own_storages(halves_of_layers[:, 0]))
    cache.pages.save([([(0, 0), (0, BLOCKS - 2)], 0)], cache.pages.fence())
    cache.pages.restore([([(0, 1), (0, BLOCKS - 1)], 0)], cache.pages.fence())
    assert cache.entry([(0, 1), (0, BLOCKS - 1)]) == cache.entry([(0, 0), (0, BLOCKS - 2)])


def test_neighbours_in_the_slab_share_a_dma_up_to_the_end_of_a_region(monkeypatch):
    monkeypatch.setattr(dma, "REGION_BYTES", 100)
    assert dma.stretches_of([0, 30, 70, 100, 130], 30) == [(0, 0, 60), (60, 70, 30), (90, 100, 60)]
    assert dma.stretches_of([90], 220) == [(0, 90, 10), (10, 100, 100), (110, 200, 100), (210, 300, 10)]


def test_neighbours_share_a_dma_in_whatever_order_they_are_given(monkeypatch):
    sizes = []
    through_driver(monkeypatch, lambda target, source, size_bytes, stream: sizes.append(size_bytes))
    cache = Cache(LAYOUTS["layer by layer"]())
    blocks = [(0, block) for block in range(12)]
    cache.pages.save(cache.place([[block] for block in blocks], 0), cache.pages.fence())
    assert sizes == [cache.pages.size_bytes(blocks)]


@pytest.mark.parametrize("direction", ["save", "restore"])
def test_a_dma_that_the_driver_refuses_fails_the_copy(monkeypatch, direction):
    through_driver(monkeypatch, lambda *copy: 1)
    pages = Cache(LAYOUTS["layer by layer"]()).pages
    with pytest.raises(OSError, match="cuMemcpyAsync returned 1"):
        getattr(pages, direction)([([(0, 0)], 0)], pages.fence())


@pytest.mark.parametrize(("block", "offset", "cause"), [(BLOCKS, 0, "Block 24"), (-1, 0, "Block -1"), (1, -8, "slab")])
def test_a_bad_copy_is_refused_before_any_is_made(block, offset, cause):
    cache = Cache(LAYOUTS["layer by layer"]())
    before = cache.entry([(0, 0)])
    with pytest.raises(ValueError, match=cause):
        cache.pages.restore([([(0, 0)], 0), ([(0, block)], offset)], cache.pages.fence())
    assert cache.entry([(0, 0)]) == before


def test_a_cache_that_is_not_in_blocks_is_named():
    with pytest.raises(ValueError, match=r"cannot split 0 \(25, 8\) into 24 blocks"):
        Cache([halves(25, 8)])
