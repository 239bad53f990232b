"""The modelled pods, with an index that is always current."""

from collections.abc import Container, Sequence
from dataclasses import replace
from heapq import heapify, heappop, heapreplace
from typing import Literal, cast

from cluster.config.settings import Role
from cluster.prefix.holders import Holders
from cluster.prefix.holdings import DEVICE, HOST
from cluster.prefix.layout import Layout
from cluster.sim.model.block_pool import BlockPool
from cluster.sim.model.device_cache import Cache, Endless, Run
from cluster.sim.model.pod_memory import PodMemory
from cluster.sim.model.scheduler import Engine
from cluster.sim.model.shared_store import NAMESPACES, Store
from cluster.sim.model.tier import Tier
from cluster.sim.model.token_gaps import TokenGaps
from cluster.sim.setup import MAMBA, Setup

Memory = Literal["device", "host", "disk", "endless"]


class SimulatedFleet:
    def __init__(
        self, setup: Setup, layout: Layout, memory: Memory, store_share: float = 0, warm_first: bool = True
    ) -> None:
        """`store_share` of the memory behind the devices is a shared store, and the rest is host memory."""
        self.setup = setup
        self.holders = Holders(layout)
        behind_pages = setup.host_ratio * setup.pages if memory in ("host", "disk") else 0
        disk_pages = setup.disk_ratio * setup.pages if memory == "disk" else 0
        self.pod_tokens = int(max(setup.pages, behind_pages, disk_pages)) * setup.page_tokens
        store_pages = store_share * behind_pages * setup.pods
        self._store = Store(setup, store_pages) if store_pages else None
        self.store_keys: Container[int] = self._store or ()
        self.namespaces = NAMESPACES[: len(layout.groups)] if self._store else ()
        self.engines: dict[str, Engine] = {}
        self.pools: dict[str, PodMemory] = {}
        self.gaps = TokenGaps()
        self.ended: list[Run] = []  # for the caller to take
        prefill_setup = replace(setup, step_tokens=setup.prefill_pods_step_tokens)
        # The pods write to the tables themselves. Only `Holders.apply` would shard one.
        masks = cast(list[list[dict[int, int]]], self.holders.masks)
        for pod in map(str, range(setup.pods)):
            self.holders.add_pod(pod)
            bit = self.holders.bit_of[pod]
            if behind_pages:
                host = Tier((1 - store_share) * behind_pages, setup.entry_pages, masks[HOST], bit)
                disk = Tier(disk_pages, setup.entry_pages, masks[HOST], bit) if disk_pages else None
                self.pools[pod] = PodMemory(setup, self.holders, host, disk, self._store, self.pools)
            pages = BlockPool(setup.pages, layout, masks[DEVICE], bit)
            cache: Cache | Endless = Cache(layout, pages, masks[DEVICE], self.pools.get(pod), bit)
            if memory == "endless":
                cache = Endless(layout, setup)
            own_setup = prefill_setup if self.role(pod) == "prefill" else setup
            self.engines[pod] = Engine(own_setup, cache, self.gaps, self.ended, warm_first)

    def role(self, pod: str) -> Role | None:
        if not self.setup.prefill_pods:
            return None
        return "prefill" if int(pod) < self.setup.prefill_pods else "decode"

    def held_checkpoints(self, keys: Sequence[int]) -> set[int]:
        return self.holders.held_among(keys, MAMBA, self.store_keys, self.namespaces)

    def run_until(self, time_s: float) -> None:
        """The engines take their steps in the order of time, since they share links and read each other's memory."""
        due = [(engine.now_s, pod) for pod, engine in self.engines.items()]
        heapify(due)
        while due:
            now_s, pod = due[0]
            if self._store:
                self._store.run_until(min(now_s, time_s))
            if self.engines[pod].advance(time_s):
                heapreplace(due, (self.engines[pod].now_s, pod))
            else:
                heappop(due)
        if self._store:
            self._store.run_until(time_s)
