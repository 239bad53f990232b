import json
import subprocess
import sys

import pytest
import torch

from cluster.pool.pages import Pages
from scripts import bench_device


def test_it_reports_every_path_for_both_shapes_without_vllm_or_ray():
    program = """
import sys
sys.modules["vllm"] = sys.modules["ray"] = sys.modules["nixl"] = None
from scripts.bench_device import main
main()
"""
    command = [sys.executable, "-c", program, "--json", "--mib", "1", "--rounds", "1"]
    rows = json.loads(subprocess.check_output(command, timeout=200))
    wanted = {(shape, path) for shape in ("hybrid-80b", "dense-8b") for path in ("save", "restore", "peer")}
    assert wanted <= {(row["shape"], row["path"]) for row in rows}
    assert all(row["gb_per_s"] > 0 and row["of_limit"] > 0 and row["device"] for row in rows)


@pytest.mark.parametrize("path", ["save", "restore"])
def test_a_copy_that_leaves_a_block_out_gives_no_figure(monkeypatch, path):
    real = getattr(Pages, path)
    monkeypatch.setattr(Pages, path, lambda pages, copies, fence: real(pages, copies[1:], fence))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with pytest.raises(SystemExit, match=f"Wrong bytes .* after {path}"):
        list(bench_device.measure(torch.device("cpu"), 1, rounds=1))
