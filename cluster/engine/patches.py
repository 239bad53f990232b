"""What the plugin changes in a pod's engine core and workers."""

import os
from typing import Any

from vllm.config import SchedulerConfig
from vllm.platforms import current_platform

from cluster.config.patching import replace_name
from cluster.engine.kv_role import keep_embeds_opt_in
from cluster.protocol.heartbeat import find_heartbeat
from cluster.protocol.reports import NO_HOOK_VARIABLE


def patch_engine() -> None:
    keep_embeds_opt_in()
    if NO_HOOK_VARIABLE not in os.environ:
        _hook_scheduler()
    if current_platform.is_cpu():
        from cluster.engine.cpu_fixes import fix_cpu_back_end

        fix_cpu_back_end()


def _hook_scheduler() -> None:
    """Setting `scheduler_cls` would not do: a platform plugin may overwrite it, and the async choice would be lost."""

    def get_scheduler_cls(config: Any) -> type:
        scheduler_cls = platform_choice(config)
        with find_heartbeat().blaming("hook"):
            from vllm.v1.engine.core import EngineCore

            from cluster.engine.hook import hooked, pod_channel

            EngineCore.warmpod_call = _call_reporter
            return hooked(scheduler_cls, pod_channel)

    platform_choice = replace_name(SchedulerConfig, "get_scheduler_cls", get_scheduler_cls)


def _call_reporter(core: Any, method: str, arguments: list[Any]) -> Any:
    """The pod's server can call the core's methods by name, but not the scheduler's."""
    return getattr(core.scheduler.warmpod, method)(*arguments)
