"""What a replay assumes of the fleet. The command's help reads these defaults, so this imports no library."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cluster.routing.cost import DOUBLING_TOKENS

if TYPE_CHECKING:
    from cluster.prefix.layout import Layout

ATTENTION, MAMBA = range(2)  # the layout's groups
TTFT_GOAL_S = 5.0


@dataclass(frozen=True)
class Setup:
    pods: int = 8
    pages: int = 2048
    page_tokens: int = 512
    mamba_groups: int = 3  # for each group of attention, so that a checkpoint takes this many pages; 0 for none
    host_ratio: float = 4  # all memory behind the devices, over theirs
    disk_ratio: float = 32  # each pod's disk, over its device's cache, for the policies that have one
    prefill_tokens_per_s: float = 20_000  # at a prompt's start
    doubling_tokens: int = DOUBLING_TOKENS  # after this much context, a token takes twice as long to compute
    step_s: float = 0.010
    request_step_s: float = 0.00025
    page_mib: float = 12
    device_gbit_per_s: float = 20_000  # a step reads the pages of every answer that it extends
    disk_gbit_per_s: float = 40  # of each pod, for reads and writes together
    bus_gbit_per_s: float = 200  # from host memory to the device
    link_gbit_per_s: float = 25  # of each pod, in each direction
    store_gbit_per_s: float | None = None  # for reads and writes together; by default, a link's for each pod
    restore_speedup: float | None = None  # over prefill; it replaces the speeds of the bus and of the links
    step_tokens: int = 8192
    slots: int = 256
    seed: int = 0
    prefill_pods: int = 0  # of the pods; if there are any, the others are decode pods
    prefill_step_tokens: int | None = None  # of prefill pods; by default, the others'
    split_tokens: int | None = None  # by default, a fleet's

    @property
    def prefill_pods_step_tokens(self) -> int:
        return self.prefill_step_tokens or self.step_tokens

    @property
    def entry_pages(self) -> tuple[int, int]:
        """Of a block of attention, and of a checkpoint."""
        return 1, self.mamba_groups

    @property
    def device_tokens_per_s(self) -> float:
        return self._pages_per_s(self.device_gbit_per_s) * self.page_tokens

    @property
    def disk_pages_per_s(self) -> float:
        return self._restore_pages_per_s(self.disk_gbit_per_s)

    @property
    def bus_pages_per_s(self) -> float:
        return self._restore_pages_per_s(self.bus_gbit_per_s)

    @property
    def link_pages_per_s(self) -> float:
        return self._restore_pages_per_s(self.link_gbit_per_s)

    @property
    def store_pages_per_s(self) -> float:
        if self.store_gbit_per_s is None:
            return self.pods * self.link_pages_per_s
        return self._pages_per_s(self.store_gbit_per_s)

    def _restore_pages_per_s(self, gbit_per_s: float) -> float:
        if self.restore_speedup is None:
            return self._pages_per_s(gbit_per_s)
        return self.restore_speedup * self.prefill_tokens_per_s / self.page_tokens

    def _pages_per_s(self, gbit_per_s: float) -> float:
        return gbit_per_s * 1e9 / 8 / (self.page_mib * 2**20)

    def layout(self, unit_tokens: int) -> "Layout":
        """As in Qwen3.5, the Mamba groups come first in the engine."""
        from cluster.prefix.layout import CacheGroup, Layout, Scheme

        groups = [CacheGroup("full", self.page_tokens, (self.mamba_groups,))]
        if self.mamba_groups:
            groups.append(CacheGroup("mamba", self.page_tokens, tuple(range(self.mamba_groups))))
        return Layout(Scheme(unit_tokens, b""), tuple(groups), self.page_tokens, unit_tokens)
