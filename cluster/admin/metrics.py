"""The body of `GET /metrics`: ours from the status, and each engine's own with its pod as a label."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import aiohttp
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from cluster.index.counters import ROUTING_BOUNDS, TOKEN_GAP_BOUNDS, TTFT_BOUNDS, USAGE_FIELDS, Counters
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.ranks import whole_id

SCRAPE_S = 3
TIERS = ("hbm", "external")
_SAMPLE = re.compile(r"([\w:]+)(?:\{(.*)\})? (.*)")


async def metrics(http: aiohttp.ClientSession, infos: list[PodInfo], status: dict[str, Any], totals: Counters) -> bytes:
    async def scrape(info: PodInfo) -> str:
        try:
            async with asyncio.timeout(SCRAPE_S), http.get(f"{info.url}/metrics", raise_for_status=True) as reply:
                return await reply.text()
        except (aiohttp.ClientError, TimeoutError):
            return ""

    # One server gives the metrics of all its ranks, and vLLM's label `engine` tells them apart.
    infos = sorted((info for info in infos if not info.rank), key=lambda info: info.id)
    texts = dict(zip(map(whole_id, infos), await asyncio.gather(*map(scrape, infos)), strict=True))
    return await asyncio.to_thread(lambda: generate_latest(_Ours(status, totals, texts)) + _by_pod(texts).encode())


def _by_pod(texts: dict[str, str]) -> str:
    """A family's lines must stand together, under one heading.

    It only adds a label to each line. To parse and write them with prometheus_client takes 18 times as long, which for
    a large fleet is seconds of the router's time for each scrape.
    """
    headings: defaultdict[str, dict[str, str]] = defaultdict(dict)
    samples: defaultdict[str, list[str]] = defaultdict(list)
    for pod, text in texts.items():
        family = ""
        label = 'pod="{}"'.format(pod.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n"))
        for line in text.split("\n"):
            if line.startswith(("# HELP ", "# TYPE ")):
                _, kind, family, *_ = line.split(" ")
                headings[family].setdefault(kind, line)
            elif family.startswith("vllm:") and not family.endswith("_created") and (sample := _SAMPLE.fullmatch(line)):
                samples[family].append(f"{sample[1]}{{{label}{f',{sample[2]}' if sample[2] else ''}}} {sample[3]}")
    return "".join(f"{line}\n" for family, lines in samples.items() for line in (*headings[family].values(), *lines))


class _Ours:
    """Series with no `pod` label count the pods that are gone too."""

    def __init__(self, status: dict[str, Any], totals: Counters, texts: dict[str, str]) -> None:
        self._status = status
        self._totals = totals
        self._texts = texts

    def collect(self) -> Iterator[Metric]:
        status = self._status
        totals = self._status["totals"]
        pods = self._status["pods"]
        for kind in ("hit", "query"):
            name = f"{kind}_tokens"
            meaning = "found in" if kind == "hit" else "looked up in"
            yield _family(
                f"{name}_total", f"Prompt tokens {meaning} a tier.", "tier", {t: totals[t][name] for t in TIERS}
            )
            by_pod = {(pod["id"], tier): pod[tier][name] for pod in pods for tier in TIERS}
            yield _family(f"pod_{name}_total", f"Prompt tokens {meaning} a pod's tier.", "pod tier", by_pod)
        yield _family("prompt_tokens_total", "Prompt tokens, hit or computed.", "", {(): totals["prompt_tokens"]})
        yield _family("computed_tokens_total", "Computed prompt tokens.", "reason", totals["computed"])
        yield _family("habit_tokens_total", "Tokens never seen because of a client's habit.", "habit", totals["habits"])
        yield _family("prefill_saved_seconds_total", "Prefill that hits spared.", "", {(): self._totals.saved_s})
        yield _family("pool_faults_total", "Faults of the pooled cache.", "fault", totals["pool_faults"])
        peers = totals["peers"]
        yield _family("peer_restores_total", "Restores that read another pod's memory.", "", {(): peers["restores"]})
        read_bytes = {"restore": peers["restored_bytes"], "hand_over": peers["taken_over_bytes"]}
        split = totals["split"]
        read_bytes["read_ahead"] = split["read_ahead_bytes"]
        yield _family("peer_read_bytes_total", "Bytes read from other pods' memory.", "purpose", read_bytes)
        results = {"prefilled": split["requests"], "failed": split["failed"]}
        yield _family("split_requests_total", "Requests that were sent to a prefill pod first.", "result", results)
        tail = {(): split["tail_tokens"]}
        yield _family("split_tail_tokens_total", "Computed by decode pods after a prefill pod.", "", tail)
        exact = self._totals.exact_predictions
        compared = self._totals.predictions
        yield _family("predictions_total", "Predicted hits.", "result", {"exact": exact, "wrong": compared - exact})
        error = {(): self._totals.prediction_error_tokens}
        yield _family("prediction_error_tokens_total", "Differences between predicted and actual hits.", "", error)
        yield _family(
            "unreadable_events_total", "Each made a pod resynchronise.", "", {(): status["unreadable_events"]}
        )
        states = {state: status["state"] == state for state in ("starting", "ready", "degraded")}
        yield _family("state", "1 for the cluster's state.", "state", states)
        pod_states = [pod["state"] for pod in pods if not pod["rank"]]
        counts = {state: pod_states.count(state) for state in ("starting", "ready", "draining")}
        yield _family("pods", "Pods.", "state", counts)
        for name, meaning in {
            "in_flight": "Requests",
            "queued_tokens": "Uncached tokens",
            "cache_fill": "Share",
        }.items():
            yield _family(f"pod_{name}", f"{meaning}, as in the status.", "pod", {pod["id"]: pod[name] for pod in pods})
        yield _family(
            "pod_scraped", "1 if the engine gave its metrics.", "pod", {p: bool(t) for p, t in self._texts.items()}
        )
        lags = {router["id"]: router["index_lag_s"] for router in status["routers"]}
        yield _family("index_lag_seconds", "The age of the last update when it was applied.", "router", lags)
        waiting = {router["id"]: router["waiting"] for router in status["routers"]}
        yield _family("waiting_requests", "Requests in a router's queue.", "router", waiting)
        cpu_shares = {router["id"]: router["cpu_share"] for router in status["routers"]}
        yield _family("router_cpu_share", "The share of one core that a router has used lately.", "router", cpu_shares)
        refused = {
            (each["id"], str(code)): count for each in status["routers"] for code, count in each["refused"].items()
        }
        yield _family("refused_requests_total", "Requests that a router refused itself.", "router status", refused)
        usage = {
            (name, model): row for name, each in status["tenants"].items() for model, row in each["models"].items()
        }
        for name in USAGE_FIELDS:
            by_tenant = {labels: row[name] for labels, row in usage.items()}
            yield _family(f"tenant_{name}_total", "As in the `usage` that clients got.", "tenant model", by_tenant)
        counters = self._totals
        yield _histogram(
            "ttft", "From arrival to the first token.", TTFT_BOUNDS, "", {(): (counters.ttft_buckets, counters.ttft_s)}
        )
        routing = {(): (counters.routing_buckets, counters.routing_s)}
        yield _histogram("routing", "To render and choose.", ROUTING_BOUNDS, "", routing)
        yield _family("preemptions_total", "Requests that an engine paused.", "", {(): counters.preemptions})
        recomputed = {(): counters.recomputed_tokens}
        yield _family("recomputed_tokens_total", "Computed again after a preemption.", "", recomputed)
        yield from self._by_service()

    def _by_service(self) -> Iterator[Metric]:
        labels = "tenant class model"
        services = {tuple(name.split(" ", 2)): service for name, service in self._totals.service.items()}
        for name, meaning in {
            "requests": "Requests that have ended in any way.",
            "errors": "Requests that failed through no fault of their own.",
            "invalid": "Requests that were turned down for what they asked.",
            "refusals": "Requests that got 429.",
            "preemptions": "Times that a request was paused.",
            "retries": "Times that a request was sent again.",
        }.items():
            counts = {key: getattr(service, name) for key, service in services.items()}
            yield _family(f"service_{name}_total", meaning, labels, counts)
        ttfts = {key: (service.ttft_buckets, service.ttft_s) for key, service in services.items()}
        yield _histogram("service_ttft", "From arrival to the first token.", TTFT_BOUNDS, labels, ttfts)
        gaps = {key: (service.token_gap_buckets, service.token_gap_s) for key, service in services.items()}
        yield _histogram(
            "service_token_gap", "Each request's mean time between tokens.", TOKEN_GAP_BOUNDS, labels, gaps
        )


def _family(name: str, meaning: str, labels: str, values: dict[Any, Any]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"warmpod_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family


def _histogram(
    name: str, meaning: str, bounds: tuple[float, ...], labels: str, values: dict[Any, tuple[list[int], float]]
) -> Metric:
    """Each value has the buckets and the sum."""
    edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
    family = HistogramMetricFamily(f"warmpod_{name}_seconds", meaning, labels=labels.split())
    for key, (buckets, sum_s) in values.items():
        counts = accumulate(buckets + [0] * (len(edges) - len(buckets)))
        family.add_metric(key, list(zip(edges, counts, strict=True)), sum_s)
    return family
