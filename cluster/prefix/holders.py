"""Who holds which key, among the pods of one layout."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random

from msgspec.structs import replace

from cluster.prefix.hit import ALL_PODS, Masks, longest_hits
from cluster.prefix.holdings import DEVICE, HOST, TIERS, Change
from cluster.prefix.key_log import STEP_KEYS, KeyLog, Steps, in_steps
from cluster.prefix.layout import Layout, floor_to, whole_blocks_only
from cluster.prefix.recent import Recent
from cluster.prefix.tables import Table, WholeTable

MAX_EVICTED_KEYS = 500_000
FEW_PODS = 32


def draw_pod(pods: int, rng: Random) -> int:
    """The bit of one of the pods in a mask, each as likely as any other."""
    while pods.bit_count() > FEW_PODS:  # among many, a random place soon has one
        if bit := pods & (1 << rng.randrange(pods.bit_length())):
            return bit
    for _ in range(rng.randrange(pods.bit_count())):
        pods &= pods - 1  # clears the lowest bit
    return pods & -pods


@dataclass(slots=True)
class _HostOrPeers:
    host: Table
    peers: int

    def get(self, key: int, default: int, /) -> int:
        holding = self.host.get(key, default)
        return ALL_PODS if holding & self.peers else holding


@dataclass(slots=True)
class _HostOrStore:
    host: Masks
    store: Container[int]
    namespace: int

    def get(self, key: int, default: int, /) -> int:
        return ALL_PODS if key ^ self.namespace in self.store else self.host.get(key, default)


@dataclass(slots=True)
class _AnyTier:
    device: Table
    behind: Masks

    def get(self, key: int, default: int, /) -> int:
        return self.device.get(key, 0) | self.behind.get(key, 0)


@dataclass(slots=True)
class _HeldOrEvicted:
    """The whole fleet as one pod that never evicts."""

    device: Table
    behind: Masks
    evicted: Container[int]
    group: int

    def get(self, key: int, default: int, /) -> int:
        return int(key in self.device or self.behind.get(key, 0) != 0 or key ^ self.group in self.evicted)


@dataclass(slots=True)
class _HeldByAny:
    masks: Table
    pods: int

    def __contains__(self, key: object) -> bool:
        return isinstance(key, int) and bool(self.masks.get(key, 0) & self.pods)


class Holders:
    """Maps each key to a bit mask of pods, so that one walk along a prompt serves all of them.

    A pod whose keys are half changed is hidden: its bit may be in `masks`, but not in `bit_of`, `pod_of` or `everyone`.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.bit_of: dict[str, int] = {}
        self.pod_of: dict[int, str] = {}
        self.everyone = 0
        self.members: dict[str, int] = {}  # like `bit_of`, with the hidden pods
        self.version = 0  # grows whenever a pod is shown or hidden
        self.masks: list[list[Table]] = [[WholeTable() for _ in layout.groups] for _ in TIERS]
        self.evicted = Recent(MAX_EVICTED_KEYS)  # each key XOR its group's index
        # By bit, then by tier and group. A removed pod's bit stays here, and so taken, until its keys are cleared.
        self._logs: dict[int, dict[tuple[int, int], KeyLog]] = {}

    def add_pod(self, pod: str) -> None:
        bit = self.members[pod] = next(1 << place for place in count() if 1 << place not in self._logs)
        self._logs[bit] = {(tier, group): KeyLog() for tier in TIERS for group in range(len(self.layout.groups))}
        self._show(pod)

    def remove_pod(self, pod: str) -> Steps[None]:
        """The pod is gone at once. The steps that it returns clear its keys, and free its bit."""
        self._hide(pod)
        return self._clear(self.members.pop(pod))

    def mask_of(self, pods: Iterable[str]) -> int:
        """Pods that are not here count for nothing."""
        return sum(self.bit_of.get(pod, 0) for pod in set(pods))

    def apply(self, pod: str, changes: Iterable[Change]) -> None:
        bit = self.members[pod]
        for change in changes:
            log = self._logs[bit][change.tier, change.group]
            if change.added:
                log.add(change.added)
                self._add_keys(bit, change.tier, change.group, change.added)
            if change.removed:
                log.remove(change.removed)
                self._remove_keys(bit, change.tier, change.group, change.removed)

    def apply_in_steps(self, pod: str, changes: list[Change]) -> Steps[None]:
        """Empties `changes` as it goes, since even freeing millions of keys at once is slow."""
        if sum(len(change.added) + len(change.removed) for change in changes) <= STEP_KEYS:
            self.apply(pod, changes)
            changes.clear()
            return
        self._hide(pod)
        changes.reverse()
        while changes:
            self.apply(pod, [changes.pop()])
            yield
        self._show(pod)

    def load(self, pod: str, snapshot: list[Change]) -> Steps[None]:
        """Makes the pod hold the snapshot's keys and no others. It keeps its old ones while the two are compared."""
        if pod in self.members:
            changes = yield from self._changes_to(pod, snapshot)
            yield from self.apply_in_steps(pod, changes)
            return
        self.add_pod(pod)
        yield from self.apply_in_steps(pod, snapshot)
        for log in self._logs[self.members[pod]].values():
            log.mark_compact()

    def compactions(self, pod: str) -> list[Steps[None]]:
        """The work that is due on the pod's logs. Do it in order, and before the steps of a later `remove_pod`."""
        overgrown = [log for log in self._logs[self.members[pod]].values() if log.overgrown]
        for log in overgrown:
            log.mark_compact()  # so that it is asked for only once
        return [log.compact() for log in overgrown]

    def held_keys(self, tier: int, group: int) -> Container[int]:
        """The keys that any pod holds, leaving out the hidden pods."""
        masks = self.masks[tier][group]
        if len(self._logs) == len(self.bit_of):
            return masks
        return _HeldByAny(masks, self.everyone)

    def _show(self, pod: str) -> None:
        bit = self.bit_of[pod] = self.members[pod]
        self.pod_of[bit] = pod
        self.everyone |= bit
        self.version += 1

    def _hide(self, pod: str) -> None:
        if bit := self.bit_of.pop(pod, 0):
            del self.pod_of[bit]
            self.everyone ^= bit
            self.version += 1

    def _add_keys(self, bit: int, tier: int, group: int, keys: list[int]) -> None:
        masks = self.masks[tier][group] = self.masks[tier][group].with_room(len(keys))
        # In bulk, and then one by one for the few keys that other pods hold too.
        before = masks.setdefault_each(keys, bit)
        if before.count(bit) < len(before):
            masks.update((key, mask | bit) for key, mask in zip(keys, before, strict=True) if mask != bit)

    def _remove_keys(self, bit: int, tier: int, group: int, keys: list[int]) -> None:
        masks = self.masks[tier][group]
        # This runs for every evicted block of the fleet, so `map` leaves the loop to C.
        self.evicted.add(map(group.__xor__, keys) if group else keys)
        before = masks.pop_each(keys, bit)
        if before.count(bit) < len(before):
            masks.update((key, mask & ~bit) for key, mask in zip(keys, before, strict=True) if mask != bit)

    def _clear(self, bit: int) -> Steps[None]:
        for (tier, group), log in self._logs[bit].items():
            for keys in in_steps((yield from log.held())):
                self._remove_keys(bit, tier, group, keys)
                yield
        del self._logs[bit]

    def _changes_to(self, pod: str, snapshot: list[Change]) -> Steps[list[Change]]:
        logs = self._logs[self.members[pod]]
        changes = []
        wanted = {place: KeyLog() for place in logs}
        while snapshot:
            change = snapshot.pop()
            wanted[change.tier, change.group].add(change.added)
            yield
        for (tier, group), log in logs.items():
            for added, removed in (yield from log.compare(wanted[tier, group])):
                changes.append(Change(group, added, removed, tier))
        return changes

    def hits(self, keys: Sequence[int], prompt_tokens: int, pods: Iterable[str] | None = None) -> dict[str, int]:
        """Each pod's hit on its device, in tokens."""
        asked = self.everyone if pods is None else sum(map(self.bit_of.__getitem__, pods))
        splits = longest_hits(self.layout, self.masks[DEVICE], keys, prompt_tokens, asked)
        return {pod: hit for hit, reached in splits for pod in self.pods_in(reached)}

    def restored_hits(
        self,
        keys: Sequence[int],
        prompt_tokens: int,
        local_hits: Mapping[str, int],
        partial_hits: bool,
        store: Container[int] = (),
        namespaces: Sequence[int] = (),
        peers: int = 0,
    ) -> dict[str, int]:
        """The hits of the pods in `local_hits`, extended from all that is `behind` their devices.

        vLLM extends a local hit from its last block edge, and keeps the local one unless the restore goes further.
        """
        layout = self.layout if partial_hits else whole_blocks_only(self.layout)
        held = self.behind(store, namespaces, peers)
        by_start: defaultdict[int, int] = defaultdict(int)
        for pod, hit in local_hits.items():
            by_start[floor_to(hit, layout.block_tokens)] |= self.bit_of[pod]
        hits = dict(local_hits)
        for start, pods in by_start.items():
            for hit, reached in longest_hits(layout, held, keys, prompt_tokens, pods, start):
                if hit > start:
                    hits |= {pod: max(hit, hits[pod]) for pod in self.pods_in(reached)}
        return hits

    def reach_by_group(
        self,
        keys: Sequence[int],
        prompt_tokens: int,
        pod: str,
        store: Container[int],
        namespaces: Sequence[int],
        peers: int = 0,
    ) -> list[int]:
        """How far one pod's tiers reach for the first group alone, then for the first two, and so on."""
        held = list(map(_AnyTier, self.masks[DEVICE], self.behind(store, namespaces, peers)))
        bit = self.bit_of[pod]
        return [self._reach(held[: last + 1], keys, prompt_tokens, bit, 0) for last in range(len(held))]

    def reach_with_no_eviction(
        self, keys: Sequence[int], prompt_tokens: int, hit_tokens: int, store: Container[int], namespaces: Sequence[int]
    ) -> tuple[int, int]:
        """How far the first group would reach, and all groups, on a pod that held all that any has held of late."""
        tiers = enumerate(zip(self.masks[DEVICE], self.behind(store, namespaces), strict=True))
        held = [_HeldOrEvicted(device, behind, self.evicted, group) for group, (device, behind) in tiers]
        start = floor_to(hit_tokens, self.layout.block_tokens)
        first_reach = self._reach(held[:1], keys, prompt_tokens, 1, start)
        if first_reach <= hit_tokens or len(held) == 1:
            return first_reach, first_reach
        return first_reach, self._reach(held, keys, prompt_tokens, 1, start)

    def held_among(self, keys: Sequence[int], group: int, store: Container[int], namespaces: Sequence[int]) -> set[int]:
        """The keys that any pod holds in any tier, or the store does."""
        held = self.masks[DEVICE][group].present(keys) | self.masks[HOST][group].present(keys)
        if namespaces:
            held.update(key for key in keys if key ^ namespaces[group] in store)
        return held

    def _reach(self, held: Sequence[Masks], keys: Sequence[int], tokens: int, bit: int, start: int) -> int:
        """One pod's hit, counting only the first groups: as many as `held` has."""
        layout = replace(self.layout, groups=self.layout.groups[: len(held)])
        [(hit_tokens, _)] = longest_hits(layout, held, keys, tokens, bit, start)
        return hit_tokens

    def behind(self, store: Container[int], namespaces: Sequence[int], peers: int = 0) -> Sequence[Masks]:
        """Each pod's own host memory, that of the mask `peers` and, given its `namespaces`, the store."""
        held: Sequence[Masks] = self.masks[HOST]
        if peers:
            held = [_HostOrPeers(host, peers) for host in self.masks[HOST]]
        if namespaces:
            held = [_HostOrStore(host, store, namespace) for host, namespace in zip(held, namespaces, strict=True)]
        return held

    def pods_in(self, mask: int) -> Iterator[str]:
        while mask:
            yield self.pod_of[bit := mask & -mask]
            mask ^= bit
