"""Who holds which key, among the pods of one layout."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, repeat

from msgspec.structs import replace

from cluster.prefix.hit import ALL_PODS, Masks, longest_hits
from cluster.prefix.holdings import DEVICE, HOST, TIERS, Change
from cluster.prefix.layout import Layout, floor_to, whole_blocks_only
from cluster.prefix.recent import Recent

MOST_EVICTED_KEYS = 500_000


@dataclass(slots=True)
class _HostOrStore:
    host: dict[int, int]
    store: Container[int]
    shelf: int

    def get(self, key: int, default: int, /) -> int:
        return ALL_PODS if key ^ self.shelf in self.store else self.host.get(key, default)


@dataclass(slots=True)
class _AnyTier:
    device: dict[int, int]
    behind: Masks
    evicted: Container[int] = ()
    group: int = 0

    def get(self, key: int, default: int, /) -> int:
        return ALL_PODS if key ^ self.group in self.evicted else self.device.get(key, 0) | self.behind.get(key, 0)


@dataclass(slots=True)
class _AnyPod:
    masks: Masks

    def get(self, key: int, default: int, /) -> int:
        return 1 if self.masks.get(key, 0) else 0


class Holders:
    """Maps each key to a bit mask of pods, so that one walk along a prompt serves all of them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.bit_of: dict[str, int] = {}
        self._pod_of: dict[int, str] = {}
        self.everyone = 0
        self.masks: list[list[dict[int, int]]] = [[{} for _ in layout.groups] for _ in TIERS]
        self.evicted = Recent(MOST_EVICTED_KEYS)  # each key XOR its group's index

    def add_pod(self, pod: str) -> None:
        self.bit_of[pod] = next(1 << place for place in count() if 1 << place not in self._pod_of)
        self._pod_of[self.bit_of[pod]] = pod
        self.everyone |= self.bit_of[pod]

    def remove_pod(self, pod: str) -> None:
        bit = self.bit_of[pod]
        for tier in TIERS:
            held = ([key for key, mask in masks.items() if mask & bit] for masks in self.masks[tier])
            self.apply(pod, [Change(group, [], keys, tier) for group, keys in enumerate(held)])
        del self.bit_of[pod], self._pod_of[bit]
        self.everyone ^= bit

    def apply(self, pod: str, changes: Iterable[Change]) -> None:
        bit = self.bit_of[pod]
        for change in changes:
            masks = self.masks[change.tier][change.group]
            # In bulk, and then one by one for the few keys that other pods hold too.
            added = dict.fromkeys(change.added, bit)
            for key in added.keys() & masks.keys():
                added[key] |= masks[key]
            masks.update(added)
            self.evicted.add(map(change.group.__xor__, change.removed) if change.group else change.removed)
            before = list(map(masks.pop, change.removed, repeat(bit)))
            if before.count(bit) < len(before):
                masks.update(
                    (key, mask & ~bit) for key, mask in zip(change.removed, before, strict=True) if mask != bit
                )

    def hits(self, keys: Sequence[int], prompt_tokens: int, pods: Iterable[str] | None = None) -> dict[str, int]:
        """Each pod's hit on its device, in tokens."""
        asked = self.everyone if pods is None else sum(map(self.bit_of.__getitem__, pods))
        return dict(self._by_pod(longest_hits(self.layout, self.masks[DEVICE], keys, prompt_tokens, asked)))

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
        held = self.behind(store, shelves)
        by_start: defaultdict[int, int] = defaultdict(int)
        for pod, hit in local_hits.items():
            by_start[floor_to(hit, layout.block_tokens)] |= self.bit_of[pod]
        return {
            pod: max(hit, local_hits[pod])
            for start, pods in by_start.items()
            for pod, hit in self._by_pod(longest_hits(layout, held, keys, prompt_tokens, pods, start))
        }

    def reach_by_group(
        self, keys: Sequence[int], prompt_tokens: int, pod: str, store: Container[int], shelves: Sequence[int]
    ) -> list[int]:
        """How far one pod's tiers reach for the first group alone, then for the first two, and so on."""
        held = list(map(_AnyTier, self.masks[DEVICE], self.behind(store, shelves)))
        return self._reaches(held, keys, prompt_tokens, self.bit_of[pod], 0)

    def reach_with_no_eviction(
        self, keys: Sequence[int], prompt_tokens: int, start: int, store: Container[int], shelves: Sequence[int]
    ) -> list[int]:
        """The same for one pod that holds all that any does, and all that was evicted of late."""
        tiers = enumerate(zip(self.masks[DEVICE], self.behind(store, shelves), strict=True))
        held = [_AnyPod(_AnyTier(device, behind, self.evicted, group)) for group, (device, behind) in tiers]
        return self._reaches(held, keys, prompt_tokens, 1, floor_to(start, self.layout.block_tokens))

    def anywhere(self, group: int, store: Container[int], shelves: Sequence[int]) -> Masks:
        return _AnyTier(self.masks[DEVICE][group], self.behind(store, shelves)[group])

    def _reaches(self, held: Sequence[Masks], keys: Sequence[int], tokens: int, bit: int, start: int) -> list[int]:
        layouts = (replace(self.layout, groups=self.layout.groups[: last + 1]) for last in range(len(held)))
        return [longest_hits(each, held[: len(each.groups)], keys, tokens, bit, start)[0][0] for each in layouts]

    def behind(self, store: Container[int], shelves: Sequence[int]) -> Sequence[Masks]:
        if not shelves:
            return self.masks[HOST]
        return [_HostOrStore(host, store, shelf) for host, shelf in zip(self.masks[HOST], shelves, strict=True)]

    def _by_pod(self, splits: list[tuple[int, int]]) -> Iterator[tuple[str, int]]:
        return ((pod, hit) for hit, pods in splits for pod in self.pods_in(pods))

    def pods_in(self, mask: int) -> Iterator[str]:
        while mask:
            yield self._pod_of[bit := mask & -mask]
            mask ^= bit
