"""A model of what stands behind one pod's device: its memory and disk, its peers', a store, and the links to them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from cluster.prefix.hit import Masks
from cluster.prefix.holders import Holders
from cluster.sim.model.link import Link
from cluster.sim.model.shared_store import NAMESPACES, Store
from cluster.sim.model.tier import Entry, Path, Tier
from cluster.sim.setup import Setup


class PodMemory:
    def __init__(
        self,
        setup: Setup,
        holders: Holders,
        host: Tier,
        disk: Tier | None,
        store: Store | None,
        peers: Mapping[str, "PodMemory"],
    ) -> None:
        self.host = host
        self.disk = disk
        self.drive = Link(setup.disk_pages_per_s)
        if disk:
            host.sibling = disk
            disk.sibling = host
        self.inward = Link(setup.link_pages_per_s)
        self.outward = Link(setup.link_pages_per_s)
        self._bus = Link(setup.bus_pages_per_s)
        self._holders = holders
        self._store = store
        self._peers = peers
        self._entry_pages = setup.entry_pages

    def held(self, sources: Iterable[str]) -> Sequence[Masks]:
        peers = self._holders.mask_of(sources)
        if self._store:
            return self._holders.behind(self._store, NAMESPACES[: len(self._holders.layout.groups)], peers)
        return self._holders.behind((), (), peers)

    def restore(self, entries: Iterable[Entry], sources: Sequence[str], now_s: float) -> float:
        """Returns the time at which it ends. Its stages overlap, so the slowest decides."""
        pages: Counter[Link] = Counter()
        for entry in entries:
            for link in self._route(entry, sources):
                pages[link] += self._entry_pages[entry[0]]
        return max(link.carry(count, now_s) for link, count in pages.items())

    def read_ahead(self, entries: Iterable[Entry], source: str, now_s: float) -> float:
        """Returns the time at which those that its host memory lacks have come from that pod."""
        pages = sum(self._entry_pages[entry[0]] for entry in entries if entry not in self.host)
        return max(self._peers[source].outward.carry(pages, now_s), self.inward.carry(pages, now_s))

    def save(self, path: Path, now_s: float) -> None:
        self.host.save(path)
        if self.disk:
            self.drive.carry(self.disk.save(path), now_s)
        if self._store:
            self._store.write(path, self.outward, now_s)

    def mark_spare(self, entries: Sequence[Entry]) -> None:
        self.host.mark_spare(entries)
        if self.disk:
            self.disk.mark_spare(entries)

    def tell_holders(self, holders: Iterable[str], path: Iterable[Entry], superseded: Iterable[Entry]) -> None:
        """Their copies of the spent checkpoints are spare, and those of what this pod now has of the path."""
        spare = [*superseded, *(entry for entry in path if entry in self.host)]
        for pod in holders:
            self._peers[pod].mark_spare(spare)

    def _route(self, entry: Entry, sources: Sequence[str]) -> tuple[Link, ...]:
        if entry in self.host:
            return (self._bus,)
        if self.disk and entry in self.disk:
            return self.drive, self._bus
        for peer in map(self._peers.__getitem__, sources):
            if entry in peer.host:
                return peer.outward, self.inward, self._bus
            if peer.disk and entry in peer.disk:
                return peer.drive, peer.outward, self.inward, self._bus
        assert self._store
        return self._store.link, self.inward, self._bus
