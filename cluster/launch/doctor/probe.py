"""The checks that load torch, vLLM or a driver. They run in another process, because a bad install may crash or hang.

As a program, it takes a file, a device and the names of steps. It adds a line to the file as each step ends.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path

from msgspec import Struct, json

from cluster.config.importing import importing_for_good

PROBE_TIMEOUT_S = 300
PIN_TRIAL_BYTES = 128 << 20  # more than the usual limits on locked memory
FLAGS_VARIABLE = "WARMPOD_DOCTOR_FLAGS"  # each group's flags, as JSON


class StepResult(Struct):
    facts: dict[str, str] = {}
    error: str = ""


Steps = Mapping[str, StepResult]  # by name


def run_steps(names: Sequence[str], device: str, environment: Mapping[str, str]) -> Steps:
    """A step that kills its process fails, and the later ones get a new process."""
    results: list[StepResult] = []
    while remaining := names[len(results) :]:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "results")
            file.touch()
            command = [sys.executable, "-P", "-m", __name__, str(file), device, *remaining]
            ending = _run(command, {**os.environ, **environment})
            results += [json.decode(line, type=StepResult) for line in file.read_bytes().splitlines()]
        if len(results) < len(names):
            results.append(StepResult(error=ending))
    return dict(zip(names, results, strict=True))


def _run(command: list[str], environment: dict[str, str]) -> str:
    """Returns how it ended."""
    try:
        run = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=PROBE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return f"it did not end within {PROBE_TIMEOUT_S} s"
    if run.returncode < 0:
        return f"its process was killed ({signal.strsignal(-run.returncode)})"
    last_line = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"its process ended with exit code {run.returncode}. {last_line}".strip()


def torch_device(device: str) -> str:
    """Torch's ROCm build calls its devices `cuda` too."""
    return {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda"}.get(device, "npu")


def _load_ray(device: str) -> dict[str, str]:
    import ray.serve

    return {"version": ray.__version__}


def _load_torch(device: str) -> dict[str, str]:
    import torch

    if torch_device(device) == "npu":
        import_module("torch_npu")
    return {"version": str(torch.__version__), "cuda": torch.version.cuda or "", "rocm": torch.version.hip or ""}


def _use_device(device: str) -> dict[str, str]:
    """Only a kernel shows whether this build of torch has code for this chip."""
    import torch

    if torch_device(device) == "npu":
        import_module("torch_npu")
    total = torch.ones(8, dtype=torch.float16, device=torch_device(device)).sum().item()
    if total != 8:
        raise ArithmeticError(f"the device added eight ones up to {total}")
    return {"count": str(torch.get_device_module(torch_device(device)).device_count())}


def _pin_memory(device: str) -> dict[str, str]:
    from cluster.pool.slab import Slab

    slab = Slab(PIN_TRIAL_BYTES, torch_device(device))
    slab.wait_for_pinning()
    if slab.pin_problem:
        raise OSError(slab.pin_problem)
    return {}


def _open_transport(device: str) -> dict[str, str]:
    from cluster.pool.slab import Slab
    from cluster.pool.transport.rdma import Rdma, rdma_ports

    ports = rdma_ports()
    if not ports:
        return {"engine": "TCP"}
    Rdma(Slab(1 << 20, "cpu"), ports)
    return {"engine": "NIXL over RDMA"}


def _load_vllm(device: str) -> dict[str, str]:
    from cluster.config.vllm_args import VLLM_VERSION, platform_device

    return {"version": VLLM_VERSION, "device": platform_device()}


def _parse_flags(device: str) -> dict[str, str]:
    """What this node's vLLM, with its plugins, says against each group's flags."""
    from cluster.config.flag_trial import try_flag
    from cluster.config.vllm_args import new_parser

    parser = new_parser()
    flags = json.decode(os.environ[FLAGS_VARIABLE], type=dict[str, list[str]])
    refusals = {group: try_flag(parser, words).refusal for group, words in flags.items()}
    return {group: refusal for group, refusal in refusals.items() if refusal}


def _load_triton(device: str) -> dict[str, str]:
    if "cpu" not in import_module("triton.backends").backends:
        raise ImportError("the installed Triton has no CPU back end")
    return {}


STEPS: dict[str, Callable[[str], dict[str, str]]] = {
    "ray": _load_ray,
    "torch": _load_torch,
    "device": _use_device,
    "pin": _pin_memory,
    "transport": _open_transport,
    "vllm": _load_vllm,
    "flags": _parse_flags,
    "triton": _load_triton,
}


def _take_step(name: str, device: str) -> StepResult:
    try:
        return StepResult(STEPS[name](device))
    except Exception as error:
        return StepResult(error=f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")


if __name__ == "__main__":
    results_path, device_name, *step_names = sys.argv[1:]
    with open(results_path, "ab", buffering=0) as results_file, importing_for_good():
        for step_name in step_names:
            results_file.write(json.encode(_take_step(step_name, device_name)) + b"\n")
    os._exit(0)  # a driver may hang in its own clean-up
