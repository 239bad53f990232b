import pytest

from cluster.config import Config
from cluster.errors import WarmpodError
from cluster.launch import redis_server
from cluster.launch.preflight import count_pods


@pytest.mark.parametrize(
    ("settings", "gpus", "pods"),
    [
        ({"device": "cpu"}, 0, [1]),
        ({}, 8, [8]),
        ({"pods": 3}, 8, [3]),
        ({"vllm_flags": "-tp 2"}, 7, [3]),
        ({"pods_per_gpu": 2}, 1, [2]),
        ({"pod_groups": [{"name": "rest"}, {"name": "wide", "pods": 1, "vllm_flags": "-tp 4"}]}, 8, [4, 1]),
    ],
)
def test_pods_are_counted_from_the_devices(settings, gpus, pods):
    config = count_pods(Config(**{"model": "m", "device": "cuda"} | settings), gpus)
    assert [group.pods for group in config.groups] == pods


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    return tmp_path


def test_redis_is_installed_once_when_it_is_missing(bare_machine):
    installer = bare_machine / "micromamba"
    installer.write_text('#!/bin/sh\n/bin/mkdir -p "$5/bin" && /bin/cp /bin/true "$5/bin/redis-server"\n')
    installer.chmod(0o755)
    said = []
    found = {redis_server.ensure_redis(said.append) for _ in range(2)}
    assert found == {str(bare_machine / "warmpod/redis/bin/redis-server")}
    assert said == ["Installing redis-server from conda-forge"]


def test_with_no_way_to_install_redis_the_message_says_what_to_do(bare_machine):
    with pytest.raises(WarmpodError, match="or give --redis URL"):
        redis_server.ensure_redis(print)
