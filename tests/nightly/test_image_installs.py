"""Resolves what the images and the hosts install, for each Python and processor, with no container engine."""

import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import packaging
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cluster.launch.cuda_home import write_cuda_home
from tests.support.dockerfile import ASCEND, base_of, pip_steps, plugin_of
from tests.support.pins import PINS, PYTHON, versions, write_lines, write_package
from tests.support.real import ROOT

pytestmark = pytest.mark.long

PROCESSORS = ["x86_64", "aarch64"]
# The plugin's images take these from Huawei's index, or compile them. warmpod needs none.
NOT_FROM_PYPI = {"torch-npu", "triton-ascend", "memfabric-hybrid", "memcache-hybrid", "arctic-inference"}
# Those images build vLLM for no device, which leaves out what its requirements/cpu.txt adds.
ONLY_IN_CPU_BUILD = {"torch", "torchaudio", "torchvision", "torchcodec", "intel-openmp", "numba", "setuptools"}
RAY_OF_ASCEND_BASE = "ray>=2.47.1,<=2.48.0"  # in the plugin's Dockerfile and Dockerfile.310p


def run_uv(*arguments):
    # Left alone, uv downloads each Python that it resolves for.
    environment = {"UV_SYSTEM_CERTS": "1"} | os.environ | {"UV_PYTHON_DOWNLOADS": "never"}
    command = [Path(sys.executable).with_name("uv"), "pip", *arguments, "--python", sys.executable]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module", autouse=True)
def _package_index():
    if run_uv("compile", "--no-cache", PINS / "uv.txt").returncode:
        pytest.skip("the package index cannot be reached")


def uv(command, python, processor, *arguments):
    target = ["--python-version", python, "--python-platform", f"{processor}-manylinux_2_34"]
    run = run_uv(command, *target, "--only-binary=:all:", *arguments)
    assert run.returncode == 0, run.stderr
    return run.stdout


def resolve(python, processor, *arguments):
    return versions(uv("compile", python, processor, "--no-header", "--no-annotate", *arguments), python, processor)


def assert_complete(pins, python, processor):
    """With what warmpod and the pinned packages themselves require, the pins resolve to exactly themselves."""
    overrides = ["--overrides", PINS / "cpu-overrides.txt"] if pins.name.startswith("cpu") else []
    resolved = resolve(python, processor, pins, ROOT / "pyproject.toml", *overrides)
    assert resolved == versions(pins.read_text(), python, processor)


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize(("image", "given"), [("cpu", {}), ("cpu", {"PINS": "cpu-vllm-0.30"}), ("cuda", {})], ids=str)
def test_the_install_steps_of_a_pinned_image_resolve(image, given, processor, tmp_path):
    python = re.fullmatch(r"python:([\d.]+)-.*", base_of(image))[1]
    pins_step, source_step = pip_steps(image, tmp_path, tmp_path, **given)
    pins_step.remove("--no-cache-dir")
    uv("install", python, processor, "--dry-run", "--target", tmp_path / "site", *pins_step)
    assert Path(source_step[-1]).resolve() == ROOT
    assert_complete(Path(pins_step[-1]), python, processor)


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_pins_serve_every_host(python, processor):
    for name in ("cpu", "cpu-vllm-0.30", "gpu"):
        assert_complete(PINS / f"{name}.txt", python, processor)
    for name in ("dev", "uv", "gpu-check", "vllm-0.30.0", "vllm-0.32.0", "vllm-0.35.0", "vllm-0.36.0"):
        pins = PINS / f"{name}.txt"
        assert resolve(python, processor, "--no-deps", pins) == versions(pins.read_text())


def needs_of(folder):
    """What the package that scripts/setup put into that folder of .tools requires."""
    found = list(metadata.distributions(path=[str(ROOT / ".tools" / folder)]))
    if not found:
        pytest.skip(f".tools has no {folder}: run scripts/setup --dev")
    return [need for need in found[0].requires if "extra ==" not in need]


def without(names, needs):
    return [need for need in needs if canonicalize_name(Requirement(need).name) not in names]


def ascend_base(image, processor, folder):
    """Resolves what the plugin's Dockerfile installs. Returns those versions, and vLLM's and the plugin's needs."""
    vllm = without(ONLY_IN_CPU_BUILD, needs_of("vllm-0.30"))
    plugin = needs_of(f"vllm-ascend-{plugin_of(image)}")
    from_pypi = without(NOT_FROM_PYPI, plugin)
    # pip installs the plugin last, and lets its requirements win, down to the Starlette that its FastAPI needs.
    last = resolve(PYTHON, processor, write_lines(folder / "last.in", [n for n in plugin if "fastapi" in n]))
    overrides = write_lines(folder / "overrides.in", [*from_pypi, f"starlette=={last['starlette']}"])
    wanted = write_lines(folder / "base.in", [*vllm, *from_pypi, RAY_OF_ASCEND_BASE])
    return resolve(PYTHON, processor, wanted, "--overrides", overrides), {"vllm": vllm, "vllm-ascend": plugin}


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("image", ASCEND)
def test_the_install_steps_of_an_ascend_image_resolve_and_leave_its_base_whole(image, processor, tmp_path):
    base, needs = ascend_base(image, processor, tmp_path)
    site = tmp_path / "site"
    for name, version in (base | dict.fromkeys(needs, plugin_of(image).base_version)).items():
        write_package(site, name, version, needs.get(name, ()))
    (site / "packaging").symlink_to(Path(packaging.__file__).parent)

    [step] = pip_steps(image, tmp_path, site)
    source, extra = re.fullmatch(r"(.*)\[(.*)]", step.pop()).groups()
    step.remove("--no-cache-dir")
    # As pip keeps what is installed where it can, uv keeps what its output file has.
    installed = write_lines(tmp_path / "installed.txt", (f"{name}=={version}" for name, version in base.items()))
    added = resolve(PYTHON, processor, f"{source}/pyproject.toml", "--extra", extra, *step, "-o", installed)

    assert {name for name in added if base.get(name, added[name]) != added[name]} == {"ray", "fastapi", "starlette"}
    assert added["ray"] == metadata.version("ray")
    for need in map(Requirement, needs["vllm"]):
        assert need.name not in added or added[need.name] in need.specifier


def test_the_pinned_nvcc_compiles_and_links_a_kernel_from_its_toolkit(tmp_path):
    pinned = versions((PINS / "gpu.txt").read_text())
    names = ["nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-cuda-cccl", "nvidia-cuda-runtime", "nvidia-nvvm"]
    site, home = tmp_path / "site", tmp_path / "cuda"
    wheels = [f"{name}=={pinned[name]}" for name in names]
    uv("install", PYTHON, platform.machine(), "--no-deps", "--target", site, *wheels)
    write_cuda_home(site, home)
    code = ["__global__ void fill(int *to) { *to = 1; }", "void launch(int *to) { fill<<<1, 1>>>(to); }"]
    source, compiled = write_lines(tmp_path / "kernel.cu", code), tmp_path / "kernel.o"
    subprocess.run([home / "bin/nvcc", "-Xcompiler=-fPIC", "-c", source, "-o", compiled], check=True)
    link = ["c++", "-shared", "-Wl,--no-undefined", compiled, f"-L{home}/lib64", "-lcudart"]
    subprocess.run([*link, "-o", tmp_path / "kernel.so"], check=True)
    assert b"libcudart.so.13" in (tmp_path / "kernel.so").read_bytes()
