"""Lets vLLM 0.36 run on a CPU, with Triton's interpreter and the compiled kernels of the installed CPU build.

Python imports this file as it starts, in each process that has this folder on its path.
"""

import sys
import sysconfig
from importlib.machinery import PathFinder

from scripts.gpu_check.on_import import after_import

INSTALLED_VLLM = f"{sysconfig.get_path('platlib')}/vllm"


class InstalledKernels:
    def find_spec(self, name, path, target=None):
        return PathFinder.find_spec(name, [INSTALLED_VLLM]) if name.startswith("vllm._C") else None


@after_import("vllm.triton_utils.importing")
def use_triton(importing):
    importing.HAS_TRITON = True


@after_import("vllm._cpu_ops")
def checkpoint_inside_a_pass(ops):
    from tests.support.delta_rule import prefill_with_checkpoints

    ops.chunk_gated_delta_rule_cpu = prefill_with_checkpoints


@after_import("vllm.v1.sample.ops.topk_topp_sampler")
def filter_logits_with_pytorch(sampler):
    sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch


sys.meta_path.append(InstalledKernels())
