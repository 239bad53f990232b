"""Runs the tests that need no compiled code on the supported vLLM release that is not installed."""

import os
import subprocess
import sys

import pytest
import vllm

from tests.support.real import ROOT

OTHER = ROOT / ".tools" / "other-vllm"


@pytest.mark.parametrize("module", ["test_scheduler.py", "test_pool.py", "test_render.py"])
def test_on_the_other_vllm_release(module):
    assert (OTHER / "vllm").is_dir(), "run scripts/setup --dev"
    script = "import sys, pytest, vllm; print(vllm.__version__); sys.exit(pytest.main(sys.argv[1:]))"
    run = subprocess.run(
        [sys.executable, "-c", script, "-q", "-p", "no:cacheprovider", f"tests/engine/{module}"],
        env=os.environ | {"PYTHONPATH": str(OTHER)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    [other] = {"0.32.0", "0.35.0"} - {vllm.__version__.partition("+")[0]}
    assert other in run.stdout
