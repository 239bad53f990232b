"""The rule by example. tests/scheduler/test_scheduler.py holds it equal to vLLM's own."""

from hypothesis import given
from hypothesis import strategies as st

from cluster.prefix.holders import Holders
from cluster.prefix.holdings import Change, Holdings
from cluster.prefix.layout import CacheGroup, Layout, Scheme

FULL, MAMBA = CacheGroup("full", 64, (0,)), CacheGroup("mamba", 64, (1, 2))
WINDOW = CacheGroup("window", 64, (3,), span_tokens=128)


def hits(groups, pods, prompt_tokens, unit=64, **more):
    """Each pod gives the positions that it holds in each group. A position stands for its own key."""
    holders = Holders(Layout(Scheme(unit, b""), tuple(groups), 64, unit, **more))
    for pod, held in pods.items():
        holders.add_pod(pod)
        holders.apply(pod, [Change(group, list(positions), []) for group, positions in enumerate(held)])
    return holders.hits(range(unit, prompt_tokens + 1, unit), prompt_tokens)


def up_to(end):
    return range(64, end + 1, 64)


def test_a_later_checkpoint_beats_more_attention():
    pods = {"x": (up_to(512), [128]), "y": (up_to(320), [320])}
    assert hits([FULL, MAMBA], pods, 600) == {"x": 128, "y": 320}


def test_a_checkpoint_beyond_a_gap_in_attention_is_of_no_use():
    assert hits([FULL, MAMBA], {"x": ([64, 128, 192, 256, 384, 448], [128, 448])}, 600) == {"x": 128}


def test_the_last_token_is_always_computed():
    assert [hits([FULL], {"x": [up_to(256)]}, length)["x"] for length in (1, 256, 257)] == [0, 192, 256]


def test_a_hit_inside_a_block_needs_an_attention_entry_at_or_past_it():
    pods = {"both": ([64, 96], [96]), "state alone": ([64], [64, 96]), "block beyond": ([64, 128], [96])}
    assert hits([FULL, MAMBA], pods, 200, unit=16) == {"both": 96, "state alone": 64, "block beyond": 96}


def test_groups_lower_each_others_bound_until_all_agree():
    held = (up_to(512), [64, 128, 320, 384], [128, 320, 448])
    assert hits([FULL, WINDOW, MAMBA], {"x": held}, 600) == {"x": 128}


def test_a_hit_within_the_replay_window_is_not_used():
    assert hits([FULL], {"x": [up_to(128)], "y": [up_to(192)]}, 600, replay_tokens=128) == {"x": 0, "y": 192}


positions = st.sets(st.sampled_from(up_to(512)))


@given(st.lists(st.tuples(positions, positions, positions), min_size=1, max_size=70), st.integers(1, 600))
def test_one_walk_for_all_pods_equals_a_plain_search_for_each(pods, prompt_tokens):
    def resumable(end, full, window, mamba):
        return set(up_to(end)) <= full and set(up_to(end)[-2:]) <= window and end in mamba

    expected = [max((end for end in up_to(prompt_tokens - 1) if resumable(end, *held)), default=0) for held in pods]
    assert hits([FULL, WINDOW, MAMBA], dict(enumerate(pods)), prompt_tokens) == dict(enumerate(expected))


def test_a_key_is_usable_while_every_mamba_group_has_a_copy():
    holdings = Holdings(Layout(Scheme(64, b""), (FULL, MAMBA), 64, 64))
    holdings.store(1, [7, 7])
    assert holdings.take_changes() == [Change(1, [], [7])]
    holdings.store(2, [7])
    holdings.remove(1, [7])
    assert holdings.take_changes() == [Change(1, [7], [])]
    assert holdings.snapshot() == [Change(0, [], []), Change(1, [7], [])]
    holdings.remove(1, [7])
    assert holdings.take_changes() == [Change(1, [], [7])]
