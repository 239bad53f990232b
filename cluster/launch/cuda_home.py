"""Lays the CUDA wheels of this environment out as a toolkit, in the folder that the argument names.

vLLM turns FlashInfer off unless it finds `$CUDA_HOME/bin/nvcc` (utils/flashinfer.py). FlashInfer then links its kernels
with `-lcudart -lcuda` from `lib64` and `lib64/stubs` (flashinfer/jit/cpp_ext.py), but the wheels have only `lib`, and
only names with a version.
"""

import shutil
import sys
import sysconfig
from pathlib import Path


def write_cuda_home(packages: Path, home: Path) -> None:
    compilers = sorted(packages.glob("nvidia/cu*/bin/nvcc"))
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
