"""Usage, the access log and the hit totals on one real cluster with two routers. The tests follow each other."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.support.agreement import billed, check_cluster, read_log, sums
from tests.support.client import wait_for
from tests.support.observed import routers
from tests.support.passing import cmdline_of
from tests.support.prompts import tokens
from tests.support.real import START_S, WARMPOD, real_cluster
from tests.support.traffic import traffic

pytestmark = [pytest.mark.engine, pytest.mark.long]
ONE = {"authorization": "Bearer key-one"}
PROMPT = tokens(500, "usage")
ENDLESS = {"prompt": PROMPT, "max_tokens": 3000, "ignore_eos": True}
CARRIED = {"n": 2}  # a stream that cannot be resumed


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("usage") / "access.log"


@pytest.fixture(scope="module")
def start(log, tiny_model):
    settings = {"tenants": {"one": "key-one"}, "admin_key": "admin", "access_log": str(log)}
    settings |= {"resume_streams": True, "stored_responses": 3}
    return lambda **more: real_cluster(log.parent, tiny_model("gdn"), ["--max-model-len", "4096"], **settings | more)


@pytest.fixture(scope="module")
def cluster(start, running):
    return running.enter_context(start(pods=2, routers=2))


def lines_of(cluster, log, request_id):
    cluster.settle()
    return [line for line in read_log(log) if line["request_id"] == request_id]


@contextmanager
def begun(cluster, request_id, **body):
    """Yields a stream's pod, and its events after the tenth."""
    body = ENDLESS | {"stream": True, "stream_options": {"include_usage": True}} | body
    with cluster.http.stream("POST", "/v1/completions", json=body, headers=ONE | {"x-request-id": request_id}) as reply:
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        for _ in range(10):
            next(events)
        yield reply.headers["x-warmpod-pod"], events


def printed_usage(cluster, key="admin"):
    return json.loads(subprocess.check_output([WARMPOD, "usage", "--json", "--url", cluster.url, "--key", key]))


@pytest.mark.parametrize("path", ["relayed", "carried"])
def test_a_stream_that_its_client_left_counts_the_same_everywhere(cluster, log, path):
    cluster.complete(PROMPT, headers=ONE, model="alias")
    carried = sum(router["carried_streams"] for router in cluster.settle()["routers"])
    with begun(cluster, path, **CARRIED if path == "carried" else {}):
        pass
    [line] = wait_for(lambda: lines_of(cluster, log, path))
    assert (line["error"], line["prompt_tokens"], line["cached_tokens"]) == ("The client left.", 500, 496)
    assert 10 <= line["output_tokens"] < 3000
    assert sum(router["carried_streams"] for router in cluster.status()["routers"]) - carried == (path == "carried")
    check_cluster(cluster, log)


def test_a_plain_request_that_its_client_left_counts_the_same_everywhere(cluster, log):
    with pytest.raises(httpx.ReadTimeout):
        cluster.http.post("/v1/completions", json=ENDLESS, headers=ONE | {"x-request-id": "plain"}, timeout=3)
    [line] = wait_for(lambda: lines_of(cluster, log, "plain"))
    assert (line["status"], line["prompt_tokens"]) == (499, 500) and line["output_tokens"]
    check_cluster(cluster, log)


def test_a_background_response_counts_when_it_ends(cluster, log):
    body = {"input": "Hello", "max_output_tokens": 30, "background": True}
    name = cluster.post("/v1/responses", headers={"x-request-id": "background"}, **body).body["id"]
    usage = wait_for(lambda: cluster.http.get(f"/v1/responses/{name}").json().get("usage"), pause_s=0.2)
    [line] = wait_for(lambda: billed(lines_of(cluster, log, "background")))
    assert (line["prompt_tokens"], line["output_tokens"]) == (usage["input_tokens"], usage["output_tokens"])
    check_cluster(cluster, log)


def test_a_killed_ledger_is_replaced_and_nothing_counts_twice(cluster, log):
    before = check_cluster(cluster, log)
    [ledger] = [each for each in cluster.command.processes() if "LedgerActor" in cmdline_of(each)[0]]
    ledger.kill()
    cluster.complete(PROMPT, settle=False)
    wait_for(lambda: cluster.status()["tenants"] and all(not cluster.settle()["problems"] for _ in range(4)), 120)
    assert check_cluster(cluster, log)[0] == before[0] + 1


def test_the_counts_agree_after_a_pod_is_killed_under_traffic(cluster, log):
    with ThreadPoolExecutor(1) as thread, traffic(cluster, clients=4, pause_s=0):
        with begun(cluster, "resumed", max_tokens=150) as (victim, events):
            [pid] = [pod["pid"] for pod in cluster.pods() if pod["id"] == victim]
            retried = thread.submit(
                cluster.complete, PROMPT, headers=ONE, max_tokens=100, ignore_eos=True, settle=False
            )
            time.sleep(0.3)
            os.kill(pid, signal.SIGKILL)
            *_, last = events
        assert retried.result().pod != victim
    [line] = lines_of(cluster, log, "resumed")
    assert (line["prompt_tokens"], line["output_tokens"]) == (500, 150) and line["pod"] != victim
    assert line["cached_tokens"] == last["usage"]["prompt_tokens_details"]["cached_tokens"]
    print(check_cluster(cluster, log))


def test_a_stream_that_outlives_its_routers_counts_and_has_a_line(cluster, log):
    with begun(cluster, "orphan", max_tokens=300, **CARRIED) as (_, events):
        for router in routers(cluster):
            router.kill()
        *_, last = events
    assert last["usage"]["completion_tokens"] == 600

    def is_ready():
        with suppress(httpx.HTTPError):
            return cluster.status()["state"] == "ready"

    wait_for(is_ready, START_S, 1)
    [line] = wait_for(lambda: lines_of(cluster, log, "orphan"))
    assert (line["tenant"], line["route"], line["output_tokens"]) == ("one", "/v1/completions", 600)
    check_cluster(cluster, log)


def test_after_a_kill_of_the_whole_cluster_usage_is_whole_but_for_its_last_second(cluster, running, start, log):
    assert {row["tenant"] for row in printed_usage(cluster, "key-one")} == {"one"}
    began_at, processes = time.time(), cluster.command.processes()
    while time.time() < began_at + 4:
        cluster.complete(PROMPT, settle=False)
    killed_at = time.time()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    with pytest.raises(AssertionError):  # it has not ended well
        running.close()
    lines = billed(read_log(log))
    least, most = sums(line for line in lines if line["at"] < killed_at - 1)[()], sums(lines)[()]
    with start(pods=1) as restarted:
        rows = printed_usage(restarted)
        found = sums(rows)[()]
        print(least, found, most)
        assert least <= found <= most
        assert sum(each["requests"] for each in restarted.settle()["tenants"].values()) == found["requests"]
        restarted.complete(PROMPT)
        assert sums(printed_usage(restarted))[()]["requests"] == found["requests"] + 1
