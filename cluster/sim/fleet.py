"""The modelled pods, with an index that is always current."""

from typing import Literal

from cluster.prefix.holders import Holders
from cluster.prefix.holdings import DEVICE, HOST
from cluster.prefix.layout import Layout
from cluster.sim.cache import Cache, Endless
from cluster.sim.engine import Engine
from cluster.sim.pages import Pages
from cluster.sim.setup import MAMBA, Setup
from cluster.sim.tier import Tier

Memory = Literal["device", "host", "pooled", "endless"]
POOLED_HOST_SHARE = 1 / 16  # of the memory behind the devices; the rest is the shared store


class _Store:
    """Its keys, as a router lists them: each XOR its group."""

    def __init__(self) -> None:
        self.masks: list[dict[int, int]] = [{}, {}]

    def __contains__(self, listed: object) -> bool:
        assert isinstance(listed, int)
        return listed & ~_MAMBA_SHELF in self.masks[listed >= _MAMBA_SHELF]


_MAMBA_SHELF = 1 << 62  # above every key


class Fleet:
    def __init__(self, setup: Setup, layout: Layout, memory: Memory) -> None:
        self.setup, self.holders, self.store_keys = setup, Holders(layout), _Store()
        self.shelves = (0, _MAMBA_SHELF) if memory == "pooled" else ()
        behind_pages = setup.host_ratio * setup.pages * (memory in ("host", "pooled"))
        self.pod_tokens = int(max(setup.pages, behind_pages)) * setup.page_tokens
        host_pages = behind_pages * (POOLED_HOST_SHARE if self.shelves else 1)
        sizes = 1, setup.mamba_groups
        store = [Tier((behind_pages - host_pages) * setup.pods, sizes, self.store_keys.masks, 1)] * bool(self.shelves)
        self.engines: dict[str, Engine] = {}
        masks, behind = self.holders.masks, self.holders.behind(self.store_keys, self.shelves)
        for pod in map(str, range(setup.pods)):
            self.holders.add_pod(pod)
            bit = self.holders.bit_of[pod]
            tiers = [Tier(host_pages, sizes, masks[HOST], bit), *store] * bool(behind_pages)
            cache = Cache(layout, Pages(setup.pages, layout, masks[DEVICE], bit), masks[DEVICE], behind, tiers, bit)
            self.engines[pod] = Engine(setup, Endless(layout) if memory == "endless" else cache)
        self.checkpoints = self.holders.anywhere(MAMBA, self.store_keys, self.shelves)
