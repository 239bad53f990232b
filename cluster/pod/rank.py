"""One rank of a pod: the ways to its engine core, and its books."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import zmq

from cluster.index.counters import Counters
from cluster.index.publisher import Publisher
from cluster.pod.spec import PodSpec
from cluster.pod.tracker import RequestTracker
from cluster.protocol.ranks import ranks_per_node


def hook_addresses(spec: PodSpec) -> list[str]:
    """Where each rank's hook reports to the server."""
    folder = os.environ["VLLM_RPC_BASE_PATH"]
    on_first_node = [f"ipc://{folder}/hook{rank}" for rank in range(ranks_per_node(spec.info))]
    return on_first_node + [f"tcp://{spec.info.node}:{port}" for port in spec.hook_ports]


def open_hooks(addresses: list[str]) -> list[zmq.Socket[bytes]]:
    hooks = []
    for address in addresses:
        hook: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        hook.rcvhwm = 0
        hook.linger = 0
        hook.bind(address)
        hooks.append(hook)
    return hooks


class RankCore:
    """vLLM's own calls go to every rank, and give the first one's result (v1/engine/core_client.py)."""

    def __init__(self, engine: Any, rank: int, hook: zmq.Socket[bytes]) -> None:
        self.rank = rank
        self.hook = hook
        self._engine = engine
        self._client = engine.engine_core
        self._alone = engine.vllm_config.parallel_config.data_parallel_size == 1

    def claim(self, request: Any) -> None:
        """vLLM would choose a rank by load, and only some of its routes read the header that names one."""
        if not self._alone:
            request.data_parallel_rank = self.rank

    async def call(self, method: str, *args: object) -> Any:
        """Calls a method of the hook's `Reporter`."""
        return await self._call_core("warmpod_call", method, args)

    async def _call_core(self, method: str, *args: object) -> Any:
        if self._alone:
            return await self._client.call_utility_async(method, *args)
        return await self._client._call_utility_async(method, *args, engine=self._client.core_engines[self.rank])

    async def reset_cache(self) -> bool:
        if self._alone:
            return bool(await self._engine.reset_prefix_cache())
        return bool(await self._call_core("reset_prefix_cache"))


@dataclass
class Rank:
    core: RankCore
    tracker: RequestTracker
    read_reports: Callable[[], None]  # applies those of its hook that are waiting now

    @property
    def publisher(self) -> Publisher:
        return self.tracker.publisher


def pod_gauges(trackers: Collection[RequestTracker]) -> dict[str, float]:
    """For the pod's actor, and for Ray's autoscaler and metrics. Demand is in pods, so it is the mean of the ranks'."""
    gauges = [tracker.gauges() for tracker in trackers]
    counters = sum((tracker.publisher.counters + tracker.publisher.served for tracker in trackers), Counters())
    return {
        "queued_s": fmean(each["queued_s"] for each in gauges),
        "fullness": fmean(each["fullness"] for each in gauges),
        "stalled_s": max(each["stalled_s"] for each in gauges),
        "hbm_hit_rate": counters.hbm_hit_tokens / max(counters.hbm_query_tokens, 1),
        "external_hit_rate": counters.external_hit_tokens / max(counters.external_query_tokens, 1),
    }
