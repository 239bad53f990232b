"""The real `ray up` on two ssh hosts with no route out. The tests follow each other on one fleet.

It has no store until it is launched anew after `ray down`.
"""

import os
import time

import pytest

from tests.support.checks import decisive_prompts
from tests.support.client import Client, same_output, wait_for
from tests.support.fleet import fleet_on_hosts
from tests.support.hosts import HEAD, WORKER
from tests.support.passing import name_of
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import START_S
from tests.support.traffic import traffic

pytestmark = [pytest.mark.engine, pytest.mark.long]

WITHOUT_HEAD_S = int(os.environ.get("WITHOUT_HEAD_S", 90))  # left alone, Ray gives up after 60


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, tiny_model):
    with fleet_on_hosts(tmp_path_factory.mktemp("hosts"), tiny_model("gdn")) as hosts:
        yield hosts


def test_ray_up_ends_with_a_pod_serving_on_each_host(hosts):
    assert f"Ready: http://{HEAD}:8000/v1" in hosts.ray_up(tier=None)
    status = hosts.client(HEAD).status()
    assert (status["state"], sorted(pod["node"] for pod in status["pods"])) == ("ready", [HEAD, WORKER])
    assert Client(f"http://{HEAD}:8000").http.get("/v1/models").status_code == 401
    assert "NOAUTH" in hosts.run("bash", "-c", f"exec 3<>/dev/tcp/{HEAD}/6380; echo ping >&3; head -n 1 <&3")


def test_only_the_head_has_the_keys_files(hosts):
    on_head, on_worker = (os.listdir(hosts.home(host) / ".warmpod/default/secrets") for host in (HEAD, WORKER))
    assert "WARMPOD_VIEW_KEY" in on_head and [name for name in on_worker if "KEY" in name] == []


def test_ray_up_routes_a_hit_and_restores_across_hosts(hosts):
    head = hosts.client(HEAD)
    prompt, cold = next(decisive_prompts(head, 840, "across"))
    pod_on = {pod["node"]: pod["id"] for pod in head.pods()}
    head.complete(prompt, pod=pod_on[WORKER])
    for entry in (head, head, hosts.client(WORKER)):
        hit = entry.complete(prompt)
        assert (hit.pod, hit.reason, hit.predicted, hit.cached) == (pod_on[WORKER], "prefix", 832, 832)
    restored, totals = head.greedy(prompt, pod=pod_on[HEAD]), head.settle()["totals"]
    assert restored.predicted == restored.cached == totals["external"]["hit_tokens"] == 832
    assert totals["peers"]["restores"] == 1 and same_output(cold, restored)
    for pod in pod_on.values():  # whichever router answers, one of them is on the other host
        assert "Application startup complete" in head.http.get(f"/warmpod/pods/{pod}/log").text


def test_a_second_ray_up_changes_nothing(hosts):
    def running():
        names = ("raylet", "gcs_server", "redis-server", "ray::ServeReplica", "VLLM")
        return {
            each.pid for host in (HEAD, WORKER) for each in hosts.processes(host) if name_of(each).startswith(names)
        }

    pods, processes = pod_ids(hosts.client(HEAD)), running()
    hosts.ray_up(tier=None)
    assert [pod["id"] for pod in hosts.client(HEAD).status()["pods"]] == pods and running() == processes


def test_ray_up_rolls_a_changed_flag_out_one_pod_at_a_time_and_keeps_the_cache(hosts):
    head = hosts.client(HEAD)
    prompts = {pod: tokens(840, pod) for pod in pod_ids(head)}
    for pod, prompt in prompts.items():
        head.complete(prompt, pod=pod)
    with traffic(head):
        hosts.ray_up("--max-model-len", "4096", tier=None)
    assert [pod["context_tokens"] for pod in head.status()["pods"]] == [4096, 4096]
    assert [head.complete(prompt).cached for prompt in prompts.values()] == [832, 832]


def test_a_fleet_reloads_a_key_from_its_heads_secrets_and_is_scaled_by_command(hosts):
    head = hosts.client(HEAD)
    (hosts.home(HEAD) / ".warmpod/default/secrets/WARMPOD_API_KEY").write_text("next\n")
    assert head.http.post("/warmpod/reload").raise_for_status().json()["retiring_keys"] == 1
    Client(f"http://{WORKER}:8000", key="next").complete(tokens(20, "next"), settle=False)
    assert head.http.post("/warmpod/scale?pods=1").raise_for_status().json()["before"] == 2
    wait_for(lambda: len(head.status()["pods"]) == 1, 120, 1)
    assert (head.status()["state"], head.status()["events"][0]["kind"]) == ("ready", "drained")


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
    head = hosts.client(HEAD)
    wait_for(lambda: head.status()["state"] == "ready", START_S, 1)
    head.complete(tokens(840, "stored"))
    assert head.settle()["store"]["used_bytes"] > 0


def test_the_workers_of_ray_up_go_on_serving_without_the_head(hosts):
    worker = hosts.client(WORKER)
    hosts.run("ip", "link", "set", "link10", "down")
    time.sleep(15)  # until the worker's proxy has taken the head's router out
    with traffic(worker, pause_s=2):
        time.sleep(WITHOUT_HEAD_S)
    assert worker.status()["state"] == "degraded"
