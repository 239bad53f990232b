"""What must hold on real engines with `--tier host`. A module that starts such a cluster inherits them."""

from itertools import islice

from tests.support.checks import decisive_prompts
from tests.support.client import Client, compared_tokens, same_output
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens

HOST_ONLY = {"tier": "host", "pods": 2, "admin_key": "admin", "tenants": {"red": "red-key", "blue": "blue-key"}}


def peer_restores(cluster):
    return cluster.settle()["totals"]["peers"]["restores"]


class ThroughTheAnswer:
    def test_a_next_turn_of_920_tokens_hits_768_on_either_pod_with_a_cold_runs_output(self, cluster):
        pods, compared = pod_ids(cluster), 0
        for attempt in range(10):
            asked = tokens(300, f"asked {attempt}")
            first = cluster.complete(asked, pod=pods[0], max_tokens=600, ignore_eos=True, return_token_ids=True)
            prompt = asked + first.body["choices"][0]["token_ids"] + tokens(20, attempt)
            cold = cluster.cold(prompt)
            there = cluster.greedy(prompt, pod=pods[1])
            here = cluster.greedy(prompt[:769] + tokens(151, "here"), pod=pods[0])
            assert here.predicted == here.cached >= 768 and there.predicted == there.cached >= 768
            assert same_output(cold, there)
            if (compared := len(compared_tokens(cold))) >= 3:
                break
        assert compared >= 3


class Peered:
    def test_840_tokens_computed_on_one_pod_restore_832_from_its_memory_with_the_same_output(self, cluster):
        a, b = pod_ids(cluster)
        for (source, reader), (prompt, cold) in zip(
            [(a, b), (b, a)], islice(decisive_prompts(cluster, 840, "peer"), 2), strict=True
        ):
            before = peer_restores(cluster)
            assert cluster.complete(prompt, pod=source).cached == 0
            restored = cluster.greedy(prompt, pod=reader)
            assert (restored.predicted, restored.cached) == (832, 832) and same_output(cold, restored)
            assert peer_restores(cluster) == before + 1
        status = cluster.settle()
        assert status["restore_groups"] == [[a, b]] and not status["store"] and not status["problems"]

    def test_tenants_restore_nothing_from_each_other(self, cluster):
        """Only the admin key can name a pod, and it counts as a tenant of its own."""
        prompt, (a, b) = tokens(840, "tenants"), pod_ids(cluster)
        red, blue = (Client(cluster.url, key=key) for key in ("red-key", "blue-key"))
        with red.http, blue.http:
            first = red.complete(prompt, settle=False)
            before, other = peer_restores(cluster), a if first.pod == b else b
            answers = [cluster.complete(prompt, pod=other)]
            cluster.reset()
            answers.append(blue.complete(prompt, settle=False))
            assert [(each.predicted, each.cached) for each in answers] == [(0, 0), (0, 0)]
            assert peer_restores(cluster) == before
            assert red.complete(prompt, settle=False).cached == 832
