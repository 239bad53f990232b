"""Lays the CUDA wheels of this environment out as a toolkit, in the folder that the argument names.

vLLM turns FlashInfer off unless it finds `$CUDA_HOME/bin/nvcc` (utils/flashinfer.py). FlashInfer then links its kernels
with `-lcudart -lcuda` from `lib64` and `lib64/stubs` (flashinfer/jit/cpp_ext.py), but the wheels have only `lib`, and
only names with a version.
"""

import hashlib
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

NVCC_PATTERN = "nvidia/cu*/bin/nvcc"
USUAL_HOME = "/usr/local/cuda"


def find_nvcc(environment: Mapping[str, str]) -> str | None:
    """Where FlashInfer looks."""
    if home := environment.get("CUDA_HOME") or environment.get("CUDA_PATH"):
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc", path=environment.get("PATH")) or shutil.which(f"{USUAL_HOME}/bin/nvcc")


def compiler_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What lets FlashInfer find this environment's ninja, and its nvcc if the node has no toolkit."""
    variables = {"PATH": environment.get("PATH", os.defpath) + os.pathsep + sysconfig.get_path("scripts")}
    packages = Path(sysconfig.get_path("purelib"))
    is_chosen = environment.get("CUDA_HOME") or environment.get("CUDA_PATH") or find_nvcc(environment)
    if not is_chosen and any(packages.glob(NVCC_PATTERN)):
        with suppress(OSError, RuntimeError):  # no folder can be written; the doctor says what the pod loses
            cache = Path(environment.get("WARMPOD_CACHE_DIR") or Path.home() / ".cache" / "warmpod")
            variables["CUDA_HOME"] = str(_kept_home(packages, cache.absolute()))
    return variables


def _kept_home(packages: Path, cache: Path) -> Path:
    """Its path stays the same until the wheels change, so FlashInfer keeps its kernels. Pods may race to write it."""
    files = sorted(map(str, [*packages.glob("nvidia/cu*/*"), *packages.glob("nvidia/cu*/lib/*")]))
    home = cache / f"cuda-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"
    if not home.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            draft = Path(folder, "cuda")
            write_cuda_home(packages, draft)
            try:
                draft.rename(home)
            except OSError:
                if not home.exists():
                    raise
    return home


def write_cuda_home(packages: Path, home: Path) -> None:
    compilers = sorted(packages.glob(NVCC_PATTERN))
    if not compilers:
        sys.exit(f"warmpod: {packages} has no nvcc. It comes with the package nvidia-cuda-nvcc.")
    wheels = compilers[-1].parents[1]
    shutil.rmtree(home, ignore_errors=True)
    libraries = home / "lib64"
    (libraries / "stubs").mkdir(parents=True)
    for folder in wheels.iterdir():
        (home / folder.name).symlink_to(folder)
    for library in (wheels / "lib").iterdir():
        (libraries / library.name).symlink_to(library)
    for library in (wheels / "lib").glob("*.so.*"):
        unversioned = libraries / f"{library.name.partition('.so.')[0]}.so"
        if not unversioned.exists():
            unversioned.symlink_to(library)
    # A linker script. The library belongs to the driver, which a container gets only when it starts.
    (libraries / "stubs" / "libcuda.so").write_text("INPUT(libcuda.so.1)\n")


if __name__ == "__main__":
    write_cuda_home(Path(sysconfig.get_path("purelib")), Path(sys.argv[1]))
