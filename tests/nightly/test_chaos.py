import subprocess

import pytest

from tests.support.real import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.long]


def test_chaos_finds_no_wrong_answer_no_hang_and_no_failure_without_an_excuse():
    run = subprocess.run([ROOT / "scripts" / "chaos"], capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0 and " right" in run.stdout, run.stderr
