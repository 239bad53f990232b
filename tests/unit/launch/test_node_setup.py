"""Which Python and packages `ray up` gives a node. The real script and uv run, on pins of a few empty packages."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import packaging
import pytest

from cluster.launch.manifests.node_files import write_node_files
from tests.support.pins import write_package

# A host has these and its Pythons, and so neither apt-get nor another Python of this machine.
PROGRAMS = "bash cat chmod cut dirname env grep head ln ls mkdir mv readlink sed sha256sum sort touch uname"
OURS = f"{sys.version_info.major}.{sys.version_info.minor}"
OUR_PYTHON = Path(sys.executable).resolve()
ABSENT = "3.13" if OURS != "3.13" else "3.11"


class Node:
    """It cannot download a Python, and its packages come from a folder."""

    def __init__(self, folder, kit, pythons):
        self.home, self._programs = folder / ".warmpod/default", folder / "programs"
        shutil.copytree(kit, self.home / "kit")
        self._programs.mkdir()
        for name, path in ({name: shutil.which(name) for name in PROGRAMS.split()} | pythons).items():
            (self._programs / name).symlink_to(path)
        self._index = folder / "index"
        self._environment = {"HOME": str(folder), "PATH": str(self._programs), "UV_PYTHON_DOWNLOADS": "never"}
        (self.home / "secrets").mkdir()
        (self.home / "secrets/WARMPOD_INDEX_URL").write_text(self._index.as_uri())
        self.pin("cpu", "ray", "2.61.0")

    def pin(self, engine, name, version, files=None, tag="py3-none-any"):
        wheel, info = self._index / name / f"{name}-{version}-{tag}.whl", f"{name}-{version}.dist-info"
        wheel.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
            archive.writestr(f"{info}/RECORD", "")
            for path, content in (files or {}).items():
                entry = zipfile.ZipInfo(path)
                entry.external_attr = 0o100755 << 16
                archive.writestr(entry, content)
        (wheel.parent / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
        digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
        (self.home / f"kit/{engine}.txt").write_text(f"{name}=={version} --hash=sha256:{digest}\n")
        return wheel

    def with_uv(self):
        (self.home / "uv/bin").mkdir(parents=True)
        (self.home / "uv/bin/uv").symlink_to(Path(sys.executable).with_name("uv"))
        return self

    def add_python(self, name, path):
        (self._programs / name).symlink_to(path)

    def run(self, *command):
        return subprocess.run(command, env=self._environment, capture_output=True, text=True)

    def set_up(self, engine="cpu", python=""):
        return self.run(self._programs / "bash", self.home / "kit/setup.sh", engine, python)

    def evaluate(self, expression):
        run = self.run(self.home / "bin/python", "-c", f"import os, shutil, sys; print({expression})")
        assert run.returncode == 0, run.stderr
        return run.stdout.strip()

    def version(self, *arguments):
        """Of the Python that a setup ends with."""
        run = self.set_up(*arguments)
        assert run.returncode == 0, run.stderr
        version = self.evaluate("'%d.%d' % sys.version_info[:2]")
        assert (self.home / "kit/python-version").read_text().strip() == version
        return version


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    write_node_files(folder := tmp_path_factory.mktemp("kit"))
    return folder


@pytest.fixture
def node(tmp_path, kit):
    return Node(tmp_path, kit, {"python3": OUR_PYTHON}).with_uv()


def test_a_host_that_cannot_download_a_python_uses_its_own_once(node):
    assert node.version() == OURS
    again = node.set_up()
    assert (again.returncode, again.stdout, again.stderr) == (0, "", "")


def test_a_worker_without_the_python_of_the_head_says_so(node):
    (node.home / "kit/python-version").write_text(f"{ABSENT}\n")
    run = node.set_up()
    assert run.returncode == 1 and f"the fleet runs Python {ABSENT}, which this node neither has" in run.stderr
    run = node.set_up("auto", sys.executable)
    assert run.returncode == 1 and f"is Python {OURS}, but the fleet runs Python {ABSENT}" in run.stderr
    assert "~/.warmpod/default/kit/python-version on the head" in run.stderr


def test_an_environment_of_the_operators_own_gets_only_what_its_vllm_allows(node, tmp_path):
    venv.create(tmp_path / "own", symlinks=True)
    python, site = tmp_path / "own/bin/python", tmp_path / f"own/lib/python{OURS}/site-packages"
    (site / "packaging").symlink_to(Path(packaging.__file__).parent)
    (site / "vllm.py").touch()
    write_package(site, "vllm", "0.30.0", ["numpy<2"])
    write_package(site, "numpy", "1.26.4")
    node.pin("unused", "numpy", "2.0.0")
    (node.home / "kit/base.txt").write_text("numpy>=2\n")
    refused = node.set_up("auto", python)
    assert refused.returncode and "numpy<2" in refused.stderr
    (node.home / "kit/base.txt").write_text("numpy\nray==2.61.0\n")
    assert node.version("auto", python) == OURS
    installed = {each.name: each.version for each in metadata.distributions(path=[str(site)])}
    assert installed == {"vllm": "0.30.0", "numpy": "1.26.4", "ray": "2.61.0"}


def test_a_bundle_for_another_python_is_refused(node):
    (node.home / "bundle/wheels").mkdir(parents=True)
    tag = f"cp{ABSENT.replace('.', '')}"
    (node.home / f"bundle/wheels/ray-2.61.0-{tag}-{tag}-manylinux2014_x86_64.whl").touch()
    run = node.set_up()
    assert run.returncode == 1 and f"the bundle's wheels are for Python {ABSENT}," in run.stderr


def test_a_host_with_no_python_to_use_says_so(tmp_path, kit):
    run = Node(tmp_path, kit, {}).with_uv().set_up()
    assert run.returncode == 1 and "no Python from 3.11 to 3.13" in run.stderr


def test_the_pods_of_a_gpu_node_find_nvcc_and_ninja(node):
    files = {"nvidia/cu13/bin/nvcc": "", "nvidia/cu13/lib/libcudart.so.13": "", "ray-2.61.0.data/scripts/ninja": ""}
    node.pin("gpu", "ray", "2.61.0", files)
    node.version("gpu")
    # As vLLM looks for them (utils/flashinfer.py).
    assert node.evaluate("shutil.which(os.environ['CUDA_HOME'] + '/bin/nvcc')").startswith(str(node.home))
    assert node.evaluate("shutil.which('ninja')").startswith(str(node.home))


def test_a_host_with_no_pip_gets_it_from_apt(tmp_path, kit):
    node = Node(tmp_path, kit, {"python3": shutil.which("false")})
    for name, script in {"sudo": 'shift; exec "$@"', "apt-get": f'echo "$*" >>{tmp_path}/asked; exit 100'}.items():
        (tmp_path / "programs" / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / "programs" / name).chmod(0o755)
    run = node.set_up()
    assert (tmp_path / "asked").read_text().endswith("install -y python3-pip\n")
    assert run.returncode == 1 and "has no pip for python3, and apt-get could not install it" in run.stderr


@pytest.fixture(scope="module")
def conda_python(tmp_path_factory):
    if not shutil.which("micromamba"):
        pytest.skip("the other Pythons come from conda-forge, through micromamba")
    root = tmp_path_factory.mktemp("pythons")

    def get(version):
        prefix = root / version
        if not prefix.exists():
            create = ["micromamba", "create", "-qy", "--no-pyc", "-c", "conda-forge", "-p", prefix]
            if subprocess.run([*create, f"python={version}", "pip"]).returncode:
                pytest.skip(f"micromamba could not download Python {version}")
            (prefix / f"lib/python{version}/EXTERNALLY-MANAGED").write_text("[externally-managed]\n")  # PEP 668
        return prefix / f"bin/python{version}"

    yield get
    shutil.rmtree(root)


@pytest.mark.long
@pytest.mark.parametrize("system", ["3.10", "3.12"], ids=["ubuntu-22.04", "ubuntu-24.04"])
def test_a_new_node_takes_the_python_of_the_images(system, tmp_path, kit, conda_python):
    pythons = {"python3": conda_python(system), f"python{OURS}": OUR_PYTHON, "python3.12": conda_python("3.12")}
    node = Node(tmp_path, kit, pythons)
    program = Path(sys.executable).with_name("uv").read_bytes()
    node.pin("uv", "uv", "1.0", {"uv-1.0.data/scripts/uv": program})
    assert node.version() == "3.12"


@pytest.mark.long
def test_an_upgrade_keeps_the_python_that_ray_runs_on_until_the_operator_changes_it(tmp_path, kit, conda_python):
    node = Node(tmp_path, kit, {"python3": conda_python("3.11")}).with_uv()
    assert "its pods cannot run in the images" in node.set_up().stderr
    first = node.evaluate("sys.executable")
    node.add_python("python3.12", conda_python("3.12"))
    node.pin("cpu", "ray", "2.61.1")
    assert node.version() == "3.11"
    assert node.evaluate("sys.executable") != first and os.path.exists(first)
    (node.home / "kit/python-version").write_text("3.12\n")
    assert node.version() == "3.12"


@pytest.mark.long
def test_a_node_takes_the_python_that_its_bundle_is_for(tmp_path, kit, conda_python):
    node = Node(tmp_path, kit, {"python3": conda_python("3.12"), "python3.11": conda_python("3.11")}).with_uv()
    (node.home / "bundle/wheels").mkdir(parents=True)
    shutil.move(node.pin("cpu", "ray", "2.61.0", tag="cp311-none-any"), node.home / "bundle/wheels")
    assert node.version() == "3.11"
