"""The body of `GET /warmpod/status`. It is read from Redis, so that every router gives the same answer."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import to_builtins
from redis import RedisError

from cluster import __version__
from cluster.admin.figures import advice_for, figures, service_rows, usage_by_tenant
from cluster.admin.mixed_weights import mixed_weights
from cluster.admin.pin_status import pin_problems, pin_rows
from cluster.admin.shortages import Shortage, pods_are_changing, routers_are_changing, routers_bottleneck
from cluster.admin.warming import Warmer
from cluster.config.settings import Config
from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.event_log import ClusterEvent, read_events
from cluster.index.history import decode_all
from cluster.index.mirror import MirroredPod
from cluster.index.schema import REDIS_AWAY, TOTALS, USAGE, EvictorState, Failure, Names, Progress, RouterState
from cluster.index.totals import Totals
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.ranks import count_whole, whole_id
from cluster.router.live_fleet import LiveFleet
from cluster.router.pod_counts import PodCounts
from cluster.router.router_lease import RouterLease

T = TypeVar("T")
SAMPLED_AFTER_END_S = 600  # of a pod


@dataclass
class _Reading:
    error: str | None  # why Redis is away
    routers: dict[str, RouterState] = field(default_factory=dict)
    starting: dict[str, PodInfo] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    evictors: dict[str, EvictorState] = field(default_factory=dict)
    store_inbox_items: int = 0
    events: list[ClusterEvent] = field(default_factory=list)


class Status:
    def __init__(
        self,
        config: Config,
        redis: leases.Client,
        names: Names,
        fleet: LiveFleet,
        lease: RouterLease,
        counts: PodCounts,
        warmer: Warmer,
    ) -> None:
        self.is_current = False  # the last reading reached Redis
        self._counts = counts
        self._warmer = warmer
        self._usage = lease.journal.usage
        self._config = config
        self._redis = redis
        self._names = names
        self._fleet = fleet
        self._lease = lease
        self.totals = Totals(redis, names)
        self._store_totals = Totals(redis, names.of_store)
        self._was_ready = False

    async def read(self) -> dict[str, Any]:
        fleet = self._fleet
        reading = await self._read_index()
        await self._usage.read_totals()  # after the routers have said whether they have any left to save
        routers = reading.routers.values()
        # The mirror may not have polled since a pod's death.
        dead = {pod.info.id for failure in reading.failures.values() for pod in fleet.mirror.find(failure.pod)}
        live = {pod_id: pod for pod_id, pod in fleet.mirror.pods.items() if pod_id not in dead}
        ready = [info for info in fleet.mirror.ready_infos() if info.id in live]
        # A pod's `starting` lease outlasts its start by a moment.
        known = self.totals.records.keys() | live
        pods = live | {pod_id: MirroredPod(info) for pod_id, info in reading.starting.items() if pod_id not in known}

        own_shortages = self._missing_pods(reading, ready) + self._missing_others(reading, ready)
        shortages = own_shortages + self._missing_external_pods(reading, ready)
        faults = [f"{REDIS_AWAY}: {reading.error}"] if reading.error else []
        notices = [failure.message for failure in reading.failures.values()]
        infos = [pod.info for pod in pods.values()]
        notices += dict.fromkeys(f"Pod {whole_id(info)} {problem}." for info in infos for problem in info.problems)
        notices += dict.fromkeys(f"Pod {whole_id(info)} {each}." for info in infos for each in info.reload_problems)
        notices += _unpaired_roles(ready)
        notices += dict.fromkeys(problem for router in routers for problem in router.problems)
        notices += routers_bottleneck(
            [router.cpu_share for router in routers if router.ready], self._config.router_limit
        )
        notices += [evictor.problem for evictor in reading.evictors.values() if evictor.problem]
        pins = pin_rows(self._warmer)
        notices += pin_problems(pins)
        self.is_current = not faults
        faults += mixed_weights(infos, shortages)
        totals = self.totals.counters
        return {
            "state": self._state(shortages, faults),
            "awaits_external": bool(shortages and not own_shortages and not reading.error),
            "version": __version__,
            "stream_path": "haproxy" if all(router.stream_path == "haproxy" for router in routers) else "relay",
            "settled": not reading.error and self._settled(reading, live),
            "problems": faults + [shortage.message for shortage in shortages] + notices,
            "notes": list(dict.fromkeys(note for pod in pods.values() for note in pod.info.notes)),
            "totals": figures(totals),
            "tenants": usage_by_tenant(
                self._usage.totals or Counters(), self._lease.control_sync.access.keyring.tenants
            ),
            "service": service_rows(totals),
            "pins": pins,
            "events": to_builtins(reading.events),
            "advice": advice_for(totals, pods.values(), self._config.placement),
            "routers": [_router_row(name, each) for name, each in sorted(reading.routers.items())],
            "unreadable_events": totals.unreadable_events + sum(router.unreadable_updates for router in routers),
            "store": next(map(to_builtins, reading.evictors.values()), None),
            "restore_groups": _restore_groups(pods),
            "groups": [
                {"name": each.name, "wanted_pods": self._counts.wanted(each)} for each in self._config.all_groups
            ],
            "pods": [self._row(pods[pod_id]) for pod_id in sorted(pods, key=lambda name: _place(pods[name].info))],
        }

    async def tidy_totals(self) -> None:
        await self.totals.tidy()
        await self._store_totals.tidy()

    def all_counters(self) -> dict[str, Counters]:
        """As of the last reading: those of each pod that lives or has just ended, of `TOTALS` and of `USAGE`."""
        since = time.time() - SAMPLED_AFTER_END_S
        pods = self._fleet.mirror.pods
        counters = {name: each.row for name, each in self.totals.records.items() if name in pods or each.at > since}
        counters[TOTALS] = self.totals.counters
        if self._usage.totals:
            counters[USAGE] = self._usage.totals
        return counters

    def _state(self, shortages: list[Shortage], faults: list[str]) -> str:
        if faults:
            return "degraded"
        if not shortages:
            self._was_ready = True
            return "ready"
        is_planned = all(shortage.planned for shortage in shortages)
        return "degraded" if self._was_ready and not is_planned else "starting"

    async def _read_index(self) -> _Reading:
        reading = _Reading(self._fleet.mirror.problem)
        try:
            if reading.error is None:
                # In the order that word travels, so that none slips between two reads.
                await self.totals.read()
                if self._config.store:
                    reading.store_inbox_items = await self._redis.xlen(self._names.store_inbox)
                    await self._store_totals.read()
                    reading.evictors = await self._leases("evictors", EvictorState)
                reading.routers = await self._leases("routers", RouterState)
                reading.starting = await self._leases("starting", PodInfo)
                reading.failures = await self._leases("failures", Failure)
                reading.events = await read_events(self._redis, self._names)
        except (RedisError, OSError) as error:
            reading.error = leases.describe(error)
        reading.routers[self._lease.router_id] = self._lease.state()
        return reading

    async def _leases(self, kind: leases.Kind, record_type: type[T]) -> dict[str, T]:
        return decode_all(await leases.read(self._redis, self._names, kind), record_type)

    def _missing_pods(self, reading: _Reading, ready: list[PodInfo]) -> list[Shortage]:
        config = self._config
        draining = {pod.info.group for pod in self._fleet.mirror.pods.values() if pod.info.state == "draining"}
        shortages = []
        for group in config.groups:
            count = count_whole(info for info in ready if info.group == group.name)
            if count < (wanted := self._counts.wanted(group)):
                where = f" in the group {group.name}" if len(config.all_groups) > 1 else ""
                message = f"{count} of {wanted} pods are ready{where}. {self._counts.remark(group)}".strip()
                shortages.append(
                    Shortage(message, pods_are_changing(group.name, reading.events, group.name in draining))
                )
        idle = sorted(set(config.fleet.hosts) - {node for info in ready for node in info.all_nodes})
        if shortages and idle:
            shortages.append(Shortage(f"No pod is ready on {', '.join(idle)}.", planned=True))  # it only says where
        return shortages

    def _missing_external_pods(self, reading: _Reading, ready: list[PodInfo]) -> list[Shortage]:
        draining = {pod.info.group for pod in self._fleet.mirror.pods.values() if pod.info.state == "draining"}
        shortages = []
        for group in self._config.external_groups:
            count = count_whole(info for info in ready if info.group == group.name)
            if count < group.min_pods:
                message = f"{count} of {group.min_pods} servers have joined the external group {group.name}."
                message += f" Start each with the variables that `warmpod join --group {group.name}` prints."
                shortages.append(
                    Shortage(message, pods_are_changing(group.name, reading.events, group.name in draining))
                )
        return shortages

    def _missing_others(self, reading: _Reading, ready: list[PodInfo]) -> list[Shortage]:
        if reading.error:
            return []
        config = self._config
        routers = reading.routers.values()
        shortages = []
        is_planned = routers_are_changing(reading.events)
        count = sum(each.ready and all(info.id in each.applied for info in ready) for each in routers)
        if not (ready or config.groups):  # there is nothing to be ready for until a server joins
            count = len(routers)
        if count < config.min_routers:
            all_live = len(routers) >= config.min_routers  # and catching up with a new pod
            shortages.append(Shortage(f"{count} of {config.min_routers} routers are ready.", all_live or is_planned))
        if config.store and not reading.evictors:
            shortages.append(Shortage("The store's evictor is not ready.", is_planned))
        return shortages

    def _settled(self, reading: _Reading, pods: dict[str, MirroredPod]) -> bool:
        routers = reading.routers.values()
        if reading.store_inbox_items or any(router.busy for router in routers):
            return False
        if any(pod.latest.shares or pod.latest.engine.requests or pod.latest.engine.storing for pod in pods.values()):
            return False
        progress = self.totals.records | self._store_totals.records
        for name, router in reading.routers.items():
            if router.progress > (progress[name].number if name in progress else 0):
                return False
        return all(
            source in progress and router.applied.get(source) == progress[source].number
            for source in pods.keys() | reading.evictors
            for router in routers
        )

    def _row(self, pod: MirroredPod) -> dict[str, Any]:
        info = pod.info
        progress = self.totals.records.get(pod.info.id)
        load = self._fleet.known_load(pod)
        return {
            "id": info.id,
            "pod": whole_id(info),
            "rank": info.rank,
            "model": info.model,
            "names": info.names,
            "weights": info.weights and info.weights.digest,
            "group": info.group,
            "is_external": info.external,
            "role": info.role,
            "tasks": info.tasks,
            "context_tokens": info.context_tokens,
            "state": info.state,
            "phase": info.phase or None,
            "cordoned": whole_id(info) in self._fleet.cordoned,
            "adapters": {name: adapter.digest for name, adapter in info.adapters.items()},
            "device": info.device,
            "node": info.node,
            "nodes": info.all_nodes,
            "pid": info.pid,
            "block_tokens": info.layout.block_tokens if info.layout else 0,
            "match_tokens": info.layout.match_tokens if info.layout else 0,
            "hardware": info.hardware,
            "in_flight": load.requests,
            "queued_tokens": load.queued_tokens,
            "cold_tokens": min(load.cold_tokens, load.queued_tokens),
            "prefill_tokens_per_s": pod.latest.engine.prefill_tokens_per_s,
            "step_s": pod.latest.engine.decode_step_s,
            "cache_fill": round(max(pod.latest.engine.cached_share, pod.latest.engine.held_share), 4),
            "cache_groups": _cache_groups(info, progress),
            "pool": _pool(pod),
            **figures(progress.row if progress else Counters()),
        }


def _router_row(name: str, router: RouterState) -> dict[str, Any]:
    return {
        "id": name,
        "phase": router.phase or None,
        "index_lag_s": router.lag_s,
        "waiting": router.waiting,
        "refused": router.refused,
        "cpu_share": router.cpu_share,
        "carried_streams": router.carried_streams,
        "stream_path": router.stream_path,
    }


def _place(info: PodInfo) -> tuple[str, int]:
    return whole_id(info), info.rank or 0


def _pool(pod: MirroredPod) -> dict[str, Any] | None:
    pool = pod.info.pool
    engine = pod.latest.engine
    if pool is None:
        return None
    return {
        "space": pool.space,
        "peer_space": pool.peer_space,
        "enable_partial_hash_hits": pool.partial_hits,
        "host_used_bytes": engine.host_bytes,
        "host_budget_bytes": pool.host_bytes,
        "lacking_bytes": engine.lacking_bytes,
        "disk_used_bytes": engine.disk_bytes,
        "disk_budget_bytes": pool.disk_bytes,
        "restore_tokens_per_s": {
            "host": engine.host_tokens_per_s,
            "disk": engine.disk_tokens_per_s,
            "peer": engine.peer_tokens_per_s,
            "store": engine.store_tokens_per_s,
        },
    }


def _cache_groups(info: PodInfo, progress: Progress | None) -> list[dict[str, Any]]:
    """A Mamba group's entries are its checkpoints."""
    if not (info.layout and progress and progress.entries):
        return []
    return [
        {
            "kind": group.kind,
            "engine_groups": len(group.engine_groups),
            "block_tokens": group.block_tokens,
            "span_tokens": group.span_tokens,
            "device_entries": on_device,
            "host_entries": in_host,
        }
        for group, on_device, in_host in zip(info.layout.groups, *progress.entries, strict=True)
    ]


def _unpaired_roles(infos: list[PodInfo]) -> list[str]:
    """The config's groups can agree, and their pods still differ in hardware, in a release, or by a fault."""
    problems = []
    for info in {(info.group, info.peer_space): info for info in infos if info.role}.values():
        partners = [other for other in infos if other.model == info.model and other.role != info.role]
        if partners and not (info.peer_space and any(other.peer_space == info.peer_space for other in partners)):
            problems.append(
                f"No prompt is split for the {info.role} pod {info.id}, since no pod of the other role can share its "
                "cache. Their hardware, vLLM release, weights and cache flags must be the same."
            )
    return problems


def _restore_groups(pods: dict[str, MirroredPod]) -> list[list[str]]:
    """Pods that share a part of the store, or each other's host memory. A set within another is left out."""
    by_space: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for pod_id, pod in pods.items():
        pool = pod.info.pool
        if pool and pool.space:
            by_space["store", pool.space].add(pod_id)
        if pool and pool.peer_space:
            by_space["peers", pool.peer_space].add(pod_id)
    groups = set(map(frozenset, by_space.values()))
    return sorted(sorted(group) for group in groups if not any(group < other for other in groups))
