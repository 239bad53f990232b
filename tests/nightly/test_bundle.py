"""What `ray up` runs to install on a node that has neither Ray nor vLLM, nor any network."""

import os
import shutil
import subprocess

import pytest

from cluster.launch.manifests.node_files import write_node_files

pytestmark = pytest.mark.long


def test_ray_up_sets_a_bare_node_up_from_a_bundle(tmp_path):
    home = tmp_path / ".warmpod" / "default"
    write_node_files(home / "kit")
    path = os.pathsep.join(each for each in os.environ["PATH"].split(os.pathsep) if ".venv" not in each)
    pins = [f"--requirement={home}/kit/{name}.txt" for name in ("cpu", "uv")]
    download = ["python3", "-m", "pip", "download", "-q", "--no-deps", "--require-hashes", "-d", home / "bundle/wheels"]
    node = {"HOME": str(tmp_path), "PATH": path, "PYENV_ROOT": os.environ.get("PYENV_ROOT", "")}

    def run(*command):
        return subprocess.check_output(["unshare", "--net", *command], env=node, cwd=tmp_path, text=True)

    try:
        subprocess.run([*download, *pins], env=os.environ | {"PATH": path}, check=True)
        assert "Installing Ray and vLLM" in run("bash", home / "kit/setup.sh", "auto", "")
        assert run("bash", home / "kit/setup.sh", "auto", "") == ""
        assert "2.61" in run(home / "commands/ray", "--version")
        run(home / "commands/warmpod", "tiny-model", "gdn", "model")
        assert (tmp_path / "model/model.safetensors").exists()
    finally:
        for large in (home, tmp_path / ".cache"):
            shutil.rmtree(large, ignore_errors=True)
