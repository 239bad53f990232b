"""What vLLM's CPU back end lacks to spread a mixture of experts over ranks."""

from functools import cache
from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

from cluster.config.patching import replace_name


@cache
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
