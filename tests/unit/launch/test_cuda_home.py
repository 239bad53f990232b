"""A GPU pod finds the nvcc and the ninja of its own environment, however it was launched."""

import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from actors.environment import engine_environment
from cluster.config.devices import Profile
from cluster.config.settings import Group
from cluster.launch import cuda_home


def write_tool(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o755)
    return str(path)


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """The node has no toolkit, and the environment has not been activated."""
    write_tool(tmp_path / "purelib/nvidia/cu13/bin/nvcc")
    write_tool(tmp_path / "purelib/nvidia/cu13/lib/libcudart.so.13")
    write_tool(tmp_path / "scripts/ninja")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / name))
    monkeypatch.setattr(cuda_home, "USUAL_HOME", str(tmp_path / "toolkit"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("WARMPOD_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "purelib/nvidia/cu13"


def environment_of(device="cuda", **env):
    return engine_environment(Group(name="pod", model="m", device=device, model_flags=[], env=env), Profile([]), None)


def test_pods_that_start_together_get_one_toolkit_made_of_the_wheels(wheels):
    with ThreadPoolExecutor(8) as threads:
        environments = list(threads.map(lambda _: environment_of(), range(8)))
    [home] = {each["CUDA_HOME"] for each in environments}
    assert shutil.which(f"{home}/bin/nvcc") and shutil.which(f"{home}/lib64/libcudart.so")
    assert shutil.which("ninja", path=environments[0]["PATH"])
    assert "CUDA_HOME" not in environment_of("cpu")
    write_tool(wheels / "lib/libnew.so.1")
    assert shutil.which(f"{environment_of()['CUDA_HOME']}/lib64/libnew.so")


@pytest.mark.parametrize("nvcc", ["bin/nvcc", "toolkit/bin/nvcc"])
def test_the_nodes_own_toolkit_is_left_in_use(wheels, tmp_path, nvcc):
    write_tool(tmp_path / nvcc)
    assert "CUDA_HOME" not in environment_of()


def test_the_operators_choice_wins(wheels):
    assert environment_of(CUDA_HOME="/chosen")["CUDA_HOME"] == "/chosen"


def test_a_pod_starts_without_the_toolkit_if_it_cannot_be_written(wheels, tmp_path):
    (tmp_path / "cache").touch()
    assert "CUDA_HOME" not in environment_of()
