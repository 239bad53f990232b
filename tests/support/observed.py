"""What must hold of the figures on a real cluster with two routers. A module that starts one inherits them."""

import json
import re
import signal
import subprocess
from contextlib import suppress

import httpx
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.support.agreement import check_cluster
from tests.support.browser import dashboard, rows
from tests.support.client import wait_for
from tests.support.passing import cmdline_of
from tests.support.prometheus import prometheus, shipped_queries
from tests.support.prompts import mixed_prompts, tokens
from tests.support.real import START_S, WARMPOD, Command
from tests.support.traffic import traffic


def counted(cluster):
    """Cached and computed tokens. Status and metrics are each asked twice, since the routers take turns."""
    cluster.settle()
    found = set()
    for _ in range(2):
        totals = cluster.status()["totals"]
        found.add((totals["hbm"]["hit_tokens"] + totals["external"]["hit_tokens"], sum(totals["computed"].values())))
    for _ in range(2):
        families = text_string_to_metric_families(cluster.http.get("/metrics").text)
        sums = {family.name: sum(each.value for each in family.samples) for family in families}
        found.add((sums["warmpod_hit_tokens"], sums["warmpod_computed_tokens"]))
    [(cached, computed)] = found
    return int(cached), int(computed)


def routers(cluster):
    return [
        each
        for each in cluster.command.processes()
        if cmdline_of(each)[0].startswith("ray::ServeReplica") and "router" in cmdline_of(each)[0]
    ]


class Observed:
    def test_the_dashboard_status_and_metrics_equal_what_clients_saw(self, cluster):
        cached, computed = counted(cluster)
        for turn, (prompt, salt) in enumerate(mixed_prompts("seen", 40, 384, longest_blocks=3)):
            answer = cluster.complete(prompt, cache_salt=salt, skip_reading_prefix_cache=turn % 9 == 0, settle=False)
            cached, computed = cached + answer.cached, computed + len(prompt) - answer.cached
        assert counted(cluster) == (cached, computed)
        with dashboard(cluster.url) as page:
            expect(page.locator("#hit-rate")).to_contain_text(f"{cached:,} of {cached + computed:,} tokens")
            counts = {pod["id"]: "{hit_tokens}/{query_tokens}".format(**pod["hbm"]) for pod in cluster.pods()}
            assert {row["Pod"]: row["hit/query"] for row in rows(page, "pods")} == counts
            last = rows(page, "recent")[0]
            assert (last["Pod"], last["Prompt"], last["Actual hit"]) == (
                answer.pod,
                f"{len(prompt):,}",
                f"{answer.cached:,}",
            )
            page.locator("#pods a").first.click()
            assert re.fullmatch(r"[1-9]\d* checkpoints", rows(page, "cache")[1]["On the device"])

    def test_usage_and_the_totals_agree_after_a_client_leaves_a_stream(self, cluster):
        before = check_cluster(cluster)
        body = {"prompt": tokens(100, "left"), "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
            next(reply.iter_lines())
        grown = [now - then for now, then in zip(check_cluster(cluster), before, strict=True)]
        [line] = cluster.http.get(f"/warmpod/overview?request={reply.headers['x-request-id']}").json()["recent"]
        assert grown == [1, 100, 0, line["output_tokens"]] and line["output_tokens"]

    def test_explain_names_the_limiting_group_and_runs_nothing(self, cluster):
        shared = tokens(2 * cluster.pods()[0]["block_tokens"], "explained")
        pod, before = cluster.complete(shared + tokens(len(shared), 1)).pod, cluster.settle()["totals"]
        body = json.dumps({"prompt": shared + tokens(50, 2)})
        command = [WARMPOD, "explain", "--url", cluster.url]
        answer = json.loads(subprocess.check_output([*command, "--json"], input=body.encode("utf-8-sig")))
        assert {each["id"] == pod: each["limiting_group"] for each in answer["pods"]} == {True: "mamba", False: "full"}
        assert answer["computed"] == {"no_checkpoint": len(shared), "never_seen": 50}
        assert "attention cached, but no checkpoint there" in subprocess.check_output(command, input=body, text=True)
        assert cluster.settle()["totals"] == before

    def test_status_watch_goes_on_until_it_is_stopped(self, cluster, tmp_path):
        watch = Command(tmp_path, "status", "--watch", "--url", cluster.url)
        wait_for(lambda: watch.output.count("HBM hit rate") > 1)
        assert watch.finish(signal.SIGINT) == 0

    def test_every_query_of_the_board_and_the_alerts_gets_data_from_a_real_prometheus(self, cluster, tmp_path):
        with prometheus(tmp_path, cluster.url) as values, traffic(cluster, pause_s=0.2):
            for query in shipped_queries():
                print(query)
                wait_for(lambda query=query: values(query), 60, 0.5)

    def test_hit_rates_reach_rays_own_metrics(self, cluster):
        [agent] = [each for each in cluster.command.processes() if "DashboardAgent" in cmdline_of(each)[0]]
        ports = [each.laddr.port for each in agent.net_connections() if each.status == "LISTEN"]
        pod = cluster.settle()["pods"][0]
        token = {"authorization": f"Bearer {agent.environ()['RAY_AUTH_TOKEN']}"}

        def rate(port):
            try:
                text = httpx.get(f"http://127.0.0.1:{port}/metrics", headers=token, trust_env=False).text
            except httpx.HTTPError:
                return None
            found = re.search(rf'^ray_warmpod_hit_rate{{.*pod="{pod["id"]}",.*tier="hbm".*}} (.*)', text, re.MULTILINE)
            return found and round(float(found[1]), 4)

        wait_for(lambda: round(pod["hbm"]["hit_tokens"] / pod["hbm"]["query_tokens"], 4) in map(rate, ports), 60, 1)

    def test_totals_outlast_a_routers_restart(self, cluster):
        before, old = counted(cluster), {router["id"] for router in cluster.status()["routers"]}
        routers(cluster)[0].kill()

        def replaced():
            with suppress(httpx.HTTPError):  # until the proxy has taken the dead one out
                status = cluster.status()
                ids = {router["id"] for router in status["routers"]}
                return len(ids) == 2 and ids != old and status["state"] == "ready" and status["settled"]

        wait_for(replaced, START_S, 1)
        assert counted(cluster) == before
