import pytest

from cluster.prefix.layout import Group, Layout, Scheme
from cluster.routing.cost import Candidate, choose
from cluster.routing.expect import expected_hit


def pod(name, **changes):
    idle = {"hit_tokens": 0, "queued_tokens": 0, "requests": 0, "answer_tokens": 0, "last_chosen": 0}
    engine = {"slots": 64, "free_tokens": 100_000, "prefill_tokens_per_s": 10_000, "step_s": 0.02}
    return Candidate(name, **idle | engine | changes)


@pytest.mark.parametrize(
    ("warm", "chosen", "reason"),
    [
        ({}, "warm", "prefix"),
        ({"queued_tokens": 1599, "requests": 1}, "warm", "prefix"),
        ({"queued_tokens": 1601, "requests": 1}, "cold", "busy"),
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


def test_a_tie_goes_to_fewer_requests_and_then_to_the_pod_chosen_longest_ago():
    pods = [pod("a", requests=1), pod("b", last_chosen=2), pod("c", last_chosen=1)]
    assert choose(pods, 10).pod == "c"


ATTENTION = Layout(Scheme(64, b""), (Group("full", 64, (0,)),), 64, 64)
HYBRID = Layout(Scheme(16, b""), (Group("full", 64, (0,)), Group("mamba", 64, (1,))), 64, 16)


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
