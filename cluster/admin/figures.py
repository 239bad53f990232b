"""Counters as status and the dashboard give them."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from cluster.admin.advice import CacheSetup, advise, tenants_with
from cluster.index.counters import TOKEN_GAP_BOUNDS, TTFT_BOUNDS, USAGE_FIELDS, Counters, quantile
from cluster.index.mirror import MirroredPod
from cluster.routing.reasons import HABITS, LABELS

POOL_FAULTS = (
    "failed_restores",
    "missing_entries",
    "corrupt_entries",
    "store_errors",
    "disk_errors",
    "dropped_writes",
    "peer_errors",
    "reused_slots",
)
SERVICE_COUNTS = ("requests", "errors", "invalid", "refusals", "preemptions", "retries")


def figures(counters: Counters) -> dict[str, Any]:
    return {
        "hbm": {"hit_tokens": counters.hbm_hit_tokens, "query_tokens": counters.hbm_query_tokens},
        "external": {"hit_tokens": counters.external_hit_tokens, "query_tokens": counters.external_query_tokens},
        "requests": counters.requests,
        "tokenized_once": counters.tokenized_once,
        "prompt_tokens": counters.hit_tokens + sum(counters.computed.values()),
        "cached_tokens": counters.hit_tokens,
        "computed": {reason: counters.computed.get(reason, 0) for reason in LABELS},
        "habits": {habit: counters.habits.get(habit, 0) for habit in HABITS},
        "prefill_saved_s": round(counters.saved_s, 3),
        "ttft_s": _spread(TTFT_BOUNDS, counters.ttft_buckets, counters.ttft_s),
        "preemptions": counters.preemptions,
        "recomputed_tokens": counters.recomputed_tokens,
        "pool_faults": {name: getattr(counters, name) for name in POOL_FAULTS},
        "peers": {
            "restores": counters.peer_restores,
            "restored_bytes": counters.peer_restored_bytes,
            "taken_over_bytes": counters.taken_over_bytes,
        },
        "split": {
            "requests": counters.split_requests,
            "failed": counters.failed_splits,
            "tail_tokens": counters.split_tail_tokens,
            "read_ahead_bytes": counters.read_ahead_bytes,
        },
        "predictions": {
            "requests": counters.predictions,
            "exact": counters.exact_predictions,
            "error_tokens": counters.prediction_error_tokens,
        },
    }


def service_rows(counters: Counters) -> list[dict[str, Any]]:
    """One for each tenant, class and model that has had a request."""
    rows = []
    for name, service in sorted(counters.service.items()):
        if service.requests:
            row: dict[str, Any] = dict(zip(("tenant", "class", "model"), name.split(" ", 2), strict=True))
            row |= {count: getattr(service, count) for count in SERVICE_COUNTS}
            row["ttft_s"] = _spread(TTFT_BOUNDS, service.ttft_buckets, service.ttft_s)
            row["token_gap_s"] = _spread(TOKEN_GAP_BOUNDS, service.token_gap_buckets, service.token_gap_s)
            rows.append(row)
    return rows


def _spread(bounds: tuple[float, ...], buckets: list[int], sum_s: float) -> dict[str, float | None]:
    return {
        "mean": round(sum_s / sum(buckets), 6) if any(buckets) else None,
        "p50": quantile(bounds, buckets, 0.5),
        "p90": quantile(bounds, buckets, 0.9),
    }


def usage_rows(usage: Counters) -> list[dict[str, Any]]:
    """One for each tenant and model that has had a request."""
    rows = []
    for name, counts in sorted(usage.usage.items()):
        tenant, _, model = name.partition(" ")
        if any(counts):
            rows.append({"tenant": tenant, "model": model} | dict(zip(USAGE_FIELDS, counts, strict=False)))
    return rows


def usage_by_tenant(usage: Counters, known_tenants: list[str]) -> dict[str, dict[str, Any]]:
    tenants: dict[str, dict[str, Any]] = {}
    rows = usage_rows(usage)
    for name in sorted({*known_tenants, *(row["tenant"] for row in rows)}):
        tenants[name] = dict.fromkeys(USAGE_FIELDS, 0) | {"models": {}}
    for row in rows:
        tenant = tenants[row["tenant"]]
        tenant["models"][row["model"]] = {name: row[name] for name in USAGE_FIELDS}
        tenant |= {name: tenant[name] + row[name] for name in USAGE_FIELDS}
    return tenants


def advice_for(counters: Counters, pods: Collection[MirroredPod], placing: bool) -> list[dict[str, Any]]:
    infos = [pod.info for pod in pods]
    layouts = [info.layout for info in infos if info.layout]
    if not (coarsest := max(layouts, key=lambda layout: layout.match_tokens, default=None)):
        return []
    setup = CacheSetup(
        host_bytes=min((info.pool.host_bytes * info.ranks for info in infos if info.pool), default=0),
        has_store=any(info.space for info in infos),
        match_tokens=coarsest.match_tokens,
        has_mamba=any(group.kind == "mamba" for group in coarsest.groups),
        placing=placing,
        has_peers=any(info.pool and info.pool.peer_space for info in infos),
        disk_bytes=min((info.pool.disk_bytes * info.ranks for info in infos if info.pool), default=0),
        lacking_bytes=max(pod.latest.engine.lacking_bytes * pod.info.ranks for pod in pods),
    )
    advice = advise(counters.computed | counters.habits, sum(counters.computed.values()), setup)
    for each in advice:
        each.tenants = tenants_with(each.cause, counters.causes)
    return list(map(asdict, advice))
