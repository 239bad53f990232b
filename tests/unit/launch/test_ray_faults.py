"""A slow or silent proxy, or a lost head. In tests/e2e, test_proxy.py and test_day_two.py break the real ones."""

import signal
import socket
import subprocess
import time
from types import SimpleNamespace
from unittest import mock
from urllib.error import HTTPError

import psutil
import pytest
from ray.exceptions import ActorDiedError, RayTaskError
from ray.serve._private.common import ReplicaState
from ray.serve.schema import ApplicationStatusOverview, DeploymentStatusOverview
from redis import Redis

from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.index.schema import Names, RouterState
from cluster.launch import ray_cluster, ray_watch, waiting
from cluster.launch.proxy import proxies, silence
from cluster.launch.serve_file import ROUTERS_DEPLOYMENT
from tests.support.fake import info


@pytest.mark.parametrize("failure", [TimeoutError(), ActorDiedError()])
def test_a_proxy_that_serve_replaces_does_not_end_the_start(failure):
    with mock.patch("ray.serve.start", side_effect=[failure, None]), mock.patch("ray.serve.run_many") as run:
        ray_cluster.deploy(Config(model="m", device="cpu", redis="redis://127.0.0.1:1"))
    run.assert_called_once()


def test_an_haproxy_that_cannot_start_gives_its_own_words():
    failure = RayTaskError("ready", "Traceback", RuntimeError("HAProxy crashed during startup: cannot bind"))
    with (
        mock.patch("ray.serve.start", side_effect=failure),
        pytest.raises(WarmpodError, match="start: HAProxy crashed"),
    ):
        ray_cluster.start_serve(Config(model="m"))


@pytest.mark.parametrize(
    ("state", "message", "words"),
    [
        (ReplicaState.STARTING, "", "Ray Serve is starting a router."),
        (ReplicaState.STARTING, "No node has room.", "Ray Serve is starting a router. No node has room."),
        (ReplicaState.RUNNING, "", "A router has started, and does not answer through Ray Serve's proxy yet: 404"),
    ],
)
def test_a_start_says_whether_it_waits_for_a_router_or_for_the_proxy(state, message, words):
    routers = DeploymentStatusOverview("UPDATING", "CONFIG_UPDATE_STARTED", {state: 1}, message)
    applications = [ApplicationStatusOverview("DEPLOYING", "", 0, each) for each in ({}, {ROUTERS_DEPLOYMENT: routers})]
    assert waiting.explain_silence(applications, OSError("404")) == words


def test_a_failed_health_check_does_not_hide_the_problems_that_status_gave(monkeypatch, redis_server):
    pods = [{"state": "ready", "rank": None}]
    status = {"state": "starting", "problems": ["1 of 2 pods are ready."], "notes": [], "pods": pods}
    monkeypatch.setattr(ray_cluster, "applications", lambda config: {})
    monkeypatch.setattr(waiting, "call", mock.Mock(side_effect=[status, OSError("503"), status, {"status": "ok"}]))
    config, said = Config(model="m", device="cpu", redis=redis_server.url), []
    waiting.deploy_and_wait(config, lambda: None, said.append, short_of_devices=True)
    assert said[0].endswith("s] 1 of 2 pods are ready.")


@pytest.fixture
def start(monkeypatch, redis_server):
    """A start on a clock that moves only by its own pauses. `kills` gets the time of each kill of the proxy."""
    start = SimpleNamespace(now=0, kills=[], router=lambda: ReplicaState.RUNNING, said=[])
    start.config = Config(model="m", device="cpu", redis=redis_server.url)

    def sleep(seconds):
        start.now += 10

    def applications(config):
        routers = DeploymentStatusOverview("UPDATING", "CONFIG_UPDATE_STARTED", {start.router(): 1}, "")
        return {"app": ApplicationStatusOverview("RUNNING", "", 0, {ROUTERS_DEPLOYMENT: routers})}

    def run(answer):
        monkeypatch.setattr(waiting, "call", lambda *_: answer())
        waiting.deploy_and_wait(start.config, lambda: None, start.said.append)

    for module in (waiting, silence):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: start.now, sleep=sleep))
    monkeypatch.setattr(ray_cluster, "applications", applications)
    monkeypatch.setattr(proxies, "find_own_proxy", lambda: "proxy")
    monkeypatch.setattr(proxies, "save_own_proxy_log", lambda log_dir: "saved.log")
    monkeypatch.setattr("ray.kill", lambda proxy: start.kills.append(start.now))
    start.run = run
    return start


def http_error(code):
    return HTTPError("http://endpoint", code, "", None, None)


def status_of(state):
    return {"state": state, "problems": [], "notes": [], "pods": []}


def test_a_silent_proxy_is_replaced_once_and_then_the_start_fails_with_its_log(start):
    with pytest.raises(WarmpodError, match=r"does not answer through Ray Serve's proxy.*503.* is in saved\.log"):
        start.run(mock.Mock(side_effect=http_error(503)))
    assert (start.kills, start.now) == ([40], 160)


@pytest.mark.parametrize("cause", ["the router starts", "the model loads", "the old routers refuse a new key"])
def test_an_hours_wait_for_anything_else_replaces_nothing(start, cause):
    def answer():
        if start.now > 3600:
            return status_of("ready")
        if cause == "the model loads" and start.now % 30 == 0:
            return status_of("starting")
        raise http_error(401 if "key" in cause else 503)

    if cause == "the router starts":
        start.router = lambda: ReplicaState.STARTING
    start.run(answer)
    assert start.kills == []


@pytest.mark.parametrize(("error", "kills"), [(http_error(503), [40]), (TimeoutError(), [])])
def test_a_router_replaces_its_nodes_proxy_if_it_has_no_route_but_not_if_it_is_busy(start, monkeypatch, error, kills):
    monkeypatch.setattr(proxies, "address", lambda: {"host": "0.0.0.0", "port": 81})
    monkeypatch.setattr(waiting, "open_url", asked := mock.Mock(side_effect=[error] * 10 + [mock.Mock()]))
    waiting.wait_for_route(start.config, start.said.append)
    assert start.kills == kills
    asked.assert_called_with("http://127.0.0.1:81/dashboard", None)


def test_a_start_says_what_its_pods_and_routers_are_doing(redis_server):
    names, client = Names("default"), Redis.from_url(redis_server.url)
    phases = {
        "a": "loading the model",
        "b": "loading the model",
        "c": "importing vLLM",
        "done": "running the self-test",
    }
    pipe = leases.renew(client.pipeline(), names, "pods", "done", info("done"))
    for pod, phase in phases.items():
        leases.renew(pipe, names, "starting", pod, info(pod, phase=phase))
    for router, phase in {"loading": "loading a tokenizer", "ready": ""}.items():
        leases.renew(pipe, names, "routers", router, RouterState(False, False, {}, 0, [], phase=phase))
    pipe.execute()
    assert waiting.describe_phases(client, names) == [
        "A pod is importing vLLM.",
        "2 pods are loading the model.",
        "A router is loading a tokenizer.",
    ]


def test_a_head_that_stops_answering_ends_the_command_with_a_message(monkeypatch):
    monkeypatch.setattr(ray_watch, "POLL_S", 0.001)
    monkeypatch.setattr(ray_watch, "HEAD_AWAY_S", 0.1)
    monkeypatch.setattr(ray_watch, "CORE_PROGRAMS", ())
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    head = socket.create_server(("127.0.0.1", 0))
    watch = ray_watch.RayWatch("{}:{}".format(*head.getsockname()))
    with pytest.raises(WarmpodError, match=r"Ray has died.*has not answered"), watch.watching():
        head.close()
        time.sleep(30)
    signal.signal(signal.SIGINT, usual)


def test_a_child_that_ends_just_after_it_is_listed_is_not_watched(monkeypatch):
    with subprocess.Popen(["true"]) as child:
        listed = psutil.Process(child.pid)
    monkeypatch.setattr(psutil.Process, "children", lambda process: [listed])
    assert ray_watch.RayWatch("127.0.0.1:1")._own == {}
