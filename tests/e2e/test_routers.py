"""Streams on a real cluster pass no router, and routers follow their load."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.support.client import wait_for
from tests.support.passing import cmdline_of
from tests.support.prompts import tokens
from tests.support.real import START_S, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]
ANSWER_TOKENS = 1500


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    with real_cluster(tmp_path_factory.mktemp("routers"), tiny_model("gdn"), pods=1, max_routers=2) as client:
        yield client


def router_processes(cluster):
    return [process for process in cluster.command.processes() if ":router" in cmdline_of(process)[0]]


def wait_until_ready(cluster):
    def is_ready():
        with suppress(httpx.HTTPError):
            return cluster.status()["state"] == "ready"

    wait_for(is_ready, START_S, 0.5)


@contextmanager
def begun_stream(cluster):
    """Yields its events after the tenth."""
    body = {"prompt": tokens(50, "stream"), "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
        events = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        for _ in range(10):
            next(events)
        yield events


def test_the_start_says_what_it_waits_for(cluster):
    for words in ("A pod is importing vLLM.", "A pod is loading the model.", "A router is importing vLLM."):
        assert words in cluster.command.output


def test_a_begun_stream_flows_while_its_router_is_frozen_and_outlives_it(cluster):
    prompt = tokens(600, "before the router's death")
    cluster.complete(prompt)
    [router] = router_processes(cluster)
    with begun_stream(cluster) as events:
        router.suspend()
        for _ in range(20):
            next(events)
        router.kill()
        *_, usage, done = events
    assert (json.loads(usage)["usage"]["completion_tokens"], done) == (ANSWER_TOKENS, "[DONE]")
    wait_until_ready(cluster)
    again = cluster.complete(prompt)
    assert (again.predicted, again.cached) == (592, 592)
    assert cluster.settle()["tenants"]["(default)"]["output_tokens"] == ANSWER_TOKENS + 2


@pytest.mark.parametrize(("part", "number"), [("engine", signal.SIGKILL), ("server", signal.SIGSTOP)])
def test_a_carried_stream_whose_pod_fails_ends_in_an_error_event(cluster, part, number):
    [pod] = cluster.pods()
    [engine] = [each for each in psutil.Process(pod["pid"]).children() if "EngineCore" in cmdline_of(each)[0]]
    carried = sum(router["carried_streams"] for router in cluster.status()["routers"])
    with begun_stream(cluster) as events:
        os.kill(engine.pid if part == "engine" else pod["pid"], number)
        *_, last = events
    assert json.loads(last)["error"]["message"] == "The pod failed in the middle of this answer."
    wait_for(lambda: sum(router["carried_streams"] for router in cluster.status()["routers"]) == carried + 1)
    wait_for(lambda: [each for each in cluster.pods() if each["id"] != pod["id"]], START_S, 0.5)
    wait_until_ready(cluster)


def test_a_router_that_is_short_of_cpu_gets_company_and_no_request_fails(cluster):
    ended = threading.Event()

    def count_tokens(client):
        messages = [{"role": "user", "content": f"{client} {number}"} for number in range(150)]
        while not ended.is_set():
            cluster.http.post("/v1/responses/input_tokens", json={"input": messages}).raise_for_status()

    def has_two_routers():
        return [router["phase"] for router in cluster.status()["routers"]] == [None, None]

    wait_for(lambda: len(cluster.status()["routers"]) == 1)
    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(count_tokens, client) for client in range(4)]
        try:
            wait_for(has_two_routers, START_S, 1)
            wait_for(lambda: all(router["cpu_share"] > 0.2 for router in cluster.status()["routers"]), 60, 1)
        finally:
            ended.set()
    assert [client.exception() for client in clients] == [None] * 4
