"""Runs the tests that need no compiled code on the supported vLLM releases that are not installed."""

import os
import subprocess
import sys

import pytest

from tests.support.real import ROOT
from tests.support.releases import FOLDERS

NEWEST = max(FOLDERS)
BETWEEN = sorted(FOLDERS.keys() - {NEWEST, "0.30.0"})
QUICK = "answer_replay classes flag_lookups render next_turns profiles private_names self_test restore_steps"
SLOW = "exports full_device identity kv_role pool peers disk answers hand_over pins ranks split steering tokenizing"


@pytest.mark.parametrize(
    ("release", "modules"),
    [
        (NEWEST, QUICK),
        ("0.30.0", "answer_replay next_turns profiles private_names"),
        *(pytest.param(release, QUICK, marks=pytest.mark.long) for release in BETWEEN),
        *(pytest.param(release, SLOW, marks=pytest.mark.long) for release in (NEWEST, *BETWEEN)),
        pytest.param("0.30.0", f"{SLOW} classes render self_test", marks=pytest.mark.long),
        *(pytest.param(release, "scheduler", marks=pytest.mark.long) for release in FOLDERS),
        *(pytest.param(release, "image_hits image_prompts", marks=pytest.mark.long) for release in FOLDERS),
    ],
)
def test_on_another_vllm_release(release, modules):
    assert (FOLDERS[release] / "vllm").is_dir(), "run scripts/setup --dev"
    script = "import sys, pytest, vllm; print(vllm.__version__); sys.exit(pytest.main(sys.argv[1:]))"
    paths = [f"tests/scheduler/test_{module}.py" for module in modules.split()]
    run = subprocess.run(
        [sys.executable, "-c", script, "-q", "--all", "-p", "no:cacheprovider", *paths],
        env=os.environ | {"PYTHONPATH": str(FOLDERS[release])},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert release in run.stdout
