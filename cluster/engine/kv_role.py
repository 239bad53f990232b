"""vLLM and Ascend's plugin take an engine with a KV connector for one half of a prefill and decode pair.

A pod is neither half: it computes prompts and serves clients. This undoes what follows from that mistake.
"""

from copy import copy
from functools import cache
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig

from cluster.config.patching import replace_name


class RolelessTransferConfig(KVTransferConfig):  # type: ignore[misc]
    """Under this config, Ascend's plugin runs a model as it does with no connector.

    For a consumer it quantizes W8A8_MIX layers statically (quantization/methods/w8a8/w8a8_pdmix.py), frees weights that
    a prefill needs (attention/sfa_v1.py), and in 0.30 stops aligning chunks. For a producer it gives up an int8 cache
    (quantization/methods/kv_cache/kv_c8.py).
    """

    is_kv_producer = False
    is_kv_consumer = False


def prepare_for_restores(scheduler: Any) -> None:
    """Sets what vLLM would for a consumer with the policy `recompute`, which on Ascend the config cannot ask for."""
    replace_name(scheduler, "recompute_kv_load_failures", True)
    if scheduler.vllm_config.max_concurrent_batches > 1:
        # A restore must not fill a freed block to which a step in flight still writes.
        replace_name(scheduler, "defer_block_free", True)


@cache
def keep_embeds_opt_in() -> None:
    """vLLM turns `enable_mm_embeds` on for a consumer (config/vllm.py), and a tensor of a wrong shape kills the engine.

    Each process needs this before it builds a config.
    """

    def resolve_without_connector(config: Any) -> None:
        without_connector = copy(config)  # it shares the model's config, which is all that is changed
        without_connector.kv_transfer_config = None
        resolve(without_connector)

    resolve = replace_name(VllmConfig, "_resolve_mm_embedding_inputs", resolve_without_connector)


def keep_chunks_aligned(scheduler: Any) -> None:
    """vllm-ascend 0.30 ends a consumer's later chunks anywhere (patch/platform/patch_mamba_block_aligned_split.py).

    The state at such an end is then cached as that of the next block edge, and a hit there gives a wrong answer. Our
    connector has no role there, but an operator's own needs one.
    """
    config = scheduler.vllm_config
    if not (config.kv_transfer_config and config.kv_transfer_config.is_kv_consumer):
        return
    # With no connector at all, the plugin would also stop giving up a draft's last block, unlike its coordinator.
    without_role = copy(config)
    without_role.kv_transfer_config = KVTransferConfig()

    def split_without_role(request: Any, new_tokens: int, local_tokens: int = 0, external_tokens: int = 0) -> Any:
        start = request.num_computed_tokens + local_tokens + external_tokens
        # The plugin's reason holds for the last token, which is padded with drafts that must stay together.
        if start < request.num_tokens - 1:
            scheduler.vllm_config = without_role
        try:
            return split(request, new_tokens, local_tokens, external_tokens)
        finally:
            scheduler.vllm_config = config

    split = replace_name(scheduler, "_mamba_block_aligned_split", split_without_role)
