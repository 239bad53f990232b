"""The body of `GET /warmpod/status`. It is read from Redis, so that every router gives the same answer."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import DecodeError, msgpack, to_builtins
from redis import RedisError

from cluster.gateway.fleet import Fleet
from cluster.index import leases
from cluster.index.mirror import Pod
from cluster.index.schema import Card, Counters, Failure, KeeperState, Names, Progress, RouterState

T = TypeVar("T")
POOL_FAULTS = ("failed_restores", "missing_entries", "corrupt_entries", "store_errors", "dropped_writes")


@dataclass
class _Reading:
    error: str | None  # why Redis is away
    routers: dict[str, RouterState] = field(default_factory=dict)
    starting: dict[str, Card] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    keepers: dict[str, KeeperState] = field(default_factory=dict)
    store_progress: dict[str, Progress] = field(default_factory=dict)
    store_inbox_items: int = 0


class Status:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._progress: dict[str, Progress] = {}  # kept here too, so that totals outlast an emptied Redis
        self._was_ready = False

    async def read(self) -> dict[str, Any]:
        fleet, reading = self._fleet, await self._read_index()
        routers = reading.routers.values()
        pods = dict(fleet.mirror.pods)
        # A pod's `starting` lease outlasts its start by a moment.
        known = self._progress.keys() | pods
        pods |= {pod_id: Pod(card) for pod_id, card in reading.starting.items() if pod_id not in known}

        missing = self._missing(reading)
        faults = [f"Redis is away, so the index is out of date: {reading.error}"] if reading.error else []
        notices = [failure.message for failure in reading.failures.values()]
        notices += [f"Pod {pod.card.id} {problem}." for pod in pods.values() for problem in pod.card.problems]
        notices += dict.fromkeys(problem for router in routers for problem in router.problems)
        notices += [keeper.problem for keeper in reading.keepers.values() if keeper.problem]
        self._was_ready |= not (missing or faults)
        totals = sum((progress.counters for progress in self._progress.values()), Counters())
        return {
            "state": "ready" if not (missing or faults) else "degraded" if self._was_ready or faults else "starting",
            "settled": not reading.error and self._settled(reading),
            "problems": faults + missing + notices,
            "notes": list(dict.fromkeys(note for pod in pods.values() for note in pod.card.notes)),
            "totals": _figures(totals),
            "unreadable_events": totals.unreadable_events + sum(router.unreadable_updates for router in routers),
            "store": next(map(to_builtins, reading.keepers.values()), None),
            "restore_groups": _restore_groups(pods),
            "pods": [self._row(pods[pod_id]) for pod_id in sorted(pods)],
        }

    async def _read_index(self) -> _Reading:
        fleet, reading = self._fleet, _Reading(self._fleet.mirror.error)
        try:
            if reading.error is None:
                # In the order that word travels, so that none slips between two reads.
                self._progress |= await self._read_progress(fleet.names)
                if fleet.config.store:
                    reading.store_inbox_items = await fleet.redis.llen(fleet.names.store_inbox)
                    reading.store_progress = await self._read_progress(fleet.names.of_store)
                    reading.keepers = await self._leases("keepers", KeeperState)
                reading.routers = await self._leases("routers", RouterState)
                reading.starting = await self._leases("starting", Card)
                reading.failures = await self._leases("failures", Failure)
        except (RedisError, OSError) as error:
            reading.error = str(error)
        reading.routers[fleet.id] = fleet.state()
        return reading

    async def _read_progress(self, names: Names) -> dict[str, Progress]:
        records = await self._fleet.redis.hgetall(names.progress)
        return _decode({pod.decode(): record for pod, record in records.items()}, Progress)

    async def _leases(self, kind: leases.Kind, record_type: type[T]) -> dict[str, T]:
        return _decode(await leases.read(self._fleet.redis, self._fleet.names, kind), record_type)

    def _missing(self, reading: _Reading) -> list[str]:
        config, ready = self._fleet.config, self._fleet.ready_pods()
        missing = []
        for group in config.groups:
            count, wanted = sum(pod.card.group == group.name for pod in ready), group.least_pods
            if count < wanted:
                where = f" in the group {group.name}" if len(config.groups) > 1 else ""
                missing.append(f"{count} of {wanted} pods are ready{where}.")
        if missing and (idle := sorted(set(config.fleet.hosts) - {pod.card.node for pod in ready})):
            missing.append(f"No pod is ready on {', '.join(idle)}.")
        if reading.error:
            return missing
        count = sum(
            each.ready and all(pod.card.id in each.applied for pod in ready) for each in reading.routers.values()
        )
        if count < config.routers:
            missing.append(f"{count} of {config.routers} routers are ready.")
        if config.store and not reading.keepers:
            missing.append("The store's keeper is not ready.")
        return missing

    def _settled(self, reading: _Reading) -> bool:
        routers, pods = reading.routers.values(), self._fleet.mirror.pods
        if reading.store_inbox_items or any(router.busy for router in routers):
            return False
        if any(pod.latest.shares or pod.latest.engine.requests or pod.latest.engine.storing for pod in pods.values()):
            return False
        progress = self._progress | reading.store_progress
        return all(
            source in progress and router.applied.get(source) == progress[source].number
            for source in pods.keys() | reading.keepers
            for router in routers
        )

    def _row(self, pod: Pod) -> dict[str, Any]:
        card, progress = pod.card, self._progress.get(pod.card.id)
        return {
            "id": card.id,
            "model": card.model,
            "names": card.names,
            "group": card.group,
            "tasks": card.tasks,
            "context_tokens": card.context_tokens,
            "state": card.state,
            "device": card.device,
            "node": card.node,
            "pid": card.pid,
            "block_tokens": card.layout.block_tokens if card.layout else 0,
            "match_tokens": card.layout.match_tokens if card.layout else 0,
            "in_flight": self._fleet.load(pod).requests,
            "pool": card.pool
            and {
                "space": card.pool.space,
                "enable_partial_hash_hits": card.pool.partial_hits,
                "host_used_bytes": pod.latest.engine.host_bytes,
                "host_budget_bytes": card.pool.host_bytes,
            },
            **_figures(progress.counters if progress else Counters()),
        }


def _restore_groups(pods: dict[str, Pod]) -> list[list[str]]:
    by_space: defaultdict[str, list[str]] = defaultdict(list)
    for pod_id in sorted(pods):
        if (pool := pods[pod_id].card.pool) and pool.space:
            by_space[pool.space].append(pod_id)
    return list(by_space.values())


def _decode(records: dict[str, bytes], record_type: type[T]) -> dict[str, T]:
    decoded = {}
    for member, record in records.items():
        try:
            decoded[member] = msgpack.decode(record, type=record_type)
        except DecodeError:
            continue  # its owner writes it again
    return decoded


def _figures(counters: Counters) -> dict[str, dict[str, int]]:
    return {
        "hbm": {"hit_tokens": counters.hbm_hit_tokens, "query_tokens": counters.hbm_query_tokens},
        "external": {"hit_tokens": counters.external_hit_tokens, "query_tokens": counters.external_query_tokens},
        "pool_faults": {name: getattr(counters, name) for name in POOL_FAULTS},
        "predictions": {
            "requests": counters.predictions,
            "exact": counters.exact_predictions,
            "error_tokens": counters.prediction_error_tokens,
        },
    }
