"""vLLM runs `register` in each of its processes. It changes nothing in an engine that is not a pod's."""

import os
import time
from typing import Any

from cluster.compat.features import OFF_VARIABLE
from cluster.config.patching import replace_name
from cluster.engine.cpu_pipeline import allow_eager_pipelines
from cluster.protocol.reports import HOOK_ADDRESS_VARIABLE


def register() -> None:
    if HOOK_ADDRESS_VARIABLE not in os.environ:
        return
    import torch
    from vllm.platforms import current_platform

    from cluster.engine.kv_role import keep_embeds_opt_in

    keep_embeds_opt_in()
    off = os.environ.get(OFF_VARIABLE, "").split(",")
    if "hook" not in off:
        _hook_scheduler(off)
    # Linux kills a process that uses AMX without asking. A large matrix product asks, and attention does not.
    if current_platform.is_cpu() and hasattr(torch.cpu, "_init_amx"):  # only a hybrid is refused without the name
        torch.cpu._init_amx()
    if current_platform.is_cpu() and "cpu_fixes" not in off:
        from cluster.engine import cpu_fixes

        cpu_fixes.split_mamba2_prefills()
        cpu_fixes.allow_one_token_prefills()
    if current_platform.is_cpu() and "cpu_experts" not in off:
        from cluster.engine.cpu_experts import allow_spread_experts

        allow_spread_experts()
    if current_platform.is_cpu() and "cpu_pipeline" not in off:
        allow_eager_pipelines()


def _hook_scheduler(off: list[str]) -> None:
    from vllm.config import SchedulerConfig

    # Setting `scheduler_cls` would not do: a platform plugin may overwrite it, and the async choice would be lost.
    def get_scheduler_cls(config: Any) -> type:
        from vllm.v1.engine.core import EngineCore

        from cluster.engine.hook import hooked, pod_channel

        # The pod's server can call any of the core's methods by name.
        EngineCore.warmpod_hand_over = lambda core, seconds: core.scheduler.warmpod.hand_over(seconds)
        EngineCore.warmpod_last_copies = lambda core: core.scheduler.warmpod.last_copies()
        EngineCore.warmpod_take_over = lambda core, offer: core.scheduler.warmpod.take_over(offer)
        EngineCore.warmpod_direct = lambda core, purges, pins: core.scheduler.warmpod.direct(purges, pins)
        EngineCore.warmpod_begin_self_test = lambda core: core.scheduler.warmpod.begin_self_test()
        EngineCore.warmpod_end_self_test = lambda core: core.scheduler.warmpod.end_self_test()
        EngineCore.warmpod_pause = lambda core, seconds: time.sleep(seconds)
        return hooked(platform_choice(config), pod_channel, off)

    platform_choice = replace_name(SchedulerConfig, "get_scheduler_cls", get_scheduler_cls)
