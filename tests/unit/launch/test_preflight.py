import pytest

from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.launch import redis_server
from cluster.launch.counts import choose_devices, count_pods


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
    config, shortages = count_pods(Config(**{"model": "m", "device": "cuda"} | settings), {"cuda": gpus})
    assert [group.pods for group in config.groups] == pods and not shortages


def test_with_no_device_named_each_kind_of_accelerator_gets_a_group():
    found = {"cpu": 1, "cuda": 4, "310p": 2}
    config, _ = count_pods(choose_devices(Config(model="m"), found), found)
    assert [(group.name, group.device, group.pods) for group in config.groups] == [
        ("pod-310p", "310p", 2),
        ("pod-cuda", "cuda", 4),
    ]
    with pytest.raises(WarmpodError, match="give the pods `pod` a `device`"):
        choose_devices(Config(model="m", pods=2), found)


def test_models_with_no_count_share_the_devices():
    config, _ = count_pods(Config(models=[{"model": "a/One"}, {"model": "b/Two"}], device="cuda"), {"cuda": 4})
    assert [(group.name, group.pods) for group in config.groups] == [("one", 2), ("two", 2)]


@pytest.mark.parametrize(("settings", "spare"), [({"pods": 3}, True), ({"pods": 4}, False), ({"max_pods": 4}, False)])
def test_a_rollout_starts_a_spare_pod_only_where_one_fits(settings, spare):
    config, _ = count_pods(Config(model="m", device="cuda", **settings), {"cuda": 4})
    assert config.groups[0].spare_pod is spare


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
