"""The supported vLLM releases that `scripts/setup --dev` unpacks beside the installed one."""

import os
from importlib.metadata import version

from tests.support.real import ROOT

INSTALLED = version("vllm").partition("+")[0]
_NAMES = {"0.30.0": "vllm-0.30", "0.32.0": "vllm-0.32", "0.35.0": "other-vllm", "0.36.0": "vllm-0.36"}
FOLDERS = {release: ROOT / ".tools" / name for release, name in _NAMES.items() if release != INSTALLED}


def interpreted_036(folder):
    """The variables with which a cluster runs vLLM 0.36, and so the GPU's model runner, on this CPU."""
    assert (FOLDERS["0.36.0"] / "vllm").is_dir(), "run scripts/setup --dev"
    metadata = folder / "metadata" / "vllm-0.36.0+cpu.dist-info"  # vLLM chooses its platform by this ending
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: vllm\nVersion: 0.36.0+cpu\n")
    path = [metadata.parent, ROOT / "tests" / "support" / "interpreted", FOLDERS["0.36.0"], ROOT]
    return {"PYTHONPATH": os.pathsep.join(map(str, path)), "TRITON_INTERPRET": "1"}
