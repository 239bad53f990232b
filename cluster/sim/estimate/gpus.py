"""NVIDIA's rated figures for its GPUs. Those for arithmetic are without sparsity."""

from dataclasses import dataclass

from cluster.errors import WarmpodError


@dataclass(frozen=True)
class Gpu:
    memory_gib: float
    memory_gb_per_s: float
    bf16_tflops: float
    fp8_tflops: float  # that of bf16, for a GPU with no fp8 arithmetic
    pcie_gb_per_s: float  # in each direction
    mla_block_tokens: int = 16  # the least that vLLM's first choice of back end takes (platforms/cuda.py)


GPUS = {
    "a100-40gb": Gpu(40, 1555, 312, 312, 32),
    "a100": Gpu(80, 2039, 312, 312, 32),
    "h100-pcie": Gpu(80, 2000, 756, 1513, 64),
    "h100": Gpu(80, 3350, 989, 1978, 64),
    "h200": Gpu(141, 4800, 989, 1978, 64),
    "b200": Gpu(180, 7700, 2250, 4500, 64, mla_block_tokens=32),
    "b300": Gpu(268, 7750, 2250, 4500, 64, mla_block_tokens=32),
    "l4": Gpu(22.5, 300, 121, 242, 32),
    "l40s": Gpu(45, 864, 362, 733, 32),
}
SECOND_NAMES = {"a100-80gb": "a100", "h100-80gb": "h100", "h100-sxm": "h100", "h200-sxm": "h200"}


def gpu_named(name: str) -> Gpu:
    name = name.lower()
    gpu = GPUS.get(SECOND_NAMES.get(name, name))
    if gpu is None:
        raise WarmpodError(f"No --gpu is named {name}. There are: {', '.join(GPUS)}")
    return gpu
