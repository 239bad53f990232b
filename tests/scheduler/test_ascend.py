"""Runs the tests of on_ascend.py under each pinned release of the Ascend plugin, on a stand-in for each chip."""

import os
import subprocess
import sys

import pytest

from tests.scheduler.test_other_release import FOLDERS
from tests.support.real import ROOT

VLLM_OF_PLUGIN = {"0.30.0rc2": "0.30.0", "0.35.0rc1": "0.35.0"}
RUNNER = """
import sys, pytest
from tests.support.npu import plug_in
plug_in(sys.argv[1])
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.fixture
def run_under(tmp_path):
    def run(plugin, chip, modules, selection=""):
        plugin_folder = ROOT / ".tools" / f"vllm-ascend-{plugin}"
        assert plugin_folder.is_dir(), "run scripts/setup --dev"
        folders = [ROOT, plugin_folder]
        if vllm_folder := FOLDERS.get(VLLM_OF_PLUGIN[plugin]):  # otherwise it is the installed one
            folders.append(vllm_folder)
        arguments = ["-q", "--all", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/tests", "-k", selection]
        paths = [ROOT / "tests" / "scheduler" / module for module in modules]
        result = subprocess.run(
            [sys.executable, "-c", RUNNER, chip, *arguments, *paths],
            # The plugin writes files in the working folder and the home folder.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "HOME": str(tmp_path)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return run


@pytest.mark.engine
@pytest.mark.parametrize("plugin", VLLM_OF_PLUGIN)
def test_a_hybrid_on_a_910b_has_exact_hits_and_the_pool(run_under, plugin):
    run_under(plugin, "910b", ["on_ascend.py"], "passes_the_self_test")


@pytest.mark.long
@pytest.mark.parametrize("chip", ["910b", "310p"])
@pytest.mark.parametrize("plugin", VLLM_OF_PLUGIN)
def test_pods_under_the_plugin(run_under, plugin, chip):
    run_under(plugin, chip, ["on_ascend.py"])


@pytest.mark.long
@pytest.mark.parametrize("plugin", VLLM_OF_PLUGIN)
def test_hits_and_restores_of_every_layout_under_the_plugin(run_under, plugin):
    run_under(plugin, "910b", ["test_scheduler.py", "test_pool.py"], "every_predicted_hit or every_restore")
