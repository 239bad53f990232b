"""A pod's counts since its engine started. They add up over pods, and subtract over time."""

import operator
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import starmap, zip_longest
from typing import Any, Self, TypeVar

from msgspec import Struct, field
from msgspec.structs import astuple

T = TypeVar("T")
USAGE_FIELDS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
# Upper bounds of the histograms' buckets, in seconds. A last bucket takes the rest.
TTFT_BOUNDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 60)
ROUTING_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1)
TOKEN_GAP_BOUNDS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 5)


class Service(Struct, omit_defaults=True):
    """How one tenant's requests of one class fared with one model."""

    requests: int = 0
    errors: int = 0  # it failed through no fault of its own
    invalid: int = 0  # it was turned down for what it asked
    refusals: int = 0  # it got 429
    preemptions: int = 0
    retries: int = 0
    ttft_s: float = 0
    ttft_buckets: list[int] = field(default_factory=list)
    token_gap_s: float = 0  # each request counts once, with its mean
    token_gap_buckets: list[int] = field(default_factory=list)


class Counters(Struct, omit_defaults=True):
    """As in vLLM's own metrics, a prompt that skips reading is no query."""

    requests: int = 0
    hbm_hit_tokens: int = 0
    hbm_query_tokens: int = 0
    external_hit_tokens: int = 0
    external_query_tokens: int = 0
    computed: dict[str, int] = field(default_factory=dict)  # tokens by reason
    habits: dict[str, int] = field(default_factory=dict)
    saved_s: float = 0  # the hit tokens, at the pod's speed of prefill
    ttft_s: float = 0
    ttft_buckets: list[int] = field(default_factory=list)
    routing_s: float = 0
    routing_buckets: list[int] = field(default_factory=list)
    predictions: int = 0
    exact_predictions: int = 0
    prediction_error_tokens: int = 0
    unreadable_events: int = 0
    failed_restores: int = 0
    missing_entries: int = 0
    corrupt_entries: int = 0
    store_errors: int = 0
    disk_errors: int = 0
    dropped_writes: int = 0
    tokenized_once: int = 0  # requests whose token ids came from the router
    peer_restores: int = 0  # those that read some other pod's host memory
    peer_restored_bytes: int = 0
    taken_over_bytes: int = 0  # from draining pods
    peer_errors: int = 0
    reused_slots: int = 0
    preemptions: int = 0
    recomputed_tokens: int = 0  # by preempted requests, when they went on
    # A decode pod counts these. The prefill pod counts the prompt's hit and its computed tokens.
    split_requests: int = 0
    failed_splits: int = 0  # the prefill pod failed
    split_tail_tokens: int = 0  # computed after the restore from the prefill pod
    read_ahead_bytes: int = 0  # while the prefill pod was still computing
    usage: dict[str, list[int]] = field(default_factory=dict)  # `USAGE_FIELDS`, by a tenant, a space and a model
    service: dict[str, Service] = field(default_factory=dict)  # by a tenant, a class and a model, with spaces between
    outcomes: dict[str, int] = field(default_factory=dict)  # requests by how they ended, with a good key or without
    causes: dict[str, int] = field(default_factory=dict)  # computed tokens, by a tenant, a space and a reason or habit

    @property
    def hit_tokens(self) -> int:
        return self.hbm_hit_tokens + self.external_hit_tokens

    def __add__(self, other: Self) -> Self:
        return _combine(operator.add, self, other)

    def __sub__(self, other: Self) -> Self:
        return _combine(lambda ours, theirs: max(ours - theirs, 0), self, other)

    def __or__(self, other: Self) -> Self:
        return _combine(max, self, other)


def _combine(operation: Callable[[Any, Any], Any], ours: T, theirs: T) -> T:
    """What only `ours` has stays as it is, so adding one request costs the same however many tenants there are."""
    combined: Any
    if isinstance(ours, Struct) and isinstance(theirs, Struct):
        combined = type(ours)(*map(partial(_combine, operation), astuple(ours), astuple(theirs)))
    elif isinstance(ours, list) and isinstance(theirs, list):
        combined = list(starmap(operation, zip_longest(ours, theirs, fillvalue=0)))
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        combined = ours | {key: _combine(operation, ours.get(key, type(each)()), each) for key, each in theirs.items()}
    else:
        combined = operation(ours, theirs)
    return combined  # type: ignore[no-any-return]


def one_in_bucket(bounds: tuple[float, ...], seconds: float) -> list[int]:
    return [0] * bisect_left(bounds, seconds) + [1]


def quantile(bounds: tuple[float, ...], buckets: list[int], share: float) -> float | None:
    """Interpolated inside its bucket, as Prometheus does."""
    rank = share * sum(buckets)
    low = 0.0
    for high, count in zip(bounds, buckets, strict=False):
        if count and count >= rank:
            return low + (high - low) * rank / count
        rank = rank - count
        low = high
    return low if any(buckets) else None
