"""What to change, from the tokens that each reason cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil

from cluster.routing.reasons import CHANGING_SYSTEM, MERGED_REMINDERS

MIN_SHARE = 0.02  # of the computed tokens
NAMED_TENANTS = 3
HABIT_REMEDIES: dict[str, tuple[str, str, str | None]] = {
    CHANGING_SYSTEM: (
        "A system prompt's start keeps changing",
        "The prompts diverge early, so nothing after that can hit. Move what changes, such as a time or a request "
        "id, into the last message.",
        None,
    ),
    MERGED_REMINDERS: (
        "An agent's system reminders are merged into the first system message",
        "The chat template allows only a leading system message, so vLLM moves each reminder there and the turn "
        "misses. This flag wraps the template to leave them in place.",
        "vllm_flags: --keep-system-messages",
    ),
}


@dataclass
class CacheSetup:
    host_bytes: int  # the least that a pod has; 0 with the tier off
    has_store: bool
    match_tokens: int  # the coarsest
    has_mamba: bool
    placing: bool = True
    has_peers: bool = False  # pods restore from each other's host memory
    disk_bytes: int = 0  # the least that a pod has
    lacking_bytes: int = 0  # the most that a pod's last tier has lacked; 0 until that has been measured


@dataclass
class TenantTokens:
    tenant: str
    tokens: int


@dataclass
class Advice:
    cause: str
    tokens: int
    title: str
    action: str
    setting: str | None
    tenants: list[TenantTokens] = field(default_factory=list)  # those who lost the most


def advise(tokens: Mapping[str, int], computed_tokens: int, setup: CacheSetup) -> list[Advice]:
    """`tokens` is by reason and by habit. The costliest comes first."""
    advice = [
        Advice(cause, tokens[cause], *remedy)
        for cause, remedy in _remedies(setup).items()
        if tokens.get(cause, 0) > MIN_SHARE * computed_tokens
    ]
    return sorted(advice, key=lambda each: -each.tokens)


def tenants_with(cause: str, causes: Mapping[str, int]) -> list[TenantTokens]:
    """`causes` is as in `Counters`. The costliest comes first."""
    tenants = []
    for name, tokens in causes.items():
        tenant, _, tenants_cause = name.partition(" ")
        if tenants_cause == cause and tokens:
            tenants.append(TenantTokens(tenant, tokens))
    return sorted(tenants, key=lambda each: -each.tokens)[:NAMED_TENANTS]


def _remedies(setup: CacheSetup) -> dict[str, tuple[str, str, str | None]]:
    remedies: dict[str, tuple[str, str, str | None]] = {
        "evicted": ("Memory is the limit: prefixes are evicted before they are used again", *_for_evictions(setup)),
        "routed_by_load": ("Requests go to pods that lack their prefix", *_for_other_pods(setup)),
        "no_checkpoint": (
            "Prompts branch where no checkpoint was kept",
            "Send a shared prefix once by itself, so that the first request that uses it hits."
            if setup.placing
            else "Let the router place checkpoints at branches and at the ends of system prompts.",
            None if setup.placing else "placement: true",
        ),
        "skipped": (
            "Requests skip the cache",
            "Where they are not needed, drop `prompt_logprobs`, `echo` and `skip_reading_prefix_cache` from requests.",
            None,
        ),
        "failed_restore": ("Restores fail, and their tokens are computed", *_for_failed_restores(setup)),
        **HABIT_REMEDIES,
    }
    flag, finest = ("--prefix-match-unit", 16) if setup.has_mamba else ("--block-size", 32)
    if setup.match_tokens > finest:
        remedies["below_unit"] = (
            f"Shared text ends inside a match unit of {setup.match_tokens} tokens",
            "Make the unit finer, as far as the device allows.",
            f"vllm_flags: {flag} {finest}",
        )
    return remedies


def _for_evictions(setup: CacheSetup) -> tuple[str, str | None]:
    if not setup.host_bytes:
        return "Keep them in host memory.", "tier: host"
    tier_bytes = setup.disk_bytes or setup.host_bytes
    wanted_gib = ceil((tier_bytes + (setup.lacking_bytes or tier_bytes)) / 2**30)
    measured = ""
    if setup.lacking_bytes:
        measured = f"With {ceil(setup.lacking_bytes / 2**30)} GiB more, each pod would have kept nine in ten of them. "
    if setup.disk_bytes:
        return f"{measured}Give each pod more of its disk.", f"disk_size: {wanted_gib}GiB"
    store = ", or the store a larger `store_size`" if setup.has_store else ""
    return f"{measured}Give each pod more host memory or a `disk_cache`{store}.", f"host_memory: {wanted_gib}GiB"


def _for_other_pods(setup: CacheSetup) -> tuple[str, str | None]:
    if setup.has_peers:
        return (
            "Restores from other pods are too slow, or these pods cannot share: see each pod's restore speeds, and "
            "which pods restore from each other.",
            None,
        )
    if setup.has_store:
        return (
            "The store is too small, too slow or not shared by these pods: see which pods restore from each other.",
            "store_size",
        )
    setting = "peer_restore: true" if setup.host_bytes else "tier: host"
    return "Let any pod restore what a busy one holds in its host memory.", setting


def _for_failed_restores(setup: CacheSetup) -> tuple[str, str | None]:
    store = "Check that the store is up, near, and not evicting by itself. Its budget must fit its memory."
    peers = "Check that the pods can reach each other, and that none is failing or short of host memory."
    if not setup.has_store:
        return peers, None
    return (f"{store} {peers}" if setup.has_peers else store), "store_size"
