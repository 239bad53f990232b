from dataclasses import replace

import pytest

from cluster.prefix.layout import CacheGroup, Layout, Scheme
from cluster.routing.cost import Candidate, Decision, Match, Matches, Speed, choose, cost_s
from cluster.routing.expect import expected_hit


def pod(name, hit_tokens=0, match=None, prefill_tokens_per_s=10_000, store_tokens_per_s=100_000, **changes):
    idle = {"queued_tokens": 0, "requests": 0, "answer_tokens": 0, "last_chosen": 0, "slots": 64, "free_tokens": 10**5}
    speed = Speed(prefill_tokens_per_s, 0.02, 200_000, store_tokens_per_s, 100_000)
    return Candidate(name, match or Match(hit_tokens, hit_tokens), speed, **idle | changes)


@pytest.mark.parametrize(
    ("warm", "chosen", "reason"),
    [
        ({}, "warm", "prefix"),
        ({"queued_tokens": 1604, "requests": 1}, "warm", "prefix"),
        ({"queued_tokens": 1605, "requests": 1}, "cold", "busy"),
        ({"requests": 4, "answer_tokens": 800}, "warm", "prefix"),
        ({"requests": 4, "answer_tokens": 800, "slots": 4}, "cold", "busy"),
        ({"requests": 4, "answer_tokens": 800, "free_tokens": 100}, "cold", "busy"),
        ({"requests": 12, "answer_tokens": 2400}, "cold", "busy"),
        ({"requests": 12, "answer_tokens": 12}, "warm", "prefix"),
        ({"prefill_tokens_per_s": 1000}, "cold", "busy"),
    ],
)
def test_the_longest_prefix_wins_unless_waiting_costs_more(warm, chosen, reason):
    decision = choose([pod("cold"), pod("warm", hit_tokens=800, **warm)], prompt_tokens=1000)
    assert (decision.pod, decision.reason) == (chosen, reason)


@pytest.mark.parametrize(
    ("queued_tokens", "store_tokens_per_s", "decision"),
    [
        (0, 100_000, Decision("warm", 800, True, "prefix")),
        (200, 100_000, Decision("cold", 800, True, "restore")),
        (200, 20_000, Decision("warm", 800, True, "prefix")),
        (2000, 20_000, Decision("cold", 800, True, "restore")),
        (2000, 1000, Decision("cold", 0, False, "busy")),
    ],
)
def test_a_restore_is_weighed_against_a_wait_and_a_recompute(queued_tokens, store_tokens_per_s, decision):
    cold = pod("cold", match=Match(0, 800, 0, 800), store_tokens_per_s=store_tokens_per_s)
    assert choose([cold, pod("warm", 800, queued_tokens=queued_tokens)], prompt_tokens=1000) == decision


@pytest.mark.parametrize(
    ("alone", "peer_tokens_per_s", "names_peers"),
    [
        (Match(0, 200, 200), 5_100, True),
        (Match(0, 200, 200), 4_900, False),
        (Match(0, 800, 200, 600), 110_000, True),
        (Match(0, 800, 200, 600), 90_000, False),
    ],
)
def test_peers_are_weighed_against_computing_and_against_the_store(alone, peer_tokens_per_s, names_peers):
    matches = Matches(alone, Match(0, 800, 200, peer_tokens=600))
    better = matches.better(Speed(10_000, 0.02, 200_000, 100_000, peer_tokens_per_s))
    assert better is (matches.with_peers if names_peers else alone)


@pytest.mark.parametrize(
    ("tokens", "requests", "restores"), [(200, 0, True), (200, 1, False), (210, 1, True), (8000, 1, True)]
)
def test_a_restore_too_short_for_the_steps_that_it_waits_is_computed(tokens, requests, restores):
    assert pod("only", match=Match(0, tokens, tokens), requests=requests).restores == restores


SESSION = 100_000
BUSY_HOME = {"queued_tokens": 30_000, "requests": 2, "answer_tokens": 512, "free_tokens": 10**6}


@pytest.mark.parametrize(
    ("other", "chosen"),
    [
        ({}, "other"),
        ({"requests": 3, "queued_restores_s": 3}, "home"),
        ({"requests": 3, "answer_tokens": 768, "context_tokens": 9 * SESSION, "free_tokens": SESSION // 2}, "home"),
        ({"requests": 1, "queued_tokens": 20_000}, "home"),
    ],
    ids=["idle", "its link has a queue", "its device is full", "it has prompts to compute"],
)
def test_a_session_moves_only_to_a_pod_with_a_free_link_and_room_for_it(other, chosen):
    moved = pod("other", match=Match(0, SESSION, peer_tokens=SESSION), **{"free_tokens": 10**6} | other)
    assert choose([moved, pod("home", SESSION, **BUSY_HOME)], SESSION + 500).pod == chosen


def test_the_same_new_tokens_cost_more_after_a_long_context():
    short, long = (cost_s(pod("only", hit), hit + 1000, 4) for hit in (0, 131_072))
    assert long == pytest.approx(2 * short, rel=0.01)


@pytest.mark.parametrize(("hit_tokens", "waited_tokens"), [(SESSION - 500, 16_384), (0, 300_000)])
def test_only_a_cold_request_waits_for_all_the_cold_ones(hit_tokens, waited_tokens):
    idle, busy = pod("idle", hit_tokens), pod("busy", hit_tokens, queued_tokens=300_000, cold_tokens=300_000)
    assert cost_s(busy, SESSION, 4) - cost_s(idle, SESSION, 4) == pytest.approx(waited_tokens / 10_000)


def test_a_local_hit_beats_a_longer_restore_that_waits_for_two_steps():
    pods = [pod("restoring", match=Match(0, 900, 900), requests=1), pod("local", 800, requests=1)]
    assert choose(pods, prompt_tokens=1000).pod == "local"


@pytest.mark.parametrize(("hit_tokens", "steps"), [(0, 2), (512, 1), (992, 0)])
def test_each_checkpoint_above_the_hit_costs_a_step(hit_tokens, steps):
    hybrid, attention = (pod("only", hit_tokens, checkpoints=stops) for stops in ({512, 992}, ()))
    assert cost_s(hybrid, 1000, 4) - cost_s(attention, 1000, 4) == pytest.approx(steps * 0.02)


@pytest.mark.parametrize(("queued_tokens", "chosen"), [(22_000, "home"), (28_000, "other")])
def test_a_session_does_not_leave_a_short_queue_however_fast_the_link(queued_tokens, chosen):
    home = pod("home", hit_tokens=100_000, queued_tokens=queued_tokens)
    other = pod("other", match=Match(0, 100_000, peer_tokens=100_000))
    other = replace(other, speed=replace(other.speed, peer_tokens_per_s=1e9))
    assert choose([home, other], 100_100).pod == chosen


def test_a_tie_goes_to_fewer_requests_and_then_to_the_pod_chosen_longest_ago():
    pods = [pod("a", requests=1), pod("b", last_chosen=2), pod("c", last_chosen=1)]
    assert choose(pods, 10).pod == "c"


ATTENTION = Layout(Scheme(64, b""), (CacheGroup("full", 64, (0,)),), 64, 64)
HYBRID = Layout(Scheme(16, b""), (CacheGroup("full", 64, (0,)), CacheGroup("mamba", 64, (1,))), 64, 16)


def prompt(layout, shared, length, tail):
    unit = layout.scheme.unit_tokens
    return [end if end <= shared else (tail, end) for end in range(unit, length + 1, unit)], length


@pytest.mark.parametrize(
    ("layout", "earlier", "expected"),
    [
        (ATTENTION, [(200, 500)], 192),
        (HYBRID, [(200, 500)], 0),
        (HYBRID, [(200, 500), (300, 500)], 192),
        (HYBRID, [(200, 250)], 192),
        (HYBRID, [(250, 250)], 240),
        (HYBRID, [], 0),
    ],
)
def test_what_unannounced_prompts_will_leave_behind(layout, earlier, expected):
    others = [prompt(layout, *each, tail=place) for place, each in enumerate(earlier)]
    assert expected_hit(layout, prompt(layout, 600, 600, None), others) == expected
