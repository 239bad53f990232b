"""Who holds which key, among the pods of one layout."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from cluster.prefix.hit import ALL_PODS, Masks, longest_hits
from cluster.prefix.holdings import DEVICE, HOST, TIERS, Change
from cluster.prefix.layout import Layout, floor_to, whole_blocks_only


@dataclass(slots=True)
class _HostOrStore:
    host: dict[int, int]
    store: Container[int]
    shelf: int

    def get(self, key: int, default: int, /) -> int:
        return ALL_PODS if key ^ self.shelf in self.store else self.host.get(key, default)


class Holders:
    """Maps each key to a bit mask of pods, so that one walk along a prompt serves all of them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.bit_of: dict[str, int] = {}
        self.masks: list[list[dict[int, int]]] = [[{} for _ in layout.groups] for _ in TIERS]

    def add_pod(self, pod: str) -> None:
        taken = sum(self.bit_of.values())
        self.bit_of[pod] = next(1 << place for place in count() if not taken >> place & 1)

    def remove_pod(self, pod: str) -> None:
        bit = self.bit_of[pod]
        for tier in TIERS:
            held = ([key for key, mask in masks.items() if mask & bit] for masks in self.masks[tier])
            self.apply(pod, [Change(group, [], keys, tier) for group, keys in enumerate(held)])
        del self.bit_of[pod]

    def apply(self, pod: str, changes: Iterable[Change]) -> None:
        bit = self.bit_of[pod]
        for change in changes:
            masks = self.masks[change.tier][change.group]
            for key in change.added:
                masks[key] = masks[key] | bit if key in masks else bit
            for key in change.removed:
                if others := masks.pop(key, 0) & ~bit:
                    masks[key] = others

    def hits(self, keys: Sequence[int], prompt_tokens: int) -> dict[str, int]:
        """Each pod's hit on its device, in tokens."""
        everyone = sum(self.bit_of.values())
        return dict(self._by_pod(longest_hits(self.layout, self.masks[DEVICE], keys, prompt_tokens, everyone)))

    def restored_hits(
        self,
        keys: Sequence[int],
        prompt_tokens: int,
        local_hits: Mapping[str, int],
        partial_hits: bool,
        store: Container[int] = (),
        shelves: Sequence[int] = (),
    ) -> dict[str, int]:
        """The hits of the pods in `local_hits`, extended from host memory and, given its `shelves`, from the store.

        vLLM extends a local hit from its last block edge, and keeps the local one unless the restore goes further.
        """
        layout = self.layout if partial_hits else whole_blocks_only(self.layout)
        held: Sequence[Masks] = self.masks[HOST]
        if shelves:
            held = [_HostOrStore(host, store, shelf) for host, shelf in zip(self.masks[HOST], shelves, strict=True)]
        by_start: defaultdict[int, int] = defaultdict(int)
        for pod, hit in local_hits.items():
            by_start[floor_to(hit, layout.block_tokens)] |= self.bit_of[pod]
        return {
            pod: max(hit, local_hits[pod])
            for start, pods in by_start.items()
            for pod, hit in self._by_pod(longest_hits(layout, held, keys, prompt_tokens, pods, start))
        }

    def _by_pod(self, splits: list[tuple[int, int]]) -> Iterator[tuple[str, int]]:
        return ((pod, hit) for hit, pods in splits for pod, bit in self.bit_of.items() if pods & bit)
