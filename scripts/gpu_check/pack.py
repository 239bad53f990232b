"""Writes the archive: our code, vLLM's Python, the packages that PyTorch does not bring, and Redis."""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from cluster.errors import WarmpodError, say
from cluster.launch.redis_server import ensure_redis

ROOT = Path(__file__).parents[2]
PINS = ROOT / "deploy" / "requirements"
MAX_ARCHIVE_BYTES = 56 << 20
TARGET = ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_34"]
OUR_CODE = ["cluster", "scripts/gpu_check", "tests/support/client.py", "tests/support/prompts.py"]
# Those of the `gpu` extra that the check imports.
PACKAGES = """
    aiohappyeyeballs aiohttp aiosignal annotated-doc annotated-types anyio apache-tvm-ffi attrs blake3 cachetools cbor2
    certifi charset-normalizer click cloudpickle compressed-tensors einops fastapi frozenlist h11 hiredis httpcore
    httpcore2 httptools httpx httpx2 huggingface-hub idna ijson jiter jmespath jsonschema jsonschema-specifications
    llguidance loguru markdown-it-py mdurl meteorjson model-hosting-container-standards msgpack msgspec multidict openai
    oss-harmony packaging partial-json-parser pillow prometheus-client prometheus-fastapi-instrumentator propcache
    psutil py-cpuinfo pybase64 pydantic pydantic-core pygments python-json-logger python-multipart pyyaml pyzmq redis
    referencing regex requests rich rpds-py safetensors setproctitle shellingham sniffio starlette tokenizers tqdm
    transformers truststore typer typing-extensions typing-inspection urllib3 uvicorn uvloop vllm watchfiles xgrammar
    xxhash yarl
"""
# Compiled code that is built for another PyTorch or is never run, and the sources of kernels.
LEFT_OUT = re.compile(
    r"site/(bin/|torchvision\.libs/|(vllm|torchvision)/.*\.so$|vllm/vllm-rs|.*\.(a|c|cc|cpp|h|hpp|cu|cuh|pyx|pyi)$)"
    r"|.*__pycache__"
)
OF_GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|resolv)\.so")

RUN = """#!/usr/bin/env bash
# Checks warmpod on this machine's GPU, or rehearses on its CPU. `./run --help` lists the options.
here=$(dirname "$(readlink -f "$0")")
export PYTHONPATH=$here/scripts/gpu_check/startup:$here:$here/site PATH=$here/redis:$PATH
exec python3 -P -m scripts.gpu_check.run "$@"
"""
REDIS = """#!/usr/bin/env bash
LD_LIBRARY_PATH=$(dirname "$0") exec "$(dirname "$0")/server" "$@"
"""


def pinned_requirements():
    entries = re.split(r"^(?=\w)", (PINS / "gpu.txt").read_text(), flags=re.MULTILINE)
    by_name = {entry.partition("==")[0]: entry for entry in entries}
    return "".join(by_name[name] for name in PACKAGES.split()) + (PINS / "gpu-check.txt").read_text()


def add_packages(site):
    install = [sys.executable, "-m", "uv", "--quiet", "--system-certs", "pip", "install", "--target", site, *TARGET]
    options = ["--no-deps", "--require-hashes", "--requirements", "-"]
    subprocess.run([*install, *options], input=pinned_requirements(), text=True, check=True)
    metadata = site / "warmpod-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: warmpod\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[vllm.general_plugins]\nwarmpod = cluster.pod.plugin:register\n")


def add_redis(folder):
    binary = ensure_redis(say)
    folder.mkdir()
    shutil.copy(binary, folder / "server")
    for name, path in re.findall(r"(\S+) => (/\S+)", subprocess.check_output(["ldd", binary], text=True)):
        if not OF_GLIBC.match(name):
            shutil.copy(path, folder / name)
    write_script(folder / "redis-server", REDIS)


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


def kept(member):
    member.uid = member.gid = 0
    return None if LEFT_OUT.match(member.name) else member


def pack(file):
    with tempfile.TemporaryDirectory() as name, tarfile.open(file, "w:xz") as archive:
        folder = Path(name)
        add_packages(folder / "site")
        add_redis(folder / "redis")
        write_script(folder / "run", RUN)
        for part in sorted(folder.iterdir()):
            archive.add(part, part.name, filter=kept)
        for part in OUR_CODE:
            archive.add(ROOT / part, part, filter=kept)
        for package in ("scripts", "tests"):  # or a package of that name on the machine would hide ours
            archive.addfile(tarfile.TarInfo(f"{package}/__init__.py"))
    size_bytes = file.stat().st_size
    if size_bytes > MAX_ARCHIVE_BYTES:
        raise WarmpodError(f"{file} has {size_bytes / 2**20:.1f} MiB, more than {MAX_ARCHIVE_BYTES >> 20} MiB.")
    say(f"Wrote {file} ({size_bytes / 2**20:.1f} MiB). On the GPU machine: tar xf {file.name} && ./run")
