"""The check that all of a cluster's counts are of the same requests."""

import json
from collections import Counter, defaultdict
from datetime import UTC, datetime

from prometheus_client.parser import text_string_to_metric_families

from cluster.index.counters import USAGE_FIELDS


def read_log(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def sums(rows, *keys):
    found = defaultdict(Counter)
    for row in rows:
        found[tuple(row[key] for key in keys)].update({name: row[name] for name in USAGE_FIELDS})
    return found


def billed(lines):
    """The lines of the access log that have tokens, as rows of usage."""
    return [
        line | {"day": f"{datetime.fromtimestamp(line['at'], UTC):%F}", "requests": 1}
        for line in lines
        if line["prompt_tokens"] is not None
    ]


def check_agreement(rows, status, metrics, lines=None):
    """Of a settled cluster. Returns its requests, and its prompt, cached and output tokens."""
    if lines is not None:
        assert sums(billed(lines), "day", "tenant", "model") == sums(rows, "day", "tenant", "model")
    by_model = sums(rows, "tenant", "model")
    tenants = status["tenants"]
    assert {(name, model): row for name in tenants for model, row in tenants[name]["models"].items()} == by_model
    samples = {family.name: family.samples for family in text_string_to_metric_families(metrics)}
    for name in USAGE_FIELDS:
        series = {
            (each.labels["tenant"], each.labels["model"]): each.value for each in samples[f"warmpod_tenant_{name}"]
        }
        assert series == {labels: row[name] for labels, row in by_model.items()}
    total, totals = sums(rows)[()], status["totals"]
    assert [totals[name] for name in USAGE_FIELDS[:3]] == [total[name] for name in USAGE_FIELDS[:3]]
    assert sum(each.value for each in samples["warmpod_hit_tokens"]) == total["cached_tokens"]
    return [total[name] for name in USAGE_FIELDS]


def check_cluster(cluster, log=None):
    status = cluster.settle()
    rows, metrics = cluster.http.get("/warmpod/usage").json(), cluster.http.get("/metrics").text
    return check_agreement(rows, status, metrics, log and read_log(log))
