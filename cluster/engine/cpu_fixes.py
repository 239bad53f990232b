"""Faults in vLLM's CPU back end that kill the engine of a hybrid model."""

from typing import Any

from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from cluster.config.patching import replace_name

try:
    from vllm import _cpu_ops as ops
except ImportError:  # before vLLM 0.35
    from vllm import _custom_ops as ops


def split_mamba2_prefills() -> None:
    """Mamba2 offers to checkpoint inside a pass on every platform, but its CPU kernel cannot."""
    in_035 = "get_cache_checkpoint_alignment"
    offer = in_035 if in_035 in vars(MambaMixer2) else "get_kv_cache_spec"
    replace_name(MambaMixer2, offer, getattr(MambaBase, offer))


def allow_one_token_prefills() -> None:
    """The AVX-512 convolution checks its input's strides, which `contiguous` leaves alone for a single token."""

    def convolve_restrided(x: Any, *args: Any, **kwargs: Any) -> Any:
        if x.dim() == 2 and x.shape[1] == 1 and x.stride(0) == 1:
            x = x.as_strided(x.shape, (1, x.shape[0]))
        return convolve(x, *args, **kwargs)

    convolve = replace_name(ops, "causal_conv1d_fwd_cpu", convolve_restrided)
