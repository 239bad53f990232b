"""Decides what a pod tries after a start that failed: no default that vLLM refuses, and no switch that is broken."""

import re

from msgspec.structs import replace

from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.cause import CHECK_FAILED, is_fault_of_code

LOSSES = {
    "hook": "is routed by load, and has no pooled cache, placed checkpoints, pins or resumed streams",
    "pool": "has no pooled cache",
}

# The errors by which vLLM and its plugins refuse one of our defaults.
# Each follows the error's class, or pydantic's "Value error, " for those that a config raises.
CONNECTOR_REFUSALS = (
    # config/vllm.py
    "KV connector PoolConnector is incompatible with",
    "PoolConnector does not support sleep mode",
    "--use-replayssm is incompatible with KV connectors",
    "--enable-return-routed-experts is incompatible with KV connectors",
    # v1/core/sched/scheduler.py
    "Encoder-decoder models are not currently supported with KV connectors",
    # The extensible cache of vLLM 0.35
    "KV connectors with the extensible KV cache need a block-compact layout",
    # vllm-ascend: platform.py, and the 310P's model runners
    "Hybrid models do not support recompute mode kv load failure policy",
    "KV cache transfer is not supported for 310P",
    "KV cache transfer is not supported by model runner v2 on 310P",
)
MATCH_UNIT_REFUSALS = ("Invalid prefix_match_unit=",)  # v1/core/kv_cache_utils.py

_LEAD = re.compile(r"[\w.]+: (?:\d+ validation errors? for \w+ (?:Value error|Assertion failed), )?")


def plainer_spec(spec: PodSpec, cause: str, broken: str) -> PodSpec | None:
    """`broken` is the switch that the start blamed, if any. Each answer has less than the last, so the tries end."""
    # Whether a model allows our match unit, or a connector, shows only once the engine is being built.
    if spec.fine_unit and refuses_match_unit(cause):
        return replace(spec, fine_unit=False)
    if spec.pool and refuses_connector(cause):
        note = f"Pods run without the pooled cache, which vLLM refused: {cause}"
        return replace(spec, pool=None, info=replace(spec.info, notes=(*spec.info.notes, note)))
    if not is_fault_of_code(cause):
        return None
    if broken == "pool" and spec.pool:
        return _without("pool", spec, cause)
    if broken == "hook" and spec.has_hook:
        # An error anywhere in the scheduler is blamed on the hook, but may be the pool's.
        if spec.pool and not cause.startswith(CHECK_FAILED):
            return _without("pool", spec, cause)
        return _without("hook", spec, cause)
    return None


def _without(switch: str, spec: PodSpec, cause: str) -> PodSpec:
    problem = f"{LOSSES[switch]}: {cause} (`{switch}` is off)"
    return replace(spec, pool=None, has_hook=switch != "hook", info=replace(spec.info, problems=(problem,)))


def refuses_connector(cause: str) -> bool:
    return _message(cause).startswith(CONNECTOR_REFUSALS)


def refuses_match_unit(cause: str) -> bool:
    return _message(cause).startswith(MATCH_UNIT_REFUSALS)


def _message(cause: str) -> str:
    lead = _LEAD.match(cause)
    return cause[lead.end() :] if lead else ""
