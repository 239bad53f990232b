import pytest
from ray._private import accelerators

from cluster.config.devices import DEVICES
from cluster.errors import WarmpodError
from cluster.launch.ray_cluster import local_devices


def test_each_kind_of_device_is_counted_by_its_own_driver(monkeypatch):
    for name, count in {"NvidiaGPU": 1, "AMDGPU": 2, "NPU": 3}.items():
        manager = getattr(accelerators, f"{name}AcceleratorManager")
        monkeypatch.setattr(manager, "get_current_node_num_accelerators", lambda count=count: count)
        monkeypatch.setattr(manager, "get_current_process_visible_accelerator_ids", lambda: None)
    found = {}
    for kind in DEVICES:
        found |= local_devices(kind)
    assert found == {"cuda": 1, "rocm": 2, "910b": 3, "310p": 3}


def test_an_unknown_kind_of_device_is_refused():
    with pytest.raises(WarmpodError, match="cannot count devices of the kind tpu"):
        local_devices("tpu")
