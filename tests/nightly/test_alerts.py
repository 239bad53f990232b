"""The shipped alert rules and Grafana's queries, in a real Prometheus."""

import asyncio
import subprocess

import pytest
import yaml
from msgspec import to_builtins
from starlette.responses import JSONResponse

from cluster.index.counters import Counters
from cluster.protocol.summary import SUMMARY_HEADER, Summary, as_header
from tests.support.fake import FakeCluster, settled
from tests.support.programs import program
from tests.support.prometheus import SHIPPED, prometheus, shipped_queries

ALERTS = SHIPPED / "alerts.yaml"
MINUTES = 20


def counts(name, labels, troubled):
    """Each series with what it gains in a minute. Of 100 requests, 6 are over the threshold, or else 4."""
    return {
        f"warmpod_service_requests_total{{{labels}}}": 100,
        f"warmpod_service_{name}_total{{{labels}}}": 6 if troubled else 4,
    }


def times(name, labels, troubled):
    """Of 100 requests, 11 are slower than the threshold, or else 9."""
    threshold, above = {"ttft": ("5.0", "10.0"), "token_gap": ("0.25", "0.5")}[name]
    buckets = {threshold: 89 if troubled else 91, above: 100, "+Inf": 100}
    return {f'warmpod_service_{name}_seconds_bucket{{{labels},le="{edge}"}}': gain for edge, gain in buckets.items()}


@pytest.mark.parametrize(
    ("alert", "series", "name", "after_minutes", "classes"),
    [
        ("WarmpodSlowFirstToken", times, "ttft", 10, ["interactive", "standard"]),
        ("WarmpodSlowTokens", times, "token_gap", 10, ["interactive", "standard"]),
        ("WarmpodErrors", counts, "errors", 5, ["interactive", "standard", "batch"]),
        ("WarmpodRefusals", counts, "refusals", 10, ["interactive", "standard"]),
    ],
)
def test_an_alert_fires_for_the_tenant_that_suffers_once_that_has_lasted(
    tmp_path, alert, series, name, after_minutes, classes
):
    gains = {}
    for tenant in ("troubled", "fine"):
        for request_class in ("interactive", "standard", "batch"):
            labels = f'job="warmpod",tenant="{tenant}",class="{request_class}",model="chat"'
            gains |= series(name, labels, troubled=tenant == "troubled")
    firing = f'count by (tenant, class, model) (ALERTS{{alertname="{alert}",alertstate="firing"}})'
    fired = [{"labels": f'{{tenant="troubled",class="{each}",model="chat"}}', "value": 1} for each in classes]
    test = {
        "interval": "1m",
        "input_series": [{"series": each, "values": f"0+{gain}x{MINUTES}"} for each, gain in gains.items()],
        "promql_expr_test": [
            {"expr": firing, "eval_time": f"{after_minutes - 1}m", "exp_samples": []},
            {"expr": firing, "eval_time": f"{MINUTES}m", "exp_samples": fired},
        ],
    }
    file = tmp_path / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    subprocess.run([program("prometheus", "promtool"), "test", "rules", file], check=True)


def test_the_manual_lists_every_alert_and_how_long_it_waits():
    rows = [line.split(" | ") for line in (SHIPPED.parents[1] / "docs" / "monitoring.md").read_text().splitlines()]
    listed = {row[0].strip("| `"): row[-1].replace(" min |", "m") for row in rows if row[0].startswith("| `Warmpod")}
    assert listed == {rule["alert"]: rule["for"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}


async def test_the_queries_by_tenant_and_class_get_data_from_a_routers_metrics(redis_server, tmp_path):
    counted = to_builtins(Counters(requests=1, ttft_s=0.3))
    summary = Summary(90, 0, 7, token_gap_s=0.02, counts=counted)

    async def answer(request):
        return JSONResponse({}, headers={SUMMARY_HEADER: as_header(summary)})

    waiting = {query for query in shipped_queries() if "warmpod_service_" in query or "recomputed" in query}
    assert waiting
    async with FakeCluster(redis_server.url) as fleet:
        (await fleet.add_pod("a")).answer = answer
        http = await fleet.add_router()
        await settled(http)
        with prometheus(tmp_path, str(http.base_url)) as values:
            async with asyncio.timeout(90):
                while waiting:
                    await http.post("/v1/completions", json={"prompt": "a"})
                    waiting = {query for query in waiting if not await asyncio.to_thread(values, query)}
                    await asyncio.sleep(1)
