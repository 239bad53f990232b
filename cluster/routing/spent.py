"""The checkpoints that a conversation has left behind. A pod lets them go first."""

from collections.abc import Collection, Sequence
from itertools import islice

from cluster.prefix.hit import Masks
from cluster.prefix.layout import Layout
from cluster.prefix.recent import Recent

MOST_KEYS = 100_000
MOST_SPENT, SEARCHED_UNITS = 3, 1024


class Spent:
    """A checkpoint is shared if it was placed, or if two prompts have resumed from it. Any other serves one turn."""

    def __init__(self) -> None:
        self._resumed, self._shared = Recent(MOST_KEYS), Recent(MOST_KEYS)

    def find(
        self, layout: Layout, keys: Sequence[int], hit_tokens: int, kept: Collection[int], held: Masks
    ) -> list[int]:
        """The last few below the hit. The hit's own stays, for a prompt whose last message is edited."""
        unit, match = layout.scheme.unit_tokens, layout.match_tokens
        if not 0 < hit_tokens <= len(keys) * unit or keys[hit_tokens // unit - 1] in self._shared:
            return []
        below = range(hit_tokens - match, 0, -match)[:SEARCHED_UNITS]
        found = (
            at
            for at in below
            if held.get(key := keys[at // unit - 1], 0) and key not in self._shared and at not in kept
        )
        return list(islice(found, MOST_SPENT))

    def note(self, layout: Layout, keys: Sequence[int], hit_tokens: int, kept: Collection[int]) -> None:
        unit = layout.scheme.unit_tokens
        self._shared.add(keys[at // unit - 1] for at in kept if at != hit_tokens and at <= len(keys) * unit)
        if 0 < hit_tokens <= len(keys) * unit:
            key = keys[hit_tokens // unit - 1]
            (self._shared if key in self._resumed else self._resumed).add([key])
