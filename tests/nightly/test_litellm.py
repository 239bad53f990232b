"""The manual's recipe for LiteLLM, with the real proxy. It runs with no network, since LiteLLM calls out unasked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

VERSION = "1.108.36"
ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_the_manuals_recipe_works_with_the_real_proxy(tmp_path):
    assert f"LiteLLM {VERSION} " in (ROOT / "docs/litellm.md").read_text()
    uv = [sys.executable, "-m", "uv", "--system-certs"]
    venv = tmp_path / "litellm"
    subprocess.run([*uv, "venv", "--no-project", "--python", sys.executable, venv], check=True)
    subprocess.run([*uv, "pip", "install", "--python", venv, f"litellm[proxy]=={VERSION}"], check=True)
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    checks = [sys.executable, "-m", "pytest", Path(__file__).with_name("behind_litellm.py")]
    environment = os.environ | {"WARMPOD_TEST_LITELLM": str(venv / "bin/litellm")}
    subprocess.run([*offline, *checks], cwd=ROOT, env=environment, check=True)
