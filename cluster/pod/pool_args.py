"""Decides whether an engine gets our connector."""

import os
from argparse import Namespace
from typing import Any

from msgspec import json
from msgspec.structs import replace
from vllm.config import KVTransferConfig

from cluster.engine.kv_role import RolelessTransferConfig
from cluster.protocol.reports import POOL_VARIABLE, PoolSettings


def add_pool(args: Namespace, model_config: Any, settings: PoolSettings | None, hardware: str) -> str | None:
    """Returns a note for the operator if the pool is wanted and left out."""
    caching = (
        model_config.is_prefix_caching_supported if args.enable_prefix_caching is None else args.enable_prefix_caching
    )
    if settings is None or not caching:
        return None
    if args.kv_transfer_config or args.kv_offloading_size:
        return "Your own KV connector replaces the pooled cache. Routers index the events that it gives."
    if "310P" in hardware.upper():
        return "The Ascend 310P refuses every KV connector, so its pods run without the pooled cache."
    adapters = list((args.default_mm_loras or {}).values())  # the content of any other is in its salt
    folder = settings.folder or os.environ["VLLM_RPC_BASE_PATH"]
    host_bytes = settings.host_bytes // args.data_parallel_size
    settings = replace(settings, host_bytes=host_bytes, adapters=adapters, hardware=hardware, folder=folder)
    settings.disk_bytes //= args.data_parallel_size
    os.environ[POOL_VARIABLE] = json.encode(settings).decode()
    args.kv_transfer_config = _transfer_config(hardware)
    return None


def _transfer_config(hardware: str) -> Any:
    connector = {
        "kv_connector": "PoolConnector",
        "kv_connector_module_path": "cluster.engine.connector.pool_connector",
        "kv_role": "kv_both",
    }
    if "ASCEND" in hardware.upper():
        # The plugin refuses `recompute` for a hybrid (platform.py), where vLLM cannot recompute single blocks. Our
        # connector fails a restore as a whole, which vLLM can recompute, so the hook tells the scheduler to.
        return RolelessTransferConfig(**connector, kv_load_failure_policy="fail")
    return KVTransferConfig(**connector, kv_load_failure_policy="recompute")
