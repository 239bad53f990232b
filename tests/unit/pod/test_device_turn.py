import tempfile
from concurrent.futures import ThreadPoolExecutor, wait

from cluster.config.devices import SHARED_DEVICE_VARIABLE
from cluster.pod.device_turn import wait_for_turn


def test_a_pod_waits_only_for_one_that_is_loading_onto_its_own_shared_device(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv(SHARED_DEVICE_VARIABLE, "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    end_turn = wait_for_turn()
    with ThreadPoolExecutor(2) as threads:
        try:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
            threads.submit(wait_for_turn).result(30)()
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
            monkeypatch.delenv(SHARED_DEVICE_VARIABLE)
            threads.submit(wait_for_turn).result(30)()
            monkeypatch.setenv(SHARED_DEVICE_VARIABLE, "1")
            second = threads.submit(wait_for_turn)
            assert not wait([second], 0.2).done
        finally:
            end_turn()
        second.result(30)()
