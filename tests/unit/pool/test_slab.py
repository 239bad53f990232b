import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from cluster.pool import slab as slab_module
from cluster.pool.slab import Slab


def test_untouched_host_memory_costs_nothing():
    before = psutil.Process().memory_info().rss
    slab = Slab(2 << 30, "cpu")
    slab.view(1 << 30, 4)[:] = b"page"
    assert slab.tensor[1 << 30] == ord("p")
    assert psutil.Process().memory_info().rss - before < 64 << 20


@pytest.mark.parametrize(("offset", "size_bytes"), [(-1, 1), (4096, 1), (4000, 97), (8, -1)])
def test_a_view_outside_the_slab_is_refused(offset, size_bytes):
    with pytest.raises(ValueError, match="outside a slab of 4096"):
        Slab(4096, "cpu").view(offset, size_bytes)


def test_an_impossible_size_is_named():
    with pytest.raises(ValueError, match="positive"):
        Slab(0, "cpu")
    with pytest.raises(MemoryError, match="Cannot map"):
        Slab(1 << 62, "cpu")


@pytest.fixture
def driver(monkeypatch):
    """A stand-in for CUDA's runtime, which answers once `ready` is set."""
    driver = SimpleNamespace(ready=threading.Event(), regions=[], statuses=[0, 0, 0], free_bytes=1 << 30)

    def register(address, size_bytes, flags):
        driver.ready.wait(10)
        driver.regions.append((address, size_bytes))
        driver.free_bytes -= 1 << 20
        return driver.statuses.pop(0)

    monkeypatch.setattr(slab_module, "REGION_BYTES", 8192)
    monkeypatch.setattr(slab_module, "_relax_graph_capture", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=register))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (driver.free_bytes, 80 << 30))
    return driver


def test_a_slab_is_usable_while_it_is_pinned_region_by_region(driver):
    slab = Slab(20480, "cuda:0")
    slab.view(16384, 4)[:] = b"kept"
    assert slab.pinned_bytes == 0
    driver.ready.set()
    slab.wait_for_pinning()
    assert driver.regions == [(slab.address, 8192), (slab.address + 8192, 8192), (slab.address + 16384, 4096)]
    assert (slab.pinned_bytes, slab.pin_problem, slab.view(16384, 4)) == (20480, None, b"kept")


def test_a_failure_to_pin_is_told_and_not_fatal(driver, caplog):
    caplog.set_level("WARNING")
    driver.statuses[1] = 2
    driver.ready.set()
    slab = Slab(20480, "cuda:0")
    slab.wait_for_pinning()
    assert "Only 8,192 of 20,480 bytes" in slab.pin_problem and "returned 2" in caplog.text


def test_pinning_stops_before_it_takes_the_device_memory_that_vllm_needs(driver):
    driver.free_bytes = 257 << 20
    driver.ready.set()
    slab = Slab(20480, "cuda:0")
    slab.wait_for_pinning()
    assert slab.pinned_bytes == 16384
    assert "only 255 MiB free" in slab.pin_problem and "--gpu-memory-utilization" in slab.pin_problem
