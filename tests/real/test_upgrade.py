"""A router and a pod of the first release, beside one of each of this one, as in the middle of a rollout."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from cluster.launch import redis_server
from tests.support.client import wait_for
from tests.support.prompts import tokens
from tests.support.real import install_first_release, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(scope="module")
def routers(tmp_path_factory, tiny_model):
    """Each release starts a router and a pod. They are one cluster, since they share a Redis, a name and a secret."""
    url, index = redis_server.start_redis(redis_server.ensure_redis(print), tmp_path_factory.mktemp("index"))
    settings = {"model": tiny_model("gdn"), "pods": 1, "redis": url, "tier": "host", "host_memory": "64MiB"}
    settings["tenants"], settings["admin_key"] = {"one": "a-tenants-key"}, "the-admins-key"
    shared = {"WARMPOD_SECRET": "the-clusters-secret", "OMP_NUM_THREADS": "1"}
    first = shared | {"PYTHONPATH": install_first_release(tmp_path_factory.mktemp("release"))}
    try:
        with (
            real_cluster(tmp_path_factory.mktemp("old"), environment=first, **settings) as old,
            real_cluster(tmp_path_factory.mktemp("new"), environment=shared, **settings) as new,
        ):
            wait_for(lambda: len(old.pods()) == len(new.pods()) == 2, 420, 0.5)
            assert "peers" in new.status()["totals"] and "peers" not in old.status()["totals"]
            yield old, new
    finally:
        index.kill()


def test_each_router_predicts_the_hit_of_each_pod_whichever_sent_the_prompt_first(routers):
    pods = [pod["id"] for pod in routers[0].pods()]
    for case, (first, second, pod) in enumerate(product(routers, routers, pods)):
        prompt = tokens(600, f"upgrade {case}")
        assert first.complete(prompt, pod=pod).cached == 0
        again = second.complete(prompt)
        assert (again.pod, again.predicted, again.cached) == (pod, 592, 592)


def test_every_request_is_answered_and_both_routers_count_alike(routers):
    def chat(number):
        messages = [{"role": "user", "content": f"Chat {number % 10}. " * 40}]
        options = {"messages": messages, "max_tokens": 8, "n": 1 + number % 3, "settle": False}
        return number % 2, routers[number % 2].post("/v1/chat/completions", **options).pod

    before = routers[0].settle()["totals"]["requests"]
    with ThreadPoolExecutor(8) as threads:
        paths = set(threads.map(chat, range(120)))
    assert len(paths) == 4
    for status in (router.settle() for router in routers):
        assert (status["totals"]["requests"] - before, status["problems"], status["unreadable_events"]) == (120, [], 0)
