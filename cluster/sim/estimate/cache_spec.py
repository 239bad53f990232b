"""The blocks and pages that vLLM gives a model on a GPU."""

from dataclasses import dataclass
from math import ceil

from cluster.errors import WarmpodError
from cluster.sim.estimate.architecture import Architecture, State
from cluster.sim.estimate.gpus import Gpu
from cluster.sim.estimate.options import Options

BLOCK_TOKENS = 16
CONV_BYTES = 2  # of one value, as the model's own
PADDED_SHARE = 1.5  # `_get_kv_cache_groups_uniform_page_size` in v1/core/kv_cache_utils.py


@dataclass(frozen=True)
class CacheSpec:
    block_tokens: int
    page_bytes: int  # a block of one group of layers, on all GPUs together
    full_groups: int
    window_groups: int
    state_groups: int
    window_tokens: int

    @property
    def token_bytes(self) -> float:
        return self.full_groups * self.page_bytes / self.block_tokens

    @property
    def checkpoint_pages(self) -> int:
        return self.state_groups + self.window_groups * ceil(self.window_tokens / self.block_tokens)


def cache_spec(model: Architecture, gpu: Gpu, options: Options) -> CacheSpec:
    ranks = options.tensor_parallel
    attention = model.attention
    if attention.heads % ranks or max(attention.kv_heads, ranks) % min(attention.kv_heads, ranks):
        raise WarmpodError(
            f"--tensor-parallel-size {ranks} does not fit the model's {attention.heads} heads "
            f"and {attention.kv_heads} key heads"
        )
    # With more ranks than key heads, several ranks keep the same one.
    values = attention.latent_size or 2 * attention.key_size * max(attention.kv_heads // ranks, 1)
    token_bytes = values * options.kv_bytes
    block_tokens = options.block_tokens or (gpu.mla_block_tokens if attention.latent_size else BLOCK_TOKENS)
    if model.state_layers:  # a block must hold a state (`_align_hybrid_block_size` in platforms/interface.py)
        block_tokens *= ceil(_state_bytes(model.state, options) / (block_tokens * token_bytes))
    group_layers = _group_layers([model.full_layers, model.window_layers, model.state_layers])
    full_layers, window_layers = model.full_layers, model.window_layers
    if not full_layers:  # the pages behind the window stay cached
        full_layers, window_layers = window_layers, 0
    return CacheSpec(
        block_tokens=block_tokens,
        page_bytes=block_tokens * token_bytes * group_layers * ranks,
        full_groups=ceil(full_layers / group_layers),
        window_groups=ceil(window_layers / group_layers),
        state_groups=ceil(model.state_layers / group_layers),
        window_tokens=model.window_tokens,
    )


def _state_bytes(state: State, options: Options) -> int:
    """Of one layer on one rank (`MambaStateShapeCalculator` in model_executor/layers/mamba/mamba_utils.py)."""
    ranks = options.tensor_parallel
    groups = ranks if state.groups % ranks else state.groups
    conv_values = (state.inner_size + 2 * groups * state.state_size) // ranks * (state.conv_kernel - 1)
    ssm_values = ceil(state.inner_size / ranks) * state.state_size
    return conv_values * CONV_BYTES + ssm_values * options.ssm_bytes


def _group_layers(layers_by_kind: list[int]) -> int:
    """Every group has as many layers, and some are padded to that."""
    counts = [count for count in layers_by_kind if count]
    return max(counts) if max(counts) < PADDED_SHARE * min(counts) else min(counts)
