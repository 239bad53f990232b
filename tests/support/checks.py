"""What must hold on real engines for every kind of model. A module that starts such a cluster inherits them."""

from itertools import islice

import pytest

from tests.support.client import compared_tokens, same_output
from tests.support.prompts import mixed_prompts, tokens

REQUESTS = 200


def send_mixed(cluster, seed, settle, pod=None):
    block = max(min(pod["block_tokens"] for pod in cluster.pods()), 128)
    prompts = list(mixed_prompts(seed, REQUESTS, block, longest_blocks=5))
    cluster.reset()
    answers = [
        cluster.complete(prompt, cache_salt=salt, max_tokens=2, ignore_eos=True, settle=settle, pod=pod)
        for prompt, salt in prompts
    ]
    return prompts, answers


def decisive_prompts(cluster, length, seed):
    """Yields prompts with their cold runs, leaving out those whose first tokens are tied and so prove little."""
    for attempt in range(60):
        prompt = tokens(length, f"{seed} {attempt}")
        if len(compared_tokens(cold := cluster.cold(prompt))) >= 3:
            yield prompt, cold
    raise AssertionError("the model has too few decisive prompts")


class Exactness:
    def test_every_prediction_on_a_settled_cluster_equals_cached_tokens(self, cluster):
        before = cluster.settle()["totals"]
        prompts, answers = send_mixed(cluster, seed=1, settle=True)
        assert [answer.predicted for answer in answers] == [answer.cached for answer in answers]
        assert sum(answer.cached > 0 for answer in answers) > 40
        assert len({answer.pod for answer in answers}) == 2
        after = cluster.settle()["totals"]
        assert after["hbm"]["hit_tokens"] - before["hbm"]["hit_tokens"] == sum(answer.cached for answer in answers)
        assert after["hbm"]["query_tokens"] - before["hbm"]["query_tokens"] == sum(len(each) for each, _ in prompts)
        assert after["predictions"]["exact"] - before["predictions"]["exact"] == REQUESTS
        # The cache was small enough to evict: what hit early on is gone.
        early = [prompt for prompt, answer in zip(prompts[:50], answers, strict=False) if answer.cached]
        assert any(cluster.complete(prompt, cache_salt=salt).cached == 0 for prompt, salt in early)

    def test_predictions_hold_with_no_pause_between_requests(self, cluster):
        _, answers = send_mixed(cluster, seed=2, settle=False)
        exact = sum(answer.predicted == answer.cached for answer in answers)
        print(f"{exact} of {REQUESTS} exact")
        assert exact >= 0.99 * REQUESTS
        assert sum(answer.cached > 0 for answer in answers) > 40

    @pytest.mark.parametrize("past_edge", [3, 72])
    def test_output_after_a_hit_is_that_of_a_cold_run(self, cluster, past_edge):
        length = 2 * max(cluster.pods()[0]["block_tokens"], 128) + past_edge
        for prompt, cold in islice(decisive_prompts(cluster, length, "same"), 3):
            cluster.complete(prompt)
            warm = cluster.greedy(prompt)
            assert warm.predicted == warm.cached >= length - past_edge
            assert same_output(cold, warm)


class Hybrid(Exactness):
    def test_a_hybrid_is_matched_in_units_of_16_with_nothing_configured(self, cluster):
        assert [pod["match_tokens"] for pod in cluster.pods()] == [16, 16]
        assert [cluster.complete(tokens(840, "unit")).cached for _ in range(2)] == [0, 832]

    def test_the_state_at_a_prompts_last_block_edge_is_kept(self, cluster):
        block = cluster.pods()[0]["block_tokens"]
        prompt = tokens(3 * block - 20, "edge")
        cluster.complete(prompt)
        assert cluster.complete(prompt[: 2 * block + 9] + tokens(30, "other")).cached == 2 * block

    def test_a_prompt_of_one_token_is_answered(self, cluster):
        assert cluster.complete([5]).body["usage"]["completion_tokens"] == 1

    def test_a_zeroed_mamba_state_fails_the_check_on_output(self, cluster):
        for prompt, cold in islice(decisive_prompts(cluster, 840, "zeroed"), 3):
            cluster.complete(prompt)
            assert same_output(cold, cluster.greedy(prompt))
            broken = cluster.greedy(prompt, headers={"x-tamper": "zero-state"})
            assert broken.cached == 832
            assert not same_output(cold, broken)
        cluster.reset()

    def test_the_pod_with_the_later_checkpoint_beats_the_one_with_more_attention_blocks(self, cluster):
        cluster.reset()
        (x, y), block = (pod["id"] for pod in cluster.pods()), cluster.pods()[0]["block_tokens"]
        prompt = tokens(9 * block, "checkpoints")
        cluster.complete(prompt[: 2 * block + 1], pod=x)
        cluster.complete(
            prompt[: 8 * block] + tokens(block + 99, "elsewhere"), pod=x
        )  # its checkpoints are off our path
        cluster.complete(prompt[: 5 * block + 1], pod=y)
        answer = cluster.complete(prompt)
        assert (answer.pod, answer.reason, answer.predicted, answer.cached) == (y, "prefix", 5 * block, 5 * block)
        # X's attention did reach 8 blocks: its first miss there leaves a checkpoint at that branch.
        on_x = [cluster.complete(prompt[: 8 * block] + tokens(20, seed), pod=x) for seed in (1, 2)]
        assert [(each.predicted, each.cached) for each in on_x] == [(2 * block, 2 * block), (8 * block, 8 * block)]
