"""What a replay assumes of the fleet."""

from dataclasses import dataclass

from cluster.prefix.layout import Group, Layout, Scheme

ATTENTION, MAMBA = range(2)  # the layout's groups


@dataclass(frozen=True)
class Setup:
    pods: int = 8
    pages: int = 2048
    page_tokens: int = 512
    mamba_groups: int = 3  # for each group of attention, so that a checkpoint takes this many pages
    host_ratio: float = 4  # all memory behind the devices, over theirs
    prefill_tokens_per_s: float = 20_000
    step_s: float = 0.010
    request_step_s: float = 0.00025
    restore_speedup: float = 10
    step_tokens: int = 8192
    slots: int = 256
    seed: int = 0

    def layout(self, unit_tokens: int) -> Layout:
        """As in Qwen3.5, the Mamba groups come first in the engine."""
        groups = (
            Group("full", self.page_tokens, (self.mamba_groups,)),
            Group("mamba", self.page_tokens, tuple(range(self.mamba_groups))),
        )
        return Layout(Scheme(unit_tokens, b""), groups, self.page_tokens, unit_tokens)
