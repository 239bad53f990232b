"""The check for a bare GPU machine."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from scripts.gpu_check import pack
from scripts.gpu_check.outputs import logprob_gap
from tests.support.real import ROOT

REPORTING = """
import time
from scripts.gpu_check.run import Report

report = Report(as_json=True, patience=1)
report.stage("raises", lambda: 1 / 0)
report.stage("hangs", time.sleep, 600, limit_s=0.1)
report.stage("depends", report.figures, "hangs")
report.stage("works", dict, {"tokens": 832})
"""


def answer(*places):
    tokens = [max(place, key=place.get) for place in places]
    return SimpleNamespace(body={"choices": [{"logprobs": {"tokens": tokens, "top_logprobs": places}}]})


def test_a_stage_that_fails_or_hangs_does_not_stop_the_next():
    lines = subprocess.check_output([sys.executable, "-c", REPORTING], cwd=ROOT, text=True).splitlines()
    raises, hangs, depends, works = map(json.loads, lines)
    assert [row["passed"] for row in (raises, hangs, depends, works)] == [False, False, False, True]
    assert "ZeroDivisionError" in raises["error"] and "did not end" in hangs["error"] and "`hangs`" in depends["error"]
    assert works["figures"] == {"tokens": 832}


def test_logprobs_are_compared_as_far_as_two_runs_have_the_same_tokens():
    cold = answer({"a": -1, "b": -1.1}, {"c": -1, "d": -2})
    assert logprob_gap(cold, cold) == 0
    assert logprob_gap(cold, answer({"a": -1, "b": -1.1}, {"c": -1, "d": -2.5})) == 0.5
    assert logprob_gap(cold, answer({"b": -1, "a": -1.1}, {"x": -5, "y": -6})) == 0.1
    assert logprob_gap(cold, answer({"x": -1, "y": -4}, {"c": -1, "d": -2})) == 3


def test_the_archive_has_the_gpu_extras_own_pins():
    pins = re.findall(r"^\S+==\S+", pack.pinned_requirements(), re.MULTILINE)
    assert len(pins) == len(pack.PACKAGES.split()) + 1
    assert "vllm==0.36.0" in pins


@pytest.mark.engine
@pytest.mark.long
def test_the_archive_passes_its_rehearsal_with_only_pytorch_and_no_network(tmp_path):
    uv = [sys.executable, "-m", "uv", "--system-certs"]
    machine, archive = tmp_path / "machine", tmp_path / "check.tar.xz"
    subprocess.run([*uv, "venv", "--no-project", "--python", "3.12", machine], check=True)
    subprocess.run([*uv, "pip", "install", "--python", machine, "torch==2.11.0", "numpy==2.5.2"], check=True)
    subprocess.run([sys.executable, "-m", "scripts.gpu_check", "--pack", archive], cwd=ROOT, check=True)
    assert archive.stat().st_size <= 56 << 20
    subprocess.run(["tar", "xf", archive], cwd=tmp_path, check=True)
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", "ip link set lo up && ./run --json"]
    environment = {"PATH": f"{machine}/bin:{os.defpath}:/usr/sbin:/sbin", "HOME": str(tmp_path)}
    run = subprocess.run(offline, cwd=tmp_path, env=environment, capture_output=True, text=True)
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert [row for row in rows if not row["passed"]] == []
    assert run.returncode == 0 and rows[-1]["stage"] == "comparison", run.stderr
