"""The body of `GET /warmpod/status`. It is read from Redis, so that every router gives the same answer."""

from typing import Any, TypeVar

from msgspec import DecodeError, msgpack
from redis import RedisError

from cluster.gateway.fleet import Fleet
from cluster.index import leases
from cluster.index.mirror import Pod
from cluster.index.schema import Card, Counters, Failure, Progress, RouterState

T = TypeVar("T")


class Status:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._progress: dict[str, Progress] = {}  # kept here too, so that totals outlast an emptied Redis
        self._was_ready = False

    async def read(self) -> dict[str, Any]:
        fleet = self._fleet
        index_error = fleet.mirror.error
        routers: dict[str, RouterState] = {}
        starting: dict[str, Card] = {}
        failures: dict[str, Failure] = {}
        try:
            if index_error is None:
                routers = await self._leases("routers", RouterState)
                starting = await self._leases("starting", Card)
                failures = await self._leases("failures", Failure)
                records = await fleet.redis.hgetall(fleet.names.progress)
                self._progress |= _decode({pod.decode(): record for pod, record in records.items()}, Progress)
        except (RedisError, OSError) as error:
            index_error = str(error)
        routers[fleet.id] = fleet.state()
        pods = dict(fleet.mirror.pods)
        # A pod's `starting` lease outlasts its start by a moment.
        pods |= {pod_id: Pod(card) for pod_id, card in starting.items() if pod_id not in self._progress.keys() | pods}

        missing = self._missing(routers, failures)
        faults = [f"Redis is away, so the index is out of date: {index_error}"] if index_error else []
        notices = [f"Pod {pod.card.id} {problem}." for pod in pods.values() for problem in pod.card.problems]
        notices += dict.fromkeys(problem for router in routers.values() for problem in router.problems)
        self._was_ready |= not (missing or faults)
        state = "ready" if not (missing or faults) else "degraded" if self._was_ready or faults else "starting"
        totals = sum((progress.counters for progress in self._progress.values()), Counters())
        return {
            "state": state,
            "settled": not index_error and self._settled(routers),
            "problems": faults + missing + notices,
            "notes": list(dict.fromkeys(note for pod in pods.values() for note in pod.card.notes)),
            "totals": _figures(totals),
            "unreadable_events": totals.unreadable_events + sum(each.unreadable_updates for each in routers.values()),
            "pods": [self._row(pods[pod_id]) for pod_id in sorted(pods)],
        }

    async def _leases(self, kind: leases.Kind, record_type: type[T]) -> dict[str, T]:
        return _decode(await leases.read(self._fleet.redis, self._fleet.names, kind), record_type)

    def _missing(self, routers: dict[str, RouterState], failures: dict[str, Failure]) -> list[str]:
        config, ready = self._fleet.config, self._fleet.ready_pods()
        missing = []
        for group in config.groups:
            count, wanted = sum(pod.card.group == group.name for pod in ready), group.pods or 1
            if count < wanted:
                where = f" in the group {group.name}" if config.pod_groups else ""
                missing.append(f"{count} of {wanted} pods are ready{where}.")
                missing += [failures[group.name].message] if group.name in failures else []
        count = sum(router.ready and all(pod.card.id in router.applied for pod in ready) for router in routers.values())
        if count < config.routers and not self._fleet.mirror.error:
            missing.append(f"{count} of {config.routers} routers are ready.")
        return missing

    def _settled(self, routers: dict[str, RouterState]) -> bool:
        for pod_id, pod in self._fleet.mirror.pods.items():
            progress = self._progress.get(pod_id)
            if progress is None or pod.latest.shares or pod.latest.engine.requests:
                return False
            if any(router.applied.get(pod_id) != progress.number for router in routers.values()):
                return False
        return not any(router.busy for router in routers.values())

    def _row(self, pod: Pod) -> dict[str, Any]:
        card, progress = pod.card, self._progress.get(pod.card.id)
        return {
            "id": card.id,
            "model": card.model,
            "state": card.state,
            "device": card.device,
            "node": card.node,
            "pid": card.pid,
            "block_tokens": card.layout.block_tokens if card.layout else 0,
            "match_tokens": card.layout.match_tokens if card.layout else 0,
            "in_flight": self._fleet.load(pod).requests,
            **_figures(progress.counters if progress else Counters()),
        }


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
        "predictions": {
            "requests": counters.predictions,
            "exact": counters.exact_predictions,
            "error_tokens": counters.prediction_error_tokens,
        },
    }
