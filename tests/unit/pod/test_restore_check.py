"""What the self-test makes of a restore's output, for engines with every kind of noise."""

import math
from random import Random
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from cluster.pod import self_test
from cluster.pod.scores import Runs
from cluster.pod.self_test_client import CheckFailed

PODS = 300
BF16_NOISE = 0.04  # in logprobs that span about 3


def likeliest(logits, rng, noise):
    noisy = [(round((logit + rng.gauss(0, noise)) * 16) / 16, token) for token, logit in enumerate(logits)]
    return {token: score for score, token in sorted(noisy)[-20:]}


def new_runs(rng, hit_noise, restore_noise):
    logits = [rng.expovariate(1) for _ in range(60)]
    return Runs(*(likeliest(logits, rng, noise) for noise in (BF16_NOISE, hit_noise, restore_noise)))


def with_flips(rng):
    """As when rounding makes a mixture of experts choose another expert."""
    return rng.choice([BF16_NOISE] * 4 + [0.5])


async def failures(monkeypatch, runs_of):
    rng, failed = Random(0), 0
    client = SimpleNamespace(info=AsyncMock(), reads_cache=True, logprobs_fields=AsyncMock())
    monkeypatch.setattr(self_test, "_prompts_to_restore", lambda *args: [])
    monkeypatch.setattr(self_test, "_restore", AsyncMock(side_effect=lambda *args: [runs_of(rng)]))
    for _ in range(PODS):
        try:
            await self_test.check_pool(client)
        except CheckFailed:
            failed += 1
    return failed


@pytest.mark.parametrize("noise_of", [lambda rng: BF16_NOISE, lambda rng: 0.5, with_flips], ids=["bf16", "fp8", "moe"])
async def test_no_right_restore_fails_although_no_two_runs_agree(monkeypatch, noise_of):
    assert await failures(monkeypatch, lambda rng: new_runs(rng, noise_of(rng), noise_of(rng))) == 0


async def test_every_restore_that_moves_the_logprobs_well_beyond_the_noise_fails(monkeypatch):
    assert await failures(monkeypatch, lambda rng: new_runs(rng, BF16_NOISE, 0.6)) == PODS


def test_a_restore_that_equals_the_hit_is_right_however_far_both_are_from_the_cold_run():
    assert not Runs({1: -1.0, 2: -2.0}, {3: -4.0, 4: -5.0}, {3: -4.0, 4: -5.0}).is_suspect


@pytest.mark.parametrize("restored", [{1: math.nan, 2: -2.0}, {3: -1.0, 4: -2.0}, {}])
def test_a_restore_that_gives_other_tokens_or_no_numbers_is_suspect(restored):
    assert Runs({1: -1.0, 2: -2.0}, {1: -1.0, 2: -2.0}, restored).is_suspect


@pytest.mark.parametrize("cold", [{}, {1: math.nan}])
def test_a_model_that_gives_no_numbers_when_cold_shows_nothing(cold):
    assert not Runs(cold, cold, cold).is_suspect
