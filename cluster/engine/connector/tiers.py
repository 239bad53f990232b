"""The connector's scheduler side as a whole, and what it tells the pod."""

import secrets
from collections import Counter, defaultdict
from concurrent.futures import Future
from functools import partial
from itertools import count, groupby
from typing import Any

from msgspec import json, msgpack
from msgspec.structs import replace

from cluster.engine.connector.identity import space_of
from cluster.engine.connector.lookup import Lookup
from cluster.engine.connector.restorer import Restorer
from cluster.engine.connector.saver import Saver
from cluster.engine.connector.usage import CachedTokenLimits
from cluster.engine.connector.weights import UnknownWeights
from cluster.engine.connector.work import Outcome, PinProblem, RankMemory, Work
from cluster.engine.speed import RecentSpeed
from cluster.errors import Unsupported
from cluster.pool.disk import Disk
from cluster.pool.loads import Loads
from cluster.pool.moves import Tier
from cluster.pool.peer_disk import serve_disk
from cluster.pool.peers import Offer, Offered, PeerClient, PeerServer
from cluster.pool.store.backends import open_backend
from cluster.pool.store.names import group_and_key, is_purged, peer_space_of
from cluster.pool.table import TierTable
from cluster.prefix.layout import Layout, partial_hits_by_default, whole_blocks_only
from cluster.protocol.hints import SCHEDULER_HINTS, SchedulerHints
from cluster.protocol.pod_info import PoolInfo
from cluster.protocol.reports import Event, LegProgress, PoolSettings, Report, StoreNews
from cluster.protocol.tenancy import Purges, owner_tag

FURTHER_NODE_S = 60  # for a rank's file to be copied over, which usually takes a second


class Tiers:
    def __init__(self, settings: PoolSettings, vllm_config: Any, manager: Any, layout: Layout) -> None:
        groups = manager.kv_cache_config.kv_cache_groups
        restorable = sum(len(group.engine_groups) for group in layout.groups if group.kind != "draft_window")
        if restorable < len(groups) or layout.replay_tokens:
            raise Unsupported("some of its cache groups cannot be restored from a copy")
        ranks = vllm_config.parallel_config.world_size
        wait_s = FURTHER_NODE_S if vllm_config.parallel_config.nnodes > 1 else 0
        try:
            memories = [RankMemory.read(settings.folder, rank, wait_s) for rank in range(ranks)]
        except FileNotFoundError as error:
            raise Unsupported("not all of its workers have set up host memory") from error
        self.problems: list[str] = []
        self._pin_problem = PinProblem(settings.folder)
        self._host = TierTable(min(memory.slots for memory in memories))
        self._slot_bytes = sum(memory.slot_bytes for memory in memories)

        shared_space = self._identify(settings, vllm_config, groups, layout, memories)
        space = shared_space or secrets.token_hex(16)
        store = settings.store if shared_space else None
        self._server = self._listen(settings, space, layout, memories) if shared_space and settings.peer_host else None
        self._disk = self._open_disk(settings, vllm_config, space, layout) if shared_space else None
        self._tables = {"host": self._host}  # by the medium of their events
        if self._disk:
            self._tables["disk"] = self._disk.table
        if self._disk and self._server:
            self._server.share_disk(self._disk.table, partial(serve_disk, self._disk))
        peers = PeerClient(settings.peer_key) if self._server else None
        partial_hits = partial_hits_by_default(layout) if settings.partial_hits is None else settings.partial_hits
        wire_formats = {memory.transport for memory in memories}
        self.info = PoolInfo(
            space=space if store else None,
            partial_hits=partial_hits,
            host_bytes=settings.host_bytes,
            disk_bytes=settings.disk_bytes if self._disk else 0,
            peer_space=peer_space_of(space, wire_formats) if self._server else None,
            peer_address=self._server.address if self._server else "",
        )

        self._layout = layout if partial_hits else whole_blocks_only(layout)
        self._counts: Counter[str] = Counter()
        self._loads = Loads(self._host, self._disk, self._layout, ranks, bool(store), self._counts)
        self.saver = Saver(self._layout, space, manager, self._host, self._disk, peers, ranks, has_store=bool(store))
        lookup = Lookup(self._layout, space, list(self._tables.values()), open_backend(store) if store else None, ranks)
        self.restorer = Restorer(lookup, self._loads, peers, self._counts)
        self._requests: dict[str, Any] = {}
        self._cached_limits = CachedTokenLimits()
        self._numbers = count()
        self._news = StoreNews()
        self._purges = Purges({})
        self._purged: set[str] = set()  # entries that a tier still holds
        self._speeds: defaultdict[Tier, RecentSpeed] = defaultdict(RecentSpeed)

    def _identify(
        self, settings: PoolSettings, vllm_config: Any, groups: list[Any], layout: Layout, memories: list[RankMemory]
    ) -> str | None:
        """The pod's space, if it has anyone to share with."""
        if not (settings.store or settings.peer_host or settings.disk_folder):
            return None
        try:
            return space_of(vllm_config, groups, layout, settings, [memory.pages for memory in memories])
        except (UnknownWeights, OSError) as reason:
            lost = "does not use the shared store" if settings.store else "shares no cache with other pods"
            if settings.disk_folder:
                lost += " and has no disk cache"
            self.problems.append(f"{lost}, since its weights cannot be identified: {reason}")
            return None

    def _open_disk(self, settings: PoolSettings, vllm_config: Any, space: str, layout: Layout) -> Disk | None:
        parallel = vllm_config.parallel_config
        if not settings.disk_folder:
            return None
        if parallel.nnodes_within_dp > 1:
            self.problems.append("has no disk cache, since its ranks are on several nodes")
            return None
        try:
            return Disk(settings.disk_folder, settings.disk_bytes, self._slot_bytes, space, layout, parallel.world_size)
        except OSError as error:
            self.problems.append(f"has no disk cache, since its folder cannot be used: {error}")
            return None

    def announce(self) -> None:
        """For an index that starts from nothing."""
        if self._disk:
            self._disk.announce()

    def _listen(
        self, settings: PoolSettings, space: str, layout: Layout, memories: list[RankMemory]
    ) -> PeerServer | None:
        fault = next((memory.transport_fault for memory in memories if memory.transport_fault), None)
        if fault is None:
            if rdma_fault := next((memory.rdma_fault for memory in memories if memory.rdma_fault), None):
                self.problems.append(f"reaches other pods over TCP, since RDMA could not be set up: {rdma_fault}")
            addresses = [memory.address for memory in memories]
            groups = len(layout.groups)
            try:
                return PeerServer(
                    settings.peer_host, settings.peer_key, space, groups, self._host, settings.folder, addresses
                )
            except OSError as error:
                fault = str(error)
        self.problems.append(f"shares no host memory with other pods, since its transport did not start: {fault}")
        return None

    @property
    def busy(self) -> bool:
        return self.saver.busy or self._loads.taking_over or bool(self._disk and self._disk.busy)

    def add(self, request: Any) -> None:
        text = (request.trace_headers or {}).get(SCHEDULER_HINTS)
        request.warmpod_scheduler_hints = json.decode(text, type=SchedulerHints) if text else SchedulerHints()
        request.warmpod_owner = owner_tag(request.warmpod_scheduler_hints.tenant)
        self._requests[request.request_id] = request
        if (max_tokens := request.warmpod_scheduler_hints.max_cached_tokens) is not None:
            self._cached_limits.by_request[request.request_id] = max_tokens

    def limit_cached_tokens(self, stats_by_request: dict[str, Any]) -> None:
        self._cached_limits.apply(stats_by_request, unfinished=self._requests)

    def build_work(self, step: Any) -> Work:
        work = Work(next(self._numbers), loads=self._loads.take_unsent())
        self.restorer.end_step()
        self.saver.send(work)
        work.drops = self._host.drops
        self._host.drops = []
        for new in step.scheduled_new_reqs:
            self.saver.note_hit(self._requests[new.req_id], new.num_computed_tokens)
        states = step.kv_connector_block_state.boundary_state_offloads
        for request_id in step.num_scheduled_tokens.keys() | states.keys():
            if request := self._requests.get(request_id):
                computed_tokens = request.num_computed_tokens + step.num_scheduled_tokens.get(request_id, 0)
                self.saver.note_step(request, computed_tokens, states.get(request_id, []))
        return work

    def receive(self, outcome: Outcome | None, failed_requests: set[str]) -> None:
        for request_id in failed_requests & self._requests.keys():
            self.restorer.fail(request_id)
        if outcome is None:
            return
        self.saver.receive(outcome)
        self._loads.receive(outcome.loaded, outcome.released)
        for loaded in outcome.loaded:
            self._news.lost += loaded.lost
        self._news.used += outcome.stored
        for written in outcome.written:
            self._news.used += written.used
            self._counts.update(written.faults)
        for number, written in outcome.on_disk:
            assert self._disk
            self._disk.receive(number, (name.rpartition("-")[0] for name, _ in written.used))
            self._counts.update(written.faults)
        for tier, tokens_per_s in self._loads.speeds:
            self._speeds[tier].add(tokens_per_s)
        self._loads.speeds.clear()

    def end(self, request: Any) -> None:
        self.restorer.forget(request.request_id)
        if self._requests.pop(request.request_id, None):
            self.saver.note_end(request)

    def last_copies(self) -> Offer:
        """What the fleet would lose with this pod."""
        return self._offer(self._host.by_worth(with_spare=False))

    def _offer(self, names: list[str]) -> Offer:
        assert self._server
        source = self._server.source()
        entries = self._host.entries
        return Offer(source, [Offered(name, entries[name].slots, entries[name].used_ns) for name in names])

    def take_over(self, offer: Offer) -> Future[int]:
        return self._loads.take_over(offer)

    def purge(self, purges: Purges) -> None:
        """The entries go with the next report."""
        self._purges = purges
        self._purged = {name for table in self._tables.values() for name in table.entries if is_purged(name, purges)}
        if self._disk:
            self._disk.purge_unclaimed_folders(purges)

    def _discard_purged(self) -> None:
        """Requests that began before the purge still bring some in."""
        tables = self._tables.values()
        arrived = (name for table in tables for action, name in table.changes if action == "store")
        self._purged.update(name for name in arrived if is_purged(name, self._purges))
        self._purged = {name for name in self._purged for table in tables if not table.discard(name)}

    def close(self) -> None:
        if self._server:
            self._server.close()
        if self._disk:
            self._disk.close()

    def has_news(self, was_storing: bool) -> bool:
        changed = any(table.changes for table in self._tables.values())
        news = changed or self._news.used or self._news.lost or any(self._counts.values())
        return bool(news or self.saver.saved_legs or self._purged) or self.busy != was_storing

    def fill(self, report: Report) -> None:
        if self._purges.latest_ms:
            self._discard_purged()
        for medium, table in self._tables.items():
            report.events += self._take_events(table, medium)
        report.counts |= +self._counts
        self._counts.clear()
        if problem := self._pin_problem.read():
            report.problems.append(f"could not pin its host memory. {problem}")
        self._news.superseded = self.saver.superseded if self.info.space else []
        report.store_news = self._news
        self._news = StoreNews()
        self.saver.superseded = []
        report.legs = self._take_legs()
        report.failed_restores = self.restorer.newly_failed
        self.restorer.newly_failed = []
        load = report.load
        load.storing = self.busy
        load.host_bytes = self._host.used_slots * self._slot_bytes
        load.host_tokens_per_s = self._speeds["host"].read()
        load.disk_bytes = self._disk.used_bytes if self._disk else 0
        last_tier = self._disk.table if self._disk else self._host
        load.lacking_bytes = last_tier.shortfall.slots * self._slot_bytes
        load.disk_tokens_per_s = self._speeds["disk"].read()
        load.peer_tokens_per_s = self._speeds["peer"].read()
        load.store_tokens_per_s = self._speeds["store"].read()

    def _take_legs(self) -> list[LegProgress]:
        legs = []
        for request_id, names in self.saver.take_ahead().items():
            offer = replace(self._offer(names), displacing=True, ahead=True)
            legs.append(LegProgress(request_id, msgpack.encode(offer)))
        legs += [LegProgress(request_id, saved=True) for request_id in self.saver.saved_legs]
        self.saver.saved_legs.clear()
        return legs

    def _take_events(self, table: TierTable, medium: str) -> list[Event]:
        changes = [(action, *group_and_key(entry)) for action, entry in table.changes]
        table.changes.clear()
        events = []
        for (action, group), run in groupby(changes, lambda change: change[:2]):
            keys = [key for _, _, key in run]
            events += [Event(action, each, keys, medium) for each in self._layout.groups[group].engine_groups]
        return events
