"""Keeps what a prefill pod has just computed out of the `cached_tokens` that a decode pod reports."""

from collections.abc import Container, Mapping
from typing import Any


class CachedTokenLimits:
    def __init__(self) -> None:
        self.by_request: dict[str, int] = {}

    def apply(self, stats_by_request: Mapping[str, Any], unfinished: Container[str]) -> None:
        """Every route's `usage` takes these two of vLLM's `PrefillStats`. The others still say what this pod did."""
        for request_id in list(self.by_request):
            if stats := stats_by_request.get(request_id):
                prefilled_tokens = max(stats.num_cached_tokens - self.by_request.pop(request_id), 0)
                stats.num_cached_tokens -= prefilled_tokens
                stats.num_cache_creation_tokens += prefilled_tokens
            elif request_id not in unfinished:
                del self.by_request[request_id]
