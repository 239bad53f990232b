"""Two stock `vllm serve` processes, changed only by the install and the variables. The tests run in order."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace

import pytest

from cluster.protocol import pod_api
from tests.support.agreement import check_cluster
from tests.support.checks import send_mixed
from tests.support.client import same_output, wait_for
from tests.support.external import Server, environment_without_ray, join_variables
from tests.support.prompts import tokens
from tests.support.real import START_S, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

TENANT = {"authorization": "Bearer one"}
SETTINGS = {"tier": None, "host_memory": "256MiB", "admin_key": "admin", "tenants": {"one": "one"}}
SETTINGS["pod_groups"] = [{"name": "old", "external": True, "pods": 2}]
seeds = count()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tiny_model):
    folder, model = tmp_path_factory.mktemp("external"), tiny_model("gdn")
    python = environment_without_ray(folder / "venv")
    with ExitStack() as servers, ExitStack() as running:

        def start_server(*flags, port=None, variables=()):
            server = Server(folder, python, model, fleet.variables | dict(variables), flags, port)
            servers.callback(server.kill)
            return server

        def start_cluster():
            fleet.cluster = running.enter_context(real_cluster(folder, model, **SETTINGS))

        fleet = SimpleNamespace(start_server=start_server, start_cluster=start_cluster, stop_cluster=running.close)
        fleet.folder = folder
        start_cluster()
        assert "0 of 2 servers have joined the external group old" in fleet.cluster.command.output
        fleet.variables = join_variables(fleet.cluster, "admin")
        fleet.servers = [each.wait_until_healthy() for each in [start_server() for _ in range(2)]]
        wait_until_ready(fleet)
        yield fleet


def wait_until_ready(fleet):
    pids = {server.pid for server in fleet.servers}

    def is_ready():
        status = fleet.cluster.status()
        return status["state"] == "ready" and {pod["pid"] for pod in status["pods"]} == pids

    wait_for(is_ready, START_S, pause_s=0.2)


def pod_of(fleet, server):
    return next(pod["id"] for pod in fleet.cluster.pods() if pod["pid"] == server.pid)


@contextmanager
def traffic(cluster):
    """Every request must succeed."""
    ended = threading.Event()

    def keep_asking():
        answers = 0
        while not ended.is_set():
            cluster.complete(tokens(100, next(seeds)), settle=False, max_tokens=8)
            answers += 1
            ended.wait(0.1)
        return answers

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(keep_asking) for _ in range(4)]
        try:
            yield
        finally:
            ended.set()
    print(f"{sum(client.result() for client in clients)} requests were answered, and none failed")


def test_every_prediction_is_exact(fleet):
    assert fleet.cluster.settle()["problems"] == []
    _, answers = send_mixed(fleet.cluster, "external", settle=True)
    assert [each.predicted for each in answers] == [each.cached for each in answers] and len(answers) == 200
    assert sum(bool(each.cached) for each in answers) > 50


def test_chats_are_predicted_and_the_servers_parsers_stay_as_they_were(fleet):
    chat = {"messages": [{"role": "user", "content": "a question " * 30}], "max_tokens": 1}
    first, second = (fleet.cluster.post("/v1/chat/completions", **chat) for _ in range(2))
    assert (first.cached, second.predicted) == (0, second.cached) and second.cached > 300
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    direct = fleet.servers[0].http.post("/v1/chat/completions", json=chat | {"model": "tiny", "tools": tools})
    assert direct.status_code == 400 and "--enable-auto-tool-choice" in direct.text


def test_one_server_restores_what_the_other_computed(fleet):
    first, second = (pod_of(fleet, server) for server in fleet.servers)
    prompt = tokens(840, "restored")
    cold = fleet.cluster.greedy(prompt, pod=first)
    restored = fleet.cluster.greedy(prompt, pod=second)
    assert (cold.cached, restored.predicted, restored.cached) == (0, 832, 832) and same_output(cold, restored)


def test_a_prompt_sent_straight_to_a_server_hits_through_the_router_but_never_as_a_tenants(fleet):
    server, prompt = fleet.servers[1], tokens(840, "direct")
    before = check_cluster(fleet.cluster)
    assert server.cached_tokens(prompt) == 0 and check_cluster(fleet.cluster) == before
    routed = fleet.cluster.complete(prompt)
    assert (routed.pod, routed.predicted, routed.cached) == (pod_of(fleet, server), 832, 832)
    assert fleet.cluster.complete(prompt, headers=TENANT).cached == 0


def test_a_direct_client_reaches_no_tenants_cache_and_no_control_route(fleet):
    prompt = tokens(840, "a tenant's")
    answer = fleet.cluster.complete(prompt, headers=TENANT)
    [server] = [each for each in fleet.servers if pod_of(fleet, each) == answer.pod]
    hints = {pod_api.HINTS_HEADER: '{"router": "", "ticket": "", "scheduler_hints": {"tenant": "one"}}'}
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 1}
    usage = server.http.post("/v1/completions", json=body, headers=hints).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert server.cached_tokens(prompt, cache_salt="one") == 0
    assert server.complete(prompt, cache_salt="one@").status_code == 400
    paths = [path for name, path in vars(pod_api).items() if name.endswith("_PATH")]
    assert {server.http.request(method, path).status_code for path in paths for method in ("GET", "POST")} == {404}
    assert server.http.post("/v1/completions", json=body, headers={"authorization": "Bearer admin"}).status_code == 401
    assert [server.http.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200] * 3
    assert fleet.cluster.complete(prompt, headers=TENANT).cached == 832


def test_a_killed_server_fails_no_request_and_joins_again(fleet):
    with traffic(fleet.cluster):
        threading.Event().wait(2)
        fleet.servers[0].kill()
        threading.Event().wait(3)
    fleet.servers[0] = fleet.start_server(port=fleet.servers[0].port).wait_until_healthy()
    with traffic(fleet.cluster):
        wait_until_ready(fleet)
        threading.Event().wait(2)


def test_after_sigterm_to_all_its_processes_it_fails_no_request_and_its_cache_is_kept(fleet):
    server, prompt = fleet.servers.pop(0), tokens(840, "handed over")
    fleet.cluster.complete(prompt, pod=pod_of(fleet, server))
    with traffic(fleet.cluster), ThreadPoolExecutor() as threads:
        direct = threads.submit(server.complete, tokens(50, "long"), max_tokens=300, ignore_eos=True)
        threading.Event().wait(1)
        server.signal_all(signal.SIGTERM)
        assert server.command.process.wait(START_S) == 0, server.command.output
    assert direct.result().json()["usage"]["completion_tokens"] == 300
    wait_for(lambda: not server.command.processes())
    kept = fleet.cluster.complete(prompt)
    assert (kept.predicted, kept.cached) == (832, 832)
    status = fleet.cluster.status()
    assert status["events"][0]["kind"] == "drained" and len(status["pods"]) == 1


def test_with_the_cluster_down_a_server_starts_and_serves_and_joins_when_it_is_back(fleet):
    fleet.stop_cluster()
    fleet.servers.append(fleet.start_server().wait_until_healthy())
    prompt = tokens(840, "while it is down")
    assert [server.cached_tokens(prompt) for server in fleet.servers for _ in range(2)] == [0, 832] * 2
    fleet.start_cluster()
    wait_until_ready(fleet)
    assert fleet.cluster.complete(prompt).predicted == 832


def test_a_server_that_cannot_be_a_whole_pod_serves_all_the_same_and_status_says_why(fleet):
    for server in fleet.servers:
        server.kill()
    refusing_connectors = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    servers = [fleet.start_server("--api-server-count", "2")]
    servers.append(fleet.start_server("--prefix-caching-hash-algo", "sha256", variables=refusing_connectors))
    for server in servers:
        assert server.wait_until_healthy().complete("a prompt").is_success

    def says_why():
        status = fleet.cluster.status()
        said = " ".join(status["problems"] + status["notes"])
        return all(each in said for each in ("--api-server-count", "hashes with sha256,", "which vLLM refused"))

    wait_for(says_why, pause_s=0.5)
