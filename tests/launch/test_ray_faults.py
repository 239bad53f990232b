"""A slow proxy or a lost head under `warmpod serve`. tests/real/test_day_two.py kills a real Ray."""

import signal
import socket
import subprocess
import time
from unittest import mock

import psutil
import pytest
from ray.exceptions import ActorDiedError
from ray.serve._private.common import ReplicaState
from ray.serve.schema import ApplicationStatusOverview, DeploymentStatusOverview
from redis import Redis

from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.index.schema import Names, RouterState
from cluster.launch import ray_cluster, ray_watch, waiting
from cluster.launch.serve_file import ROUTERS_DEPLOYMENT
from tests.support.fake import info


@pytest.mark.parametrize("failure", [TimeoutError(), ActorDiedError()])
def test_a_proxy_that_serve_replaces_does_not_end_the_start(failure):
    with mock.patch("ray.serve.start", side_effect=[failure, None]), mock.patch("ray.serve.run_many") as run:
        ray_cluster.deploy(Config(model="m", device="cpu", redis="redis://127.0.0.1:1"))
    run.assert_called_once()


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
    status = {"state": "starting", "problems": ["1 of 2 pods are ready."], "notes": [], "pods": [{"state": "ready"}]}
    monkeypatch.setattr(ray_cluster, "applications", lambda config: {})
    monkeypatch.setattr(waiting, "call", mock.Mock(side_effect=[status, OSError("503"), status, {"status": "ok"}]))
    config, said = Config(model="m", device="cpu", redis=redis_server.url), []
    waiting.deploy_and_wait(config, lambda: None, said.append, short_of_devices=True)
    assert said[0].endswith("s] 1 of 2 pods are ready.")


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
    monkeypatch.setattr(ray_watch, "LOOK_EVERY_S", 0.001)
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
