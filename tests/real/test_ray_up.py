"""The real `ray up` on two ssh hosts with no route out. The tests follow each other on one fleet."""

import os
import shutil
import time
from pathlib import Path

import pytest
import yaml

from cluster.launch.processes import kill_marked
from cluster.launch.redis_server import ensure_redis, keep_redis
from tests.support.client import Client, wait_for
from tests.support.hosts import HEAD, WORKER, ssh_hosts
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import START_S
from tests.support.traffic import traffic

pytestmark = [pytest.mark.engine, pytest.mark.long]

STORE = "redis://:hunter2@10.77.0.1:7000"
WITHOUT_HEAD_S = int(os.environ.get("WITHOUT_HEAD_S", 90))  # left alone, Ray gives up after 60


def write_bundle(folder):
    """The hosts have Ray and vLLM already, so it needs only Redis."""
    (folder / "wheels").mkdir(parents=True)
    server = Path(ensure_redis(print))
    if (server.parents[1] / "conda-meta").exists():
        shutil.copytree(server.parents[1] / "lib", folder / "redis" / "lib", symlinks=True)
    (folder / "redis" / "bin").mkdir(parents=True)
    shutil.copy(server, folder / "redis" / "bin")
    return str(folder)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("hosts")
    fleet = {"hosts": [HEAD, WORKER], "ssh_user": "root", "ssh_key": str(folder / "key"), "python": "/mnt/bin/python"}
    fleet["bundle"] = write_bundle(folder / "bundle")
    with ssh_hosts(folder) as hosts:

        def ray_up(*flags, join_s=600):
            settings = {"model": tiny_model("gdn"), "pods": 2, "tier": STORE, "fleet": fleet | {"join_s": join_s}}
            settings["vllm_flags"] = ["--served-model-name", "tiny", *flags]
            (folder / "operator" / "c.yaml").write_text(yaml.safe_dump(settings))
            hosts.run("sh", "-c", "warmpod deploy render --config c.yaml --target ray-up > fleet.yaml")
            return hosts.run("ray", "up", "--yes", "fleet.yaml")

        def client(address):
            key = (folder / "operator/.warmpod/default/secrets/WARMPOD_ADMIN_KEY").read_text()
            return Client(f"http://{address}:8000", key=key)

        hosts.ray_up, hosts.client = ray_up, client
        try:
            keep_redis(STORE, folder, os.environ | {"WARMPOD_TEST_STORE": str(folder), "SPT_NOENV": "1"}, print)
            yield hosts
        finally:
            kill_marked("WARMPOD_TEST_STORE", str(folder))


def test_ray_up_ends_with_a_pod_serving_on_each_host(hosts):
    assert f"Ready: http://{HEAD}:8000/v1" in hosts.ray_up()
    status = hosts.client(HEAD).status()
    assert (status["state"], sorted(pod["node"] for pod in status["pods"])) == ("ready", [HEAD, WORKER])
    assert Client(f"http://{HEAD}:8000").http.get("/v1/models").status_code == 401
    assert "NOAUTH" in hosts.run("bash", "-c", f"exec 3<>/dev/tcp/{HEAD}/6380; echo ping >&3; head -n 1 <&3")


def test_ray_up_routes_a_hit_and_restores_across_hosts(hosts):
    head, prompt = hosts.client(HEAD), tokens(840, "across")
    pod_on = {pod["node"]: pod["id"] for pod in head.pods()}
    head.complete(prompt, pod=pod_on[WORKER])
    for entry in (head, head, hosts.client(WORKER)):
        hit = entry.complete(prompt)
        assert (hit.pod, hit.reason, hit.predicted, hit.cached) == (pod_on[WORKER], "prefix", 832, 832)
    restored = head.complete(prompt, pod=pod_on[HEAD])
    assert restored.predicted == restored.cached == head.settle()["totals"]["external"]["hit_tokens"] == 832
    for pod in pod_on.values():  # whichever router answers, one of them is on the other host
        assert "Application startup complete" in head.http.get(f"/warmpod/pods/{pod}/log").text


def test_a_second_ray_up_changes_nothing(hosts):
    def running():
        names = ("raylet", "gcs_server", "redis-server", "ray::ServeReplica", "VLLM")
        return {each.pid for host in (HEAD, WORKER) for each in hosts.processes(host) if each.name().startswith(names)}

    pods, processes = pod_ids(hosts.client(HEAD)), running()
    hosts.ray_up()
    assert [pod["id"] for pod in hosts.client(HEAD).status()["pods"]] == pods and running() == processes


def test_ray_up_rolls_a_changed_flag_out_one_pod_at_a_time(hosts):
    head = hosts.client(HEAD)
    with traffic(head):
        hosts.ray_up("--max-model-len", "4096")
    assert [pod["context_tokens"] for pod in head.status()["pods"]] == [4096, 4096]


def test_ray_down_after_ray_up_leaves_nothing(hosts):
    hosts.run("ray", "down", "--yes", "fleet.yaml")
    wait_for(lambda: not hosts.processes(HEAD) and not hosts.processes(WORKER), 60, 1)


def test_ray_up_twice_with_a_worker_withheld_names_it_and_takes_it_in_later(hosts):
    hosts.run("ip", "link", "set", "link11", "down")
    for _ in range(2):
        assert f"Going on without {WORKER}" in hosts.ray_up(join_s=1)
        status = hosts.client(HEAD).status()
        assert len(status["pods"]) == 1
        assert {"1 of 2 pods are ready.", f"No pod is ready on {WORKER}."} <= set(status["problems"])
    hosts.run("ip", "link", "set", "link11", "up")
    wait_for(lambda: hosts.client(HEAD).status()["state"] == "ready", START_S, 1)


def test_the_workers_of_ray_up_go_on_serving_without_the_head(hosts):
    worker = hosts.client(WORKER)
    hosts.run("ip", "link", "set", "link10", "down")
    time.sleep(15)  # until the worker's proxy has taken the head's router out
    with traffic(worker, pause_s=2):
        time.sleep(WITHOUT_HEAD_S)
    assert worker.status()["state"] == "degraded"
