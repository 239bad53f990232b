"""vLLM runs `register` in each of its processes. It changes nothing in an engine that is not a pod's."""

import os
from typing import Any

from cluster.engine.messages import HOOK_ADDRESS_VARIABLE


def register() -> None:
    if HOOK_ADDRESS_VARIABLE not in os.environ:
        return
    from vllm.config import SchedulerConfig
    from vllm.platforms import current_platform

    platform_choice = SchedulerConfig.get_scheduler_cls

    # Setting `scheduler_cls` would not do: a platform plugin may overwrite it, and the async choice would be lost.
    def get_scheduler_cls(config: Any) -> type:
        from cluster.engine.core.hook import hooked, pod_channel

        return hooked(platform_choice(config), pod_channel)

    SchedulerConfig.get_scheduler_cls = get_scheduler_cls
    if current_platform.is_cpu():
        _split_mamba2_prefills()


def _split_mamba2_prefills() -> None:
    """Mamba2 offers to checkpoint inside a pass on every platform, but its CPU kernel cannot, and the engine dies."""
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    in_035 = "get_cache_checkpoint_alignment"
    offer = in_035 if in_035 in vars(MambaMixer2) else "get_kv_cache_spec"
    setattr(MambaMixer2, offer, getattr(MambaBase, offer))
