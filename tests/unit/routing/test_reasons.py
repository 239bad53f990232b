import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.admin.advice import CacheSetup, advise
from cluster.prefix.layout import CacheGroup, Layout, Scheme
from cluster.prefix.recent import Recent
from cluster.protocol.hints import MissBounds
from cluster.routing.reasons import LABELS, split_computed
from cluster.routing.seen import SeenPrompts, marks_of

LAYOUT = Layout(Scheme(16, b""), (CacheGroup("full", 128, (0,)), CacheGroup("mamba", 128, (1,))), 128, 16)


@given(st.integers(1, 2000), st.lists(st.integers(0, 3000), min_size=6, max_size=6), st.floats(0, 1), st.booleans())
def test_the_reasons_add_up_to_the_computed_tokens(prompt_tokens, positions, share, reads_cache):
    hit_tokens = int((prompt_tokens - 1) * share)
    counts = split_computed(MissBounds(prompt_tokens, *positions), LAYOUT, hit_tokens, reads_cache)
    assert counts.total() == prompt_tokens - hit_tokens and counts.keys() <= LABELS.keys() and min(counts.values()) > 0


@pytest.mark.parametrize(
    ("known", "hit_tokens", "reasons"),
    [
        ({}, 0, {"never_seen": 1000}),
        ({"local": 992, "restored": 992, "seen": 1000}, 992, {"below_unit": 8}),
        ({"attention": 512, "seen": 560}, 0, {"no_checkpoint": 560, "never_seen": 440}),
        ({"once": 256, "attention": 512}, 0, {"evicted": 256, "no_checkpoint": 256, "never_seen": 488}),
        ({"local": 128, "restored": 128, "elsewhere": 640}, 128, {"routed_by_load": 512, "never_seen": 360}),
        ({"local": 128, "restored": 640, "elsewhere": 640}, 128, {"evicted": 512, "never_seen": 360}),
    ],
)
def test_each_stretch_gets_the_nearest_reason(known, hit_tokens, reasons):
    assert split_computed(MissBounds(1000, **known), LAYOUT, hit_tokens, reads_cache=True) == reasons


def test_the_memory_of_evictions_is_bounded_and_keeps_the_newest():
    recent = Recent(100)
    for key in range(10_000):
        recent.add([key])
    assert len(recent) <= 100 and all(key in recent for key in range(9950, 10_000))


def test_an_earlier_prompt_is_seen_up_to_where_it_differs_and_not_under_another_salt():
    seen, tokens = SeenPrompts(), list(range(100))
    seen.add(marks_of(tokens, None), ())
    assert seen.tokens(marks_of(tokens, None), 100) == 100
    assert seen.tokens(marks_of([*tokens[:70], 0, 0], None), 72) == 64
    assert seen.tokens(marks_of(tokens, "salt"), 100) == 0


@pytest.mark.parametrize(
    ("cause", "setup", "settings"),
    [
        ("evicted", CacheSetup(0, False, 16, True), ["tier: host"]),
        ("evicted", CacheSetup(1 << 30, False, 16, True), ["host_memory: 2GiB"]),
        ("evicted", CacheSetup(1 << 30, False, 16, True, lacking_bytes=5 << 30), ["host_memory: 6GiB"]),
        (
            "evicted",
            CacheSetup(1 << 30, False, 16, True, disk_bytes=8 << 30, lacking_bytes=3 << 30),
            ["disk_size: 11GiB"],
        ),
        ("below_unit", CacheSetup(0, False, 384, True), ["vllm_flags: --prefix-match-unit 16"]),
        ("below_unit", CacheSetup(0, False, 128, False), ["vllm_flags: --block-size 32"]),
        ("below_unit", CacheSetup(0, False, 16, True), []),
        ("routed_by_load", CacheSetup(0, False, 16, True), ["tier: host"]),
        ("routed_by_load", CacheSetup(1 << 30, False, 16, True), ["peer_restore: true"]),
        ("routed_by_load", CacheSetup(1 << 30, False, 16, True, has_peers=True), [None]),
        ("routed_by_load", CacheSetup(1 << 30, True, 16, True), ["store_size"]),
        ("failed_restore", CacheSetup(1 << 30, False, 16, True, has_peers=True), [None]),
        ("never_seen", CacheSetup(0, False, 16, True), []),
    ],
)
def test_advice_names_a_setting_that_can_still_help(cause, setup, settings):
    assert [each.setting for each in advise({cause: 500, "skipped": 1}, 1000, setup)] == settings
