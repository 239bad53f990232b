"""Who holds which key, among the pods of one layout."""

from collections.abc import Iterable, Sequence
from itertools import count

from cluster.prefix.hit import longest_hits
from cluster.prefix.holdings import Change
from cluster.prefix.layout import Layout


class Holders:
    """Maps each key to a bit mask of pods, so that one walk along a prompt serves all of them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.bit_of: dict[str, int] = {}
        self._masks: list[dict[int, int]] = [{} for _ in layout.groups]

    def add_pod(self, pod: str) -> None:
        taken = sum(self.bit_of.values())
        self.bit_of[pod] = next(1 << place for place in count() if not taken >> place & 1)

    def remove_pod(self, pod: str) -> None:
        bit = self.bit_of[pod]
        held = ([key for key, mask in masks.items() if mask & bit] for masks in self._masks)
        self.apply(pod, [Change(group, [], keys) for group, keys in enumerate(held)])
        del self.bit_of[pod]

    def apply(self, pod: str, changes: Iterable[Change]) -> None:
        bit = self.bit_of[pod]
        for change in changes:
            masks = self._masks[change.group]
            for key in change.added:
                masks[key] = masks[key] | bit if key in masks else bit
            for key in change.removed:
                if others := masks.pop(key, 0) & ~bit:
                    masks[key] = others

    def hits(self, keys: Sequence[int], prompt_tokens: int) -> dict[str, int]:
        """Each pod's hit, in tokens."""
        splits = longest_hits(self.layout, self._masks, keys, prompt_tokens, sum(self.bit_of.values()))
        return {pod: hit for hit, pods in splits for pod, bit in self.bit_of.items() if pods & bit}
