"""What vLLM needs in place of its compiled extensions, which do not fit into the archive, and of a newer PyTorch."""

import ctypes
import functools
import os
import sys
from types import ModuleType

from scripts.gpu_check.on_import import after_import

CACHE_BYTES_VARIABLE = "GPU_CHECK_CACHE_BYTES"

# These are imported whether or not their kernels are used.
for extension in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C", "torchvision._meta_registrations"):
    sys.modules[extension] = ModuleType(extension)
# A draft model imports the passes of `torch.compile`, which name compiled kernels. Nothing is compiled here.
passes = sys.modules["vllm.compilation.passes.pass_manager"] = ModuleType("vllm.compilation.passes.pass_manager")
passes.PostGradPassManager = None


@after_import("torch.accelerator")
def add_what_torch_2_11_lacks(accelerator):
    vars(accelerator).setdefault("empty_host_cache", lambda: sys.modules["torch"]._C._host_emptyCache())


@after_import("vllm.utils.platform_utils")
def copy_inputs_to_the_device(platform_utils):
    """A view of host memory takes a compiled op. This is what vLLM does on a device that has no such views."""
    platform_utils.is_uva_available = lambda: False


@after_import("vllm.utils.torch_utils")
def keep_the_outputs_of_graphs(torch_utils):
    torch_utils.weak_ref_tensor = lambda tensor: tensor


@after_import("vllm.v1.sample.ops.topk_topp_sampler")
def filter_logits_with_pytorch(sampler):
    """The check is greedy. vLLM's own kernel has programs that wait for each other, which no rehearsal can run."""
    sampler.apply_top_k_top_p = sampler.apply_top_k_top_p_pytorch


@after_import("vllm.v1.worker.extensible_kv_cache")
def fix_the_size_of_the_cache(cache):
    """Several engines start on one GPU at once, and each would count the others' memory as its own."""
    cache.measure_kv_cache_bytes = lambda **measured: int(os.environ[CACHE_BYTES_VARIABLE])


@after_import("vllm._custom_ops")
def deny_the_compiled_kernels(ops):
    ops.torch.ops._C.silu_and_mul = None  # a layer looks it up, and then uses PyTorch's
    for name in [name for name in vars(ops) if name.startswith("cutlass_") and "support" in name]:
        setattr(ops, name, lambda capability: False)


@after_import("vllm._custom_ops")
def give_offloading_its_copies(ops):
    def swap_blocks_batch(sources, targets, sizes, is_src_access_order_any=False):
        for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
            start_copy(*copy)

    ops.swap_blocks_batch = swap_blocks_batch


def start_copy(target, source, size_bytes):
    stream = sys.modules["torch"].cuda.current_stream().cuda_stream
    if status := _driver_memcpy()(target, source, size_bytes, stream):
        raise OSError(f"cuMemcpyAsync returned {status}")


@functools.cache
def _driver_memcpy():
    memcpy = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync
    memcpy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    return memcpy
