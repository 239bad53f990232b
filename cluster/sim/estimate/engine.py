"""One pod's cache and speeds. The shares of the rated figures are assumed, and have not been measured."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from cluster.errors import WarmpodError
from cluster.sim.estimate.architecture import Architecture
from cluster.sim.estimate.cache_spec import CacheSpec, cache_spec
from cluster.sim.estimate.gpus import Gpu
from cluster.sim.estimate.options import PLAIN_BITS, Options

COMPUTE_SHARE = 0.5
EXPERTS_COMPUTE_SHARE = 0.25  # for a model with experts, each of which gets few of a step's tokens
BANDWIDTH_SHARE = 0.8  # of the GPU's memory, and of PCIe
RESERVED_BYTES = 4 << 30  # on each GPU, for activations and graphs
STEP_OVERHEAD_S = 0.002
BUSY_REQUESTS = 64  # a step's time is taken to be a line through its times with one request, and with these
MAX_ADVISED_RANKS = 8
MAX_REPLAY_PAGE_TOKENS = 512
PAGES_IN_A_PROMPT = 128  # a replay takes time for each page, and with this many it loses under 1% of a hit


@dataclass(frozen=True)
class Speeds:
    """Each is named as in `Setup`."""

    prefill_tokens_per_s: float
    doubling_tokens: int
    step_s: float
    request_step_s: float
    device_gbit_per_s: float
    bus_gbit_per_s: float


@dataclass(frozen=True)
class Estimate:
    gpus: int
    weight_bytes: int
    pages: int
    cache: CacheSpec
    speeds: Speeds

    def replay_page_tokens(self, unit_tokens: int, mean_prompt_tokens: float) -> int:
        """A whole number of the trace's blocks. Where prompts are long, it joins several of vLLM's small blocks."""
        cache = self.cache
        page_tokens: float = cache.block_tokens
        if cache.window_groups:  # it matches inside pages, as a hybrid does
            page_tokens = min(cache.window_tokens, MAX_REPLAY_PAGE_TOKENS)
        elif not cache.state_groups:
            page_tokens = max(page_tokens, min(mean_prompt_tokens / PAGES_IN_A_PROMPT, MAX_REPLAY_PAGE_TOKENS))
        return max(round(page_tokens / unit_tokens), 1) * unit_tokens

    def in_pages_of(self, page_tokens: int) -> dict[str, Any]:
        """The fields of `Setup` for the same bytes in such pages. A window's blocks count as a checkpoint."""
        cache = self.cache
        page_bytes = page_tokens * cache.token_bytes
        checkpoint_pages = cache.checkpoint_pages * cache.page_bytes / page_bytes
        return {
            "page_tokens": page_tokens,
            "page_mib": page_bytes / 2**20,
            "pages": int(self.pages * cache.page_bytes / page_bytes),
            "mamba_groups": max(round(checkpoint_pages), 1) if checkpoint_pages else 0,
        }


def estimate(model: Architecture, gpu: Gpu, options: Options) -> Estimate:
    cache = cache_spec(model, gpu, options)
    weight_bytes = _weight_bytes(model, options)
    pages = int(_cache_bytes(model, gpu, options) // cache.page_bytes)
    if pages < 1:
        raise WarmpodError(
            f"The model's {weight_bytes / 2**30:,.0f} GiB of weights leave no room for a cache in "
            f"{options.gpus} x {gpu.memory_gib:g} GiB. Add `-- {_flags_that_fit(model, gpu, options)}`"
        )
    return Estimate(options.gpus, round(weight_bytes), pages, cache, _speeds(model, gpu, options, cache))


def _layer_bytes(model: Architecture, options: Options) -> tuple[float, float]:
    """Of the weights that every token uses, and of the pod's experts, which vLLM spreads over data-parallel ranks."""
    only_experts = model.expert_parameters and options.weight_bits < 8  # as the published checkpoints have it
    shared_bits = PLAIN_BITS if only_experts else options.weight_bits
    expert_bytes = model.expert_parameters * options.weight_bits / 8 / options.data_parallel
    return model.shared_parameters * shared_bits / 8, expert_bytes


def _weight_bytes(model: Architecture, options: Options) -> float:
    return model.embedding_parameters * PLAIN_BITS / 8 + sum(_layer_bytes(model, options))


def _cache_bytes(model: Architecture, gpu: Gpu, options: Options) -> float:
    usable_bytes = gpu.memory_gib * 2**30 * options.memory_share - RESERVED_BYTES
    if usable_bytes <= 0:
        raise WarmpodError(f"--gpu-memory-utilization {options.memory_share:g} leaves no memory for the model")
    return options.gpus * usable_bytes - _weight_bytes(model, options)


def _flags_that_fit(model: Architecture, gpu: Gpu, options: Options) -> str:
    gpus = 1 << options.gpus.bit_length()
    while _cache_bytes(model, gpu, replace(options, tensor_parallel=gpus, pipeline_parallel=1)) <= 0:
        gpus *= 2
    if gpus <= MAX_ADVISED_RANKS:
        return f"--tensor-parallel-size {gpus}"
    return f"--tensor-parallel-size {MAX_ADVISED_RANKS} --pipeline-parallel-size {gpus // MAX_ADVISED_RANKS}"


def _speeds(model: Architecture, gpu: Gpu, options: Options, cache: CacheSpec) -> Speeds:
    """Prefill is bound by arithmetic, and a step by reading memory, which a pipeline's stages do in turn."""
    tflops = gpu.fp8_tflops if options.weight_bits == 8 else gpu.bf16_tflops
    share = EXPERTS_COMPUTE_SHARE if model.expert_parameters else COMPUTE_SHARE
    token_s = 2 * model.active_parameters / (options.gpus * tflops * 1e12 * share)
    attention = model.attention
    pair_flops = 2 * attention.heads * (attention.key_size + attention.value_size)  # for a token and one before it
    pair_flops *= model.full_layers or model.window_layers
    pair_s = pair_flops / (options.gpus * gpu.bf16_tflops * 1e12 * COMPUTE_SHARE)

    bytes_per_s = options.tensor_parallel * gpu.memory_gb_per_s * 1e9 * BANDWIDTH_SHARE
    shared_bytes, expert_bytes = _layer_bytes(model, options)
    shared_bytes += model.output_parameters * PLAIN_BITS / 8

    def read_expert_bytes(requests: int) -> float:
        return expert_bytes * (1 - (1 - model.active_share) ** (requests * options.data_parallel))

    request_bytes = (read_expert_bytes(BUSY_REQUESTS) - read_expert_bytes(1)) / (BUSY_REQUESTS - 1)
    request_bytes += (cache.checkpoint_pages + cache.state_groups) * cache.page_bytes  # a state is written too
    return Speeds(
        prefill_tokens_per_s=1 / token_s,
        doubling_tokens=ceil(token_s / pair_s),
        step_s=STEP_OVERHEAD_S + (shared_bytes + read_expert_bytes(1)) / bytes_per_s,
        request_step_s=token_s + request_bytes / bytes_per_s,
        device_gbit_per_s=8 * bytes_per_s / 1e9,
        bus_gbit_per_s=8 * options.gpus * gpu.pcie_gb_per_s * BANDWIDTH_SHARE,
    )
