"""Faults and gaps in vLLM's CPU back end, each of which would kill the engine of some model."""

from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from cluster.config.patching import replace_name

try:
    from vllm import _cpu_ops as ops
except ImportError:  # before vLLM 0.35
    from vllm import _custom_ops as ops


def fix_cpu_back_end() -> None:
    # Linux kills a process that uses AMX without asking. A large matrix product asks, and attention does not.
    torch.cpu._init_amx()
    split_mamba2_prefills()
    allow_one_token_prefills()
    allow_eager_pipelines()
    allow_spread_experts()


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


def allow_eager_pipelines() -> None:
    """Only a warm-up makes a later stage's input buffers, and an eager engine skips it (v1/worker/cpu_worker.py)."""
    try:
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner
    except ModuleNotFoundError:  # vLLM 0.35 has another runner
        return

    def receive_into_buffers(runner: Any, *args: Any, **options: Any) -> Any:
        if runner.intermediate_tensors is None:
            make_buffers = runner.model.make_empty_intermediate_tensors
            runner.intermediate_tensors = make_buffers(runner.max_num_tokens, runner.model_config.dtype, runner.device)
        return receive(runner, *args, **options)

    receive = replace_name(CPUModelRunner, "sync_and_gather_intermediate_tensors", receive_into_buffers)


def allow_spread_experts() -> None:
    """Ranks exchange their tokens at each layer of experts (distributed/device_communicators/all2all.py).

    On a CPU both collectives for that raise, and the kernel takes an expert's global number for its place on this rank.
    """

    def apply_to_own(experts: Any, **arguments: Any) -> None:
        if arguments["expert_map"] is None:
            apply(experts, **arguments)
            return
        places = arguments["expert_map"][arguments["topk_ids"]]  # -1 for an expert of another rank
        is_own = places >= 0
        own = {"topk_ids": places.clamp(min=0), "topk_weights": arguments["topk_weights"] * is_own}
        apply(experts, **arguments | own)
        if arguments["apply_router_weight_on_input"]:  # each token then has one expert, whose weight the kernel skips
            arguments["output"] *= is_own

    apply = replace_name(CPUUnquantizedExperts, "apply", apply_to_own)
    replace_name(CpuCommunicator, "all_gatherv", gather_uneven)
    replace_name(CpuCommunicator, "reduce_scatterv", sum_and_scatter_uneven)


def gather_uneven(group: Any, tensors: Any, dim: int, sizes: list[int] | None) -> Any:
    """Joins each rank's tensor, or each of its list of them. `sizes` are their lengths along `dim`, if those differ."""
    if isinstance(tensors, list):
        return [gather_uneven(group, tensor, dim, sizes) for tensor in tensors]
    sizes = sizes or [tensors.shape[dim]] * group.world_size
    rows = tensors.movedim(dim, 0)
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = group.all_gather(padded, 0).chunk(group.world_size)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]).movedim(0, dim)


def sum_and_scatter_uneven(group: Any, tensor: Any, dim: int, sizes: list[int] | None) -> Any:
    """This rank's part of the sum of all ranks' tensors."""
    total = group.all_reduce(tensor.to(torch.float32, copy=True))  # in place, so on a copy
    parts = total.split(sizes or total.shape[dim] // group.world_size, dim)
    return parts[group.rank_in_group].to(tensor.dtype)
