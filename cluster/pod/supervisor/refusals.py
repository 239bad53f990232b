"""The errors by which vLLM and its plugins refuse one of our defaults. Any other error must stop the pod."""

import re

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


def refuses_connector(cause: str) -> bool:
    return _message(cause).startswith(CONNECTOR_REFUSALS)


def refuses_match_unit(cause: str) -> bool:
    return _message(cause).startswith(MATCH_UNIT_REFUSALS)


def _message(cause: str) -> str:
    lead = _LEAD.match(cause)
    return cause[lead.end() :] if lead else ""
