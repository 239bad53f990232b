"""What only a real driver shows: pinning, streams and graph capture. These need a GPU, and no vLLM or Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cluster.launch.doctor.diagnose import diagnose
from cluster.pool import slab as slab_module
from cluster.pool.pages import STAGING_BYTES
from cluster.pool.slab import REGION_BYTES, Slab
from scripts.bench_device import GAP_BYTES, SHAPES, Cache

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)

GPU = torch.device("cuda", 0)
SPIN_CYCLES = 1 << 30  # about half a second


def slab_for(cache):
    return Slab(len(cache.offsets) * (cache.shape.block_bytes + GAP_BYTES), GPU)


def pinned_pages(cache):
    slab = slab_for(cache)
    slab.wait_for_pinning()
    return slab, cache.pages(slab, always_stage=False)


def round_trip(cache, pages, fence):
    pages.save(cache.copies(cache.saved_ids), fence)
    pages.restore(cache.copies(cache.restored_ids), fence)


def assert_restored(cache):
    for saved, restored in zip(cache.saved_ids, cache.restored_ids, strict=True):
        assert cache.layers[:, restored].equal(cache.layers[:, saved])


@each_shape
def test_blocks_that_span_two_pinned_regions_arrive_whole(shape):
    cache = Cache(shape, GPU, 3 * REGION_BYTES)
    assert any(offset % REGION_BYTES + shape.block_bytes > REGION_BYTES for offset in cache.offsets)
    slab = slab_for(cache)
    slab.wait_for_pinning()
    assert slab.pinned_bytes == slab.size_bytes and slab.tensor[-1:].is_pinned()
    pages = cache.pages(slab, always_stage=False)
    round_trip(cache, pages, pages.fence())
    cache.check(slab, cache.saved_ids, "a save")
    assert_restored(cache)


@each_shape
def test_copies_are_right_while_the_slab_is_being_pinned(shape):
    cache = Cache(shape, GPU, 8 * REGION_BYTES)
    slab = slab_for(cache)
    pages = cache.pages(slab, always_stage=False)
    assert slab.pinned_bytes < slab.size_bytes
    while slab.pinned_bytes < slab.size_bytes:
        assert slab.pin_problem is None
        cache.flat.random_()
        round_trip(cache, pages, pages.fence())
        assert_restored(cache)


def test_a_slab_that_the_driver_refuses_to_pin_still_serves(monkeypatch):
    pin, problems, addresses = slab_module._pin_for_cuda, [], []

    def pin_the_first_region_again(address, size_bytes):
        addresses.append(address)
        pin(addresses[0], size_bytes)

    monkeypatch.setattr(slab_module, "_pin_for_cuda", pin_the_first_region_again)
    cache = Cache(SHAPES[0], GPU, 2 * REGION_BYTES)
    slab = Slab(3 * REGION_BYTES, GPU, problems.append)
    slab.wait_for_pinning()
    assert slab.pinned_bytes == REGION_BYTES and "cudaHostRegister returned" in problems[0]
    pages = cache.pages(slab, always_stage=False)
    round_trip(cache, pages, pages.fence())
    assert_restored(cache)


def test_pinning_does_not_spoil_the_capture_of_a_graph(monkeypatch):
    capturing, populate = threading.Event(), slab_module._populate
    monkeypatch.setattr(slab_module, "_populate", lambda *region: capturing.wait(60) and populate(*region))
    counter, graph = torch.zeros(1, device=GPU), torch.cuda.CUDAGraph()
    slab = Slab(2 * REGION_BYTES, GPU)
    with torch.cuda.graph(graph):
        counter += 1
        capturing.set()
        slab.wait_for_pinning()
        counter += 1
    graph.replay()
    assert (counter.item(), slab.pinned_bytes) == (2, slab.size_bytes)


@each_shape
def test_a_save_waits_for_the_step_that_writes_its_blocks(shape):
    cache = Cache(shape, GPU, 4 * STAGING_BYTES)
    slab, pages = pinned_pages(cache)
    round_trip(cache, pages, pages.fence())  # loading a kernel would wait for the step too
    cache.flat.random_()
    torch.cuda._sleep(SPIN_CYCLES)
    cache.flat.random_()
    pages.save(cache.copies(cache.saved_ids), pages.fence())
    cache.check(slab, cache.saved_ids, "a save")


@each_shape
def test_copies_do_not_wait_for_a_later_step(shape):
    cache = Cache(shape, GPU, 4 * STAGING_BYTES)
    _, pages = pinned_pages(cache)
    fence = pages.fence()
    round_trip(cache, pages, fence)
    torch.cuda._sleep(4 * SPIN_CYCLES)
    later_step = pages.fence()
    round_trip(cache, pages, fence)
    assert not later_step.query()


@each_shape
def test_a_cache_of_many_gigabytes_needs_no_more_device_memory_than_the_staging_buffers(shape):
    """Its offsets do not fit in 32 bits, even in words."""
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 44 << 30:
        pytest.skip("it needs 44 GiB of device memory")
    torch.cuda.empty_cache()
    cache = Cache(shape, GPU, 20 << 30)
    cache.saved_ids, cache.restored_ids = cache.saved_ids[:64], cache.restored_ids[:64]
    cache.offsets = [slot * shape.block_bytes for slot in range(64)]
    slab = slab_for(cache)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pages = cache.pages(slab, always_stage=False)
    round_trip(cache, pages, pages.fence())
    assert torch.cuda.max_memory_allocated() - before <= 4 * STAGING_BYTES + (1 << 20)
    cache.check(slab, cache.saved_ids, "a save")
    assert_restored(cache)


def test_threads_that_share_the_lanes_do_not_mix_their_batches():
    cache = Cache(SHAPES[1], GPU, 32 * STAGING_BYTES)
    _, pages = pinned_pages(cache)
    saved, restored, fence = cache.copies(cache.saved_ids), cache.copies(cache.restored_ids), pages.fence()

    def move(part):
        pages.save(saved[part::8], fence)
        pages.restore(restored[part::8], fence)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(move, range(8)))
    assert_restored(cache)


def test_the_doctor_finds_the_driver_the_device_and_pinned_memory_in_order():
    diagnosis = diagnose(None)
    statuses = {finding.name: finding.status for finding in diagnosis.checks}
    assert diagnosis.device == "cuda"
    assert [statuses[name] for name in ("driver", "device", "pinned memory")] == ["ok"] * 3
