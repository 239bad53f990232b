"""Reads a scheduler's true cache layout and contents. Most of these names are private to vLLM."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core import kv_cache_coordinator, kv_cache_utils
from vllm.v1.request import Request

from cluster.config.flags import HASH_ALGORITHM
from cluster.config.vllm_releases import has_ascend_030
from cluster.errors import Unsupported
from cluster.prefix.keys import probe_prompts, probes_of, short_key
from cluster.prefix.layout import CacheGroup, Kind, Layout, Scheme
from cluster.protocol.reports import Event

# Keyed by the class that defines the look-up, so a subclass counts as known only while it inherits a known rule.
KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "MambaManager": "mamba",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunked",
    "DFlashSlidingWindowManager": "draft_window",
}
# vllm-ascend 0.30 defines these look-ups anew (patch/platform/patch_kv_cache_coordinator.py, patch_mamba_manager.py).
# They follow vLLM's rules but for `skips_eagle_block_drop`. Another release's may differ, and so stay unknown.
ASCEND_030_RULES = {"AscendHybridKVCacheCoordinator": "HybridKVCacheCoordinator", "AscendMambaManager": "MambaManager"}


def read_layout(scheduler: Any) -> Layout:
    manager = scheduler.kv_cache_manager
    coordinator = manager.coordinator
    if not manager.enable_caching:
        raise Unsupported("prefix caching is off")
    if (algorithm := scheduler.cache_config.prefix_caching_hash_algo) != HASH_ALGORITHM:
        raise Unsupported(f"it hashes with {algorithm}, not {HASH_ALGORITHM}")
    if _rule_owner(coordinator) == "UnitaryKVCacheCoordinator":
        match_tokens = coordinator.block_size
        lookups = [[0]]
    elif _rule_owner(coordinator) == "HybridKVCacheCoordinator":
        match_tokens = coordinator._cache_hit_alignment_tokens
        lookups = [group.group_ids for group in coordinator.attention_groups]
    else:
        raise Unsupported(f"its cache has an unknown coordinator ({type(coordinator).__name__})")
    kv_cache_utils.init_none_hash(sha256_cbor)  # the engine does the same, but only after it has built the scheduler
    lookahead_tokens = getattr(scheduler, "num_hash_lookahead_tokens", 0)
    scheme = Scheme(scheduler.hash_block_size, bytes(kv_cache_utils.NONE_HASH), lookahead_tokens)
    groups = tuple(_read_group(coordinator, members, match_tokens) for members in lookups)
    return Layout(
        scheme=replace(scheme, tagged=probe_keys(scheme) == probes_of(scheme, sha256_cbor)),
        groups=groups,
        block_tokens=scheduler.block_size,
        match_tokens=match_tokens,
        replay_tokens=getattr(scheduler, "prefix_replay_tokens", 0),
        margin_spares_last_token=any(group.draft for group in groups)
        and not hasattr(kv_cache_coordinator, "eagle_proof_margin"),
    )


def _rule_owner(holder: Any) -> str:
    owner = str(holder.find_longest_cache_hit.__qualname__.partition(".")[0])
    return ASCEND_030_RULES.get(owner, owner) if has_ascend_030() else owner


def _read_group(coordinator: Any, members: list[int], match_tokens: int) -> CacheGroup:
    manager = coordinator.single_type_managers[members[0]]
    kind = KINDS.get(_rule_owner(manager))
    if kind is None:
        raise Unsupported(f"its cache has an unknown kind of group ({type(manager).__name__})")
    settings = manager.manager_config.params if hasattr(manager, "manager_config") else manager.kv_cache_spec
    span_tokens = 0
    if kind == "window":
        span_tokens = settings.sliding_window
    elif kind == "chunked":
        span_tokens = settings.attention_chunk_size
    elif kind == "draft_window":
        span_tokens = manager.sliding_window_reach(manager.manager_config)
    # Only up to vLLM 0.32. With no connector, Ascend's coordinator keeps the end of a draft group's match.
    draft = getattr(manager, "use_eagle", False) and not getattr(coordinator, "skips_eagle_block_drop", False)
    margin_tokens = 0
    if draft and kind != "mamba" and len(coordinator.single_type_managers) > 1:
        margin_tokens = min(manager.block_size, match_tokens) if kind == "full" else manager.block_size
    return CacheGroup(kind, manager.block_size, tuple(members), span_tokens, draft, margin_tokens)


def probe_keys(scheme: Scheme) -> tuple[int, ...]:
    lookahead = [scheme.lookahead_tokens] if scheme.lookahead_tokens else []
    hasher = kv_cache_utils.get_request_block_hasher(scheme.unit_tokens, sha256_cbor, *lookahead)
    requests = (
        Request(
            "probe",
            list(prompt.tokens),
            SamplingParams(),
            None,
            cache_salt=prompt.salt,
            lora_request=prompt.lora and LoRARequest(prompt.lora[0], 1, prompt.lora[1]),
            block_hasher=hasher,
        )
        for prompt in probe_prompts(scheme)
    )
    return tuple(short_key(request.block_hashes[-1]) for request in requests)


def pool_snapshot(pool: Any) -> list[Event]:
    """The events that rebuild the block pool's contents, with one entry for each copy of a key."""
    keys: defaultdict[int, list[int]] = defaultdict(list)
    group_of = kv_cache_utils.get_group_id
    hash_of = kv_cache_utils.get_block_hash
    further_entries = pool.cached_block_hashes_by_block
    for block in pool.blocks:
        if block.block_hash is not None:
            for entry in (block.block_hash, *further_entries.get(block.block_id, ())):
                keys[group_of(entry)].append(short_key(hash_of(entry)))
    return [Event("clear"), *(Event("store", group, group_keys) for group, group_keys in keys.items())]
