"""What must hold on real engines with the pooled cache on. A module that starts such a cluster inherits them."""

from itertools import islice

import pytest

from tests.support.checks import decisive_prompts
from tests.support.client import same_output
from tests.support.prompts import mixed_prompts, tokens


def external_tokens(cluster):
    return cluster.settle()["totals"]["external"]["hit_tokens"]


def pod_ids(cluster):
    return [pod["id"] for pod in cluster.pods()]


class Pooled:
    def test_840_tokens_computed_on_one_pod_restore_832_on_the_other(self, cluster):
        (a, b), prompt, before = pod_ids(cluster), tokens(840, "restored"), external_tokens(cluster)
        answers = [cluster.complete(prompt, pod=pod) for pod in (a, a, b)]
        assert [(each.predicted, each.cached) for each in answers] == [(0, 0), (832, 832), (832, 832)]
        assert external_tokens(cluster) - before == 832
        assert cluster.status()["restore_groups"] == [[a, b]]

    @pytest.mark.parametrize("past_edge", [-1, 0, 1])
    @pytest.mark.parametrize("blocks", [1, 2, 3])
    def test_lengths_round_a_block_edge_restore_all_that_a_local_hit_reuses(self, cluster, blocks, past_edge):
        (a, b), length = pod_ids(cluster), blocks * cluster.pods()[0]["block_tokens"] + past_edge
        _, local, restored = (cluster.complete(tokens(length, length), pod=pod) for pod in (a, a, b))
        assert restored.predicted == restored.cached == local.cached == (length - 1) // 16 * 16

    def test_output_is_the_same_cold_local_external_and_local_extended_by_external(self, cluster):
        (a, b), block = pod_ids(cluster), cluster.pods()[0]["block_tokens"]
        for prompt, cold in islice(decisive_prompts(cluster, 2 * block + 72, "tiers"), 3):

            def hits(pod, prompt=prompt, cold=cold):
                before = external_tokens(cluster)
                answer = cluster.greedy(prompt, pod=pod)
                assert same_output(cold, answer) and answer.predicted == answer.cached
                return answer.cached, external_tokens(cluster) - before

            whole = 2 * block + 64
            cluster.complete(prompt, pod=a)
            assert [hits(a), hits(b)] == [(whole, 0), (whole, whole)]
            cluster.reset()
            cluster.complete(prompt[: block + 1], pod=b)
            assert hits(b) == (whole, whole - block)

    def test_every_prediction_holds_while_all_three_tiers_evict(self, cluster):
        before, block = cluster.settle()["totals"], cluster.pods()[0]["block_tokens"]
        pods, answers = pod_ids(cluster), []
        for turn, (prompt, salt) in enumerate(mixed_prompts("pooled", 120, block, longest_blocks=5)):
            answers.append(cluster.complete(prompt, cache_salt=salt, pod=pods[turn % 2] if turn % 3 else None))
        assert [answer.predicted for answer in answers] == [answer.cached for answer in answers]
        status = cluster.settle()
        local, external = (
            status["totals"][tier]["hit_tokens"] - before[tier]["hit_tokens"] for tier in ("hbm", "external")
        )
        assert local + external == sum(answer.cached for answer in answers) and min(local, external) > 5 * block
        assert status["totals"]["pool_faults"] == before["pool_faults"]
        assert 0.9 < status["store"]["used_bytes"] / status["store"]["budget_bytes"] <= 1
        for pool in (pod["pool"] for pod in status["pods"]):
            assert 0.9 < pool["host_used_bytes"] / pool["host_budget_bytes"] <= 1
