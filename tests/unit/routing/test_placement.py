import pytest

from cluster.prefix.layout import CacheGroup, Layout, Scheme
from cluster.routing.placement import (
    BRANCH,
    CERTAIN,
    MAX_STRIDES,
    Anchor,
    SupersededCheckpoints,
    place,
    place_in_new_text,
)

FULL, MAMBA = CacheGroup("full", 512, (0,)), CacheGroup("mamba", 512, (1, 2, 3))
HYBRID = Layout(Scheme(16, b""), (FULL, MAMBA), 512, 16)


@pytest.mark.parametrize(
    ("hit", "anchors", "full", "placed"),
    [
        (0, [Anchor(2100, BRANCH)], True, [2096]),
        (1800, [Anchor(2100, BRANCH)], False, [2096]),
        (1800, [Anchor(2100, BRANCH)], True, []),  # not worth its pages
        (2000, [Anchor(2100, BRANCH)], False, []),  # nor its step
        (0, [Anchor(2100, BRANCH), Anchor(2200, BRANCH)], True, [2096]),
        (0, [Anchor(4700, BRANCH), Anchor(5000, BRANCH)], True, []),  # vLLM's own are near
        (3000, [Anchor(1000, BRANCH), Anchor(2100, CERTAIN)], True, [2096]),  # kept fresh
    ],
)
def test_a_checkpoint_is_placed_only_where_it_is_worth_it(hit, anchors, full, placed):
    assert place(HYBRID, 5000, hit, anchors, 100, full) == placed


def test_a_spare_checkpoint_guards_a_prompts_last_words_only_while_memory_is_free():
    assert [place(HYBRID, 4620, 0, [], 100, full) for full in (False, True)] == [[4096], []]


@pytest.mark.parametrize(
    ("tokens", "hit", "placed", "added"),
    [
        (20_400, 0, [], [7168, 14336]),
        (20_400, 0, [2096], [9216, 16384]),
        (20_400, 14_000, [2096], []),
        (20_000, 0, [], [7168, 14336, 19456]),  # vLLM's own sit in the last 32 tokens
        (20_000, 0, [19456], [7168, 14336]),
        (20_000, 18_000, [], []),
        (7_900, 0, [], []),  # vLLM's own are near the first stride's end
    ],
)
def test_a_long_new_text_gets_checkpoints_along_it_and_before_its_question(tokens, hit, placed, added):
    assert place_in_new_text(HYBRID, tokens, hit, placed) == sorted(placed + added)


def test_checkpoints_along_a_text_are_few_and_only_where_they_are_needed_and_small():
    assert len(place_in_new_text(HYBRID, 1_000_400, 0, [])) == MAX_STRIDES
    wide_window = CacheGroup("window", 512, (1, 2, 3), span_tokens=4096)
    for groups in ((FULL,), (FULL, wide_window)):
        assert place_in_new_text(Layout(Scheme(512, b""), groups, 512, 512), 20_000, 0, []) == []


def test_attention_alone_needs_none():
    assert place(Layout(Scheme(512, b""), (FULL,), 512, 512), 5000, 0, [Anchor(2100, CERTAIN)], 0, False) == []


def test_a_conversations_old_checkpoints_are_superseded_and_shared_ones_are_not():
    superseded, keys = SupersededCheckpoints(), list(range(1, 300))
    held = {position // 16 for position in (800, 1600, 2400, 3200)}.intersection
    superseded.note(HYBRID, keys, 0, [800])
    for hit in (1600, 1600, 2400):
        superseded.note(HYBRID, keys, hit, [])
    assert superseded.find(HYBRID, keys, 3200, [], held) == [2400]
    assert superseded.find(HYBRID, keys, 3200, [2400], held) == []
