"""Why a prompt's tokens were computed: one reason for each.

The router says how far each kind of better luck would have reached. The pod, which learns the true hit, splits the
rest of the prompt at those positions.
"""

from collections import Counter
from collections.abc import Iterable

from cluster.prefix.layout import Layout, floor_to
from cluster.protocol.hints import MissBounds

LABELS = {
    "never_seen": "Never seen",
    "no_checkpoint": "Attention cached, but no checkpoint there",
    "below_unit": "Below the match unit",
    "evicted": "Evicted",
    "routed_by_load": "Cached on another pod, but routed by load",
    "skipped": "Reading skipped",
    "failed_restore": "Failed restore",
}
# Two habits of clients that make known text look new. Their tokens are a part of `never_seen`.
CHANGING_SYSTEM, MERGED_REMINDERS = HABITS = "changing_system_prompt", "merged_reminders"


def split_computed(
    bounds: MissBounds, layout: Layout | None, hit_tokens: int, reads_cache: bool, restore_failed: bool = False
) -> Counter[str]:
    """The counts add up to the prompt's tokens less `hit_tokens`."""
    last = bounds.prompt_tokens - 1  # never part of a hit
    if not reads_cache:
        return _split(hit_tokens, bounds.prompt_tokens, [("skipped", bounds.prompt_tokens)])
    block, match = (layout.block_tokens, layout.match_tokens) if layout else (1, 1)
    seen = min(bounds.seen, last)
    reaches = [
        ("evicted", bounds.local),  # between the prediction and the request's turn
        ("failed_restore" if restore_failed else "evicted", bounds.restored),
        ("routed_by_load", bounds.elsewhere),
        ("evicted", bounds.once),
        ("no_checkpoint", bounds.attention),
        ("evicted", floor_to(seen, block)),  # longer ago than the router remembers evictions
        ("no_checkpoint", floor_to(seen, match)),
        ("below_unit", bounds.seen),
        ("never_seen", bounds.prompt_tokens),
    ]
    return _split(hit_tokens, bounds.prompt_tokens, reaches)


def habit_tokens(bounds: MissBounds, computed: Counter[str]) -> int:
    return max(computed["never_seen"] - (bounds.prompt_tokens - bounds.habit_end), 0) if bounds.habit else 0


def _split(start: int, end: int, reaches: Iterable[tuple[str, int]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for reason, reach in reaches:
        if (reach := min(reach, end)) > start:
            counts[reason] += reach - start
            start = reach
    return counts
