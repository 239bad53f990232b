"""The accelerator's driver, and whether torch can use the device through it."""

import os
import re
import subprocess
from collections.abc import Iterator

from cluster.config.devices import devices_per_node
from cluster.launch.counts import spread_over_nodes
from cluster.launch.doctor.findings import Examined, Finding, failure, ok, warning
from cluster.launch.doctor.probe import Steps

TOOL_TIMEOUT_S = 60
# By CUDA's major release, from the table of minor version compatibility in NVIDIA's release notes.
MIN_NVIDIA_DRIVER = {"11": 450, "12": 525, "13": 580}
# A PCI vendor, and the starts of the classes that its accelerators have. AMD's GPUs are too often only a display.
PCI_ACCELERATORS = {"0x10de": ("NVIDIA GPU", ("0x03",)), "0x19e5": ("Ascend NPU", ("0x12",))}
DEVICE_FILES = {
    "cuda": ("nvidiactl", "nvidia[0-9]*"),
    "rocm": ("kfd", "dri/renderD*"),
    "ascend": ("davinci_manager", "devmm_svm", "hisi_hdc", "davinci[0-9]*"),
}
FILE_FIXES = {
    "cuda": "Load NVIDIA's driver. In a container, pass the GPUs in with the NVIDIA container toolkit.",
    "rocm": "Load the amdgpu driver, and put this user in the groups `render` and `video`. A container needs "
    "--device=/dev/kfd --device=/dev/dri.",
    "ascend": "Install the Ascend driver, and put this user in its group, usually `HwHiAiUser`. A container needs "
    "--device for each of these files.",
}


def check_driver(node: Examined, steps: Steps) -> Iterator[Finding]:
    if node.device == "cpu":
        yield _without_accelerator(node)
        return
    maker = "ascend" if node.is_ascend else node.device
    if unusable := [f"/dev/{pattern}" for pattern in DEVICE_FILES[maker] if not _can_open(node, pattern)]:
        names = ", ".join(unusable).replace("[0-9]*", "N").replace("*", "N")
        yield failure("driver", f"These device files are missing, or closed to this user: {names}.", FILE_FIXES[maker])
    elif node.device == "cuda":
        yield _nvidia_driver(steps)
    elif node.device == "rocm":
        yield ok("driver", f"amdgpu {node.read('sys/module/amdgpu/version') or 'of the kernel'} is loaded.")
    else:
        yield _ascend_driver(node)
    if not steps["torch"].error:
        yield _device(node, steps)


def _can_open(node: Examined, pattern: str) -> bool:
    return any(os.access(file, os.R_OK | os.W_OK) for file in (node.root / "dev").glob(pattern))


def _without_accelerator(node: Examined) -> Finding:
    for card in sorted(node.root.glob("sys/bus/pci/devices/*")):
        name, classes = PCI_ACCELERATORS.get(node.read(f"{card}/vendor"), ("", ()))
        has_driver = _can_open(node, "nvidia[0-9]*") or _can_open(node, "davinci[0-9]*")
        if node.read(f"{card}/class").startswith(classes) and not has_driver:
            return warning(
                "driver",
                f"This machine has an {name}, but /dev does not show it, so pods would run on the CPU.",
                "Install and load its driver. In a container, pass the device in.",
            )
    return ok("driver", "Pods on the CPU need none.")


def _ask(*command: str) -> str:
    """Raises `OSError` with the tool's own words."""
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TOOL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise OSError(f"it did not answer within {TOOL_TIMEOUT_S} s") from None
    if run.returncode:
        raise OSError(" ".join((run.stdout + run.stderr).split())[:300] or f"exit code {run.returncode}")
    return run.stdout


def _nvidia_driver(steps: Steps) -> Finding:
    # Old drivers work through NVIDIA's forward compatibility package, and a container may lack only the tool.
    problem = failure if steps["device"].error else warning
    try:
        answer = _ask("nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader")
    except OSError as error:
        fix = "Install NVIDIA's driver with its utilities. After an upgrade of the driver, reboot."
        return problem("driver", f"`nvidia-smi` fails: {error}", fix)
    gpus = re.findall(r"^((\d+)[\d.]*), (.+)$", answer, re.MULTILINE)
    if not gpus:
        return problem("driver", "`nvidia-smi` lists no GPU.", FILE_FIXES["cuda"])
    version, branch, name = gpus[0]
    cuda = steps["torch"].facts.get("cuda", "")
    least = MIN_NVIDIA_DRIVER.get(cuda.partition(".")[0], 0)
    if int(branch) < least:
        return problem(
            "driver",
            f"NVIDIA's driver is {version}, and torch is built for CUDA {cuda}, which needs {least} or later.",
            f"Upgrade the driver to {least} or later, or install builds of vLLM and torch for an older CUDA.",
        )
    return ok("driver", f"NVIDIA's driver {version} has {len(gpus)} x {name}.")


def _ascend_driver(node: Examined) -> Finding:
    try:
        answer = _ask("npu-smi", "info")
    except OSError as error:
        fix = "Install the Ascend driver. A container needs /usr/local/bin/npu-smi and /usr/local/dcmi mounted."
        return failure("driver", f"`npu-smi info` fails, so the kind of chip is unknown: {error}", fix)
    found = re.search(r"^Version=(\S+)", node.read("usr/local/Ascend/driver/version.info"), re.MULTILINE)
    driver = f"The Ascend driver {found[1]}" if found else "The Ascend driver"
    if health := re.search(r"\|\s*(Warning|Alarm|Critical)\b", answer):
        fix = "Read the fault with `npu-smi info -t health -i NPU -c CHIP`, and reset or replace that chip."
        return warning("driver", f"{driver} gives a chip's health as {health[1]}.", fix)
    return ok("driver", f"{driver} answers.")


def _device(node: Examined, steps: Steps) -> Finding:
    torch = steps["torch"].facts
    trial = steps["device"]
    if node.device in ("cuda", "rocm") and not torch[node.device]:
        detail = f"torch {torch['version']} is not built for {node.device}."
        return failure("device", detail, f"Install the torch that comes with vLLM's {node.device} build.")
    if trial.error:
        fix = "Mend the driver if it failed above. Otherwise free the device's memory, check the variable that makes "
        fix += "devices visible, and use a build of torch that supports this chip."
        return failure("device", f"torch cannot compute on the device: {trial.error}", fix)
    count = int(trial.facts["count"])
    like_this = [count] * len(node.config.fleet.hosts)
    ranks = [devices_per_node(spread_over_nodes(group, like_this).flags) for group in node.groups]
    if count < max(ranks):
        problem = failure if count < min(ranks) else warning
        group = node.groups[ranks.index(max(ranks))]
        return problem(
            "device",
            f"A pod of `{group.name}` needs {max(ranks)} devices on one node, and torch sees {count}.",
            "Lower its parallel sizes in `vllm_flags`, spread it with --nnodes, or make more devices visible.",
        )
    return ok("device", f"torch sees {count} device(s), and has computed on the first.")
