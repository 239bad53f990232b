"""A slow proxy or a lost head under `warmpod serve`. tests/real/test_day_two.py kills a real Ray."""

import signal
import socket
import time
from unittest import mock

import pytest
from ray.exceptions import ActorDiedError

from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.launch import ray_cluster, ray_watch


@pytest.mark.parametrize("failure", [TimeoutError(), ActorDiedError()])
def test_a_proxy_that_serve_replaces_does_not_end_the_start(failure):
    with mock.patch("ray.serve.start", side_effect=[failure, None]), mock.patch("ray.serve.run_many") as run:
        ray_cluster.deploy(Config(model="m", device="cpu", redis="redis://127.0.0.1:1"))
    run.assert_called_once()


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
