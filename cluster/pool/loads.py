"""The scheduler's side of loads: where each entry is read, the slots that it gets, and what follows the ranks' answers.

An entry from elsewhere is read straight into the slots that then keep it, so it needs no save afterwards.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count

from cluster.pool.disk import Disk
from cluster.pool.moves import Copy, Load, Loaded, Tier
from cluster.pool.peers import Found, Offer
from cluster.pool.store.names import group_and_key
from cluster.pool.table import TierTable
from cluster.prefix.layout import Layout

MEASURED_FROM_TOKENS = 512  # a shorter restore mostly measures overhead


@dataclass
class _RunningLoad:
    load: Load
    ended: Callable[[bool], None] | None = None
    counter: str = ""  # of `Counters`, for the bytes of an offer
    answers: list[Loaded] = field(default_factory=list)  # from each rank
    releases: int = 0
    is_batch: bool = False

    @property
    def succeeded(self) -> bool:
        return all(answer.succeeded for answer in self.answers)


class Loads:
    def __init__(
        self, host: TierTable, disk: Disk | None, layout: Layout, ranks: int, has_store: bool, counts: Counter[str]
    ) -> None:
        self.speeds: list[tuple[Tier, float]] = []  # of the restores that have ended, in tokens a second
        self._host = host
        self._disk = disk
        self._layout = layout
        self._ranks = ranks
        self._has_store = has_store
        self._counts = counts
        self._numbers = count()
        self._unsent: list[Load] = []
        self._flights: dict[int, _RunningLoad] = {}
        self._taking_over = 0

    @property
    def taking_over(self) -> bool:
        return self._taking_over > 0

    def take_unsent(self) -> list[Load]:
        loads = self._unsent
        self._unsent = []
        return loads

    def restore(
        self, request_id: str, tokens: int, copies: list[Copy] | None, peers: list[Found], is_batch: bool
    ) -> None:
        """An entry comes from the first that has it: host memory, the disk, a peer's memory or disk, the store."""
        load = Load(next(self._numbers), request_id, tokens, possible=copies is not None)
        elsewhere = []
        for copy in copies or ():
            if slots := self._host.pin(copy.entry):
                copy.slots = slots
                load.from_host.append(copy)
            else:
                elsewhere.append(copy)
        self._give_slots(elsewhere)
        if self._disk:
            load.disk_folder = str(self._disk.folder)
            load.from_disk = [copy for copy in elsewhere if self._disk.table.pin(copy.entry)]
            elsewhere = [copy for copy in elsewhere if copy.entry not in self._disk.table.entries]
        for peer in peers:
            for copy in elsewhere:
                copy.peer_slots = peer.slots.get(copy.entry, ())
            if there := [copy for copy in elsewhere if copy.peer_slots]:
                load.from_peers.append((peer.source, there))
                elsewhere = [copy for copy in elsewhere if not copy.peer_slots]
        for peer in peers:
            if there := [copy for copy in elsewhere if copy.entry in peer.on_disk]:
                load.from_peer_disks.append((peer.source, there))
                elsewhere = [copy for copy in elsewhere if copy.entry not in peer.on_disk]
        load.from_store = elsewhere
        if elsewhere and not self._has_store:  # evicted from this pod since the look-up
            load.possible = False
        self._send(_RunningLoad(load, is_batch=is_batch))

    def take_over(self, offer: Offer) -> Future[int]:
        """Gives how many of the offer's entries, from the first, this pod then holds."""
        host = self._host
        held = [each for each in offer.entries if each.entry in host.entries]
        if offer.ahead:
            host.use(each.entry for each in held)
        else:
            for each in held:
                host.keep_as_last_copy(each.entry, each.used_ns)
        lacking = [each for each in offer.entries if each.entry not in host.entries and each.entry not in host.arriving]
        ages = [each.used_ns if offer.displacing else 0 for each in lacking]
        room = host.allocate([len(each.slots) for each in lacking], ages)
        copies = [
            Copy(each.entry, self._layout.groups[group_and_key(each.entry)[0]].engine_groups, (), slots, each.slots)
            for each, slots in zip(lacking, room, strict=False)
        ]
        fitting = offer.entries.index(lacking[len(room)]) if len(room) < len(lacking) else len(offer.entries)
        taken: Future[int] = Future()

        def end(succeeded: bool) -> None:
            self._taking_over -= 1
            if succeeded and not offer.ahead:
                for each in lacking[: len(room)]:
                    host.inherit(each.entry, each.used_ns)
            taken.set_result(fitting if succeeded else 0)

        self._taking_over += 1
        if copies:
            host.arriving.update(copy.entry for copy in copies)
            load = Load(next(self._numbers), from_peers=[(offer.source, copies)])
            self._send(_RunningLoad(load, end, "read_ahead_bytes" if offer.ahead else "taken_over_bytes"))
        else:
            end(succeeded=True)
        return taken

    def receive(self, answers: list[Loaded], released: list[int]) -> None:
        for answer in answers:
            self._counts.update(answer.faults)
            flight = self._flights[answer.number]
            flight.answers.append(answer)
            if len(flight.answers) == self._ranks:
                self._land(flight)
        for number in released:
            flight = self._flights[number]
            flight.releases += 1
            if flight.releases == self._ranks:
                del self._flights[number]
                if not flight.succeeded:
                    for copy in flight.load.kept:
                        self._host.free(copy.slots)

    def _give_slots(self, copies: list[Copy]) -> None:
        """Some get none: those that there is no room for, and those that another load or a save is bringing."""
        new = [copy for copy in copies if copy.entry not in self._host.arriving]
        room = self._host.allocate([len(copy.groups) for copy in new])
        for copy, slots in zip(new, room, strict=False):
            copy.slots = slots
            self._host.arriving.add(copy.entry)

    def _send(self, flight: _RunningLoad) -> None:
        self._flights[flight.load.number] = flight
        self._unsent.append(flight.load)

    def _land(self, flight: _RunningLoad) -> None:
        load = flight.load
        succeeded = flight.succeeded
        for copy in reversed(load.kept):  # a prompt's end leaves before its start
            if succeeded:
                self._host.add(copy.entry, copy.slots, flight.is_batch)
            else:
                self._host.abandon(copy.entry)
        for copy in reversed(load.from_host):
            self._host.unpin(copy.entry)
        if self._disk:
            for copy in reversed(load.from_disk):
                self._disk.table.unpin(copy.entry)
                if any(answer.disk_failed for answer in flight.answers):  # the recompute writes them anew
                    self._disk.table.discard(copy.entry)
        if succeeded:
            self._count(flight)
        if flight.ended:
            flight.ended(succeeded)

    def _count(self, flight: _RunningLoad) -> None:
        load = flight.load
        answers = flight.answers
        peer_bytes = sum(answer.peer_bytes for answer in answers)
        if flight.counter:
            self._counts[flight.counter] += peer_bytes
        elif peer_bytes:
            self._counts.update(peer_restores=1, peer_restored_bytes=peer_bytes)
        if load.tokens >= MEASURED_FROM_TOKENS:
            self.speeds.append((load.tier, load.tokens / max(answer.seconds for answer in answers)))
