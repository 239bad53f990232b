"""A pod's space: a digest of everything but the prompt that decides the bytes of its cache."""

import dataclasses
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import vllm
import vllm.envs

from cluster.engine.connector import hash_exclusions as harmless
from cluster.engine.connector.weights import adapter_files, model_files
from cluster.pool.store.names import FORMAT
from cluster.protocol.reports import PoolSettings

KERNEL_PACKAGES = ("torch", "torch-npu", "flashinfer-python", "amd-aiter")
ASCEND_VARIABLES = ("VLLM_ASCEND_", "VLLM_VERSION")  # prefixes


def space_of(vllm_config: Any, groups: list[Any], layout: object, settings: PoolSettings, pages: list[str]) -> str:
    """`pages` says how each rank's tensors really hold a block, whatever setting made them so."""
    facts = {
        "format": FORMAT,
        "software": _versions(),
        "hardware": _hardware(settings.hardware),
        "models": _models(vllm_config),
        # A block's hash has an adapter's name and path, but not what is there.
        "adapters": {adapter: adapter_files(adapter) for adapter in settings.adapters},
        "config": deciding_fields(vllm_config),
        "additional config": _additional(vllm_config.additional_config),
        "variables": _variables(),
        "layout": layout,
        "specs": [
            getattr(group, "kv_cache_specs", None) or (group.layer_names, group.kv_cache_spec) for group in groups
        ],
        "pages": pages,
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def deciding_fields(value: Any) -> object:
    """A config as plain data that is the same in every process, less what is harmless or known by content."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = {field.name for field in dataclasses.fields(value)}
        for config in type(value).__mro__:  # a plugin may extend a config
            names -= harmless.HARMLESS_FIELDS.get(config.__name__, frozenset())
            names -= harmless.FIELDS_KNOWN_BY_CONTENT.get(config.__name__, frozenset())
        return {name: deciding_fields(getattr(value, name, None)) for name in names}
    if isinstance(value, Mapping):
        return {str(key): deciding_fields(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return list(map(deciding_fields, value))
    return value


def _additional(config: Any) -> object:
    if isinstance(config, Mapping):
        config = {key: value for key, value in config.items() if key not in harmless.HARMLESS_ADDITIONAL_KEYS}
    return deciding_fields(config)


def _variables() -> dict[str, str]:
    """Only those that vLLM or Ascend's plugin reads, since Kubernetes sets `VLLM_*` for a Service of that name."""
    names = {name for name in vllm.envs.environment_variables if name.startswith("VLLM_")}
    names |= {name for name in os.environ if name.startswith(ASCEND_VARIABLES)}
    return {name: os.environ[name] for name in names - harmless.HARMLESS_VARIABLES if name in os.environ}


def _versions() -> dict[str, str]:
    """A platform's plugin, such as Ascend's, has releases of its own within one of vLLM's."""
    plugins = importlib.metadata.entry_points(group="vllm.platform_plugins")
    versions = {plugin.dist.name: plugin.dist.version for plugin in plugins if plugin.dist}
    for package in KERNEL_PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions | {"vllm": vllm.__version__}


def _models(vllm_config: Any) -> list[object]:
    models = [_model_facts(vllm_config.model_config, vllm_config.load_config)]
    speculation = vllm_config.speculative_config
    if speculation and speculation.draft_model_config:
        load_config = speculation.draft_load_config or vllm_config.load_config
        models.append(_model_facts(speculation.draft_model_config, load_config))
    return models


def _model_facts(model: Any, load_config: Any) -> object:
    settings = model.hf_config.to_json_string(use_diff=False)
    for path in filter(None, [model.model, model.hf_config_path]):
        settings = settings.replace(json.dumps(path), '""')
    # LongRoPE, which Phi-3 also calls `su`, chooses its frequencies by the context length.
    context_tokens = model.max_model_len if '"longrope"' in settings or '"su"' in settings else None
    return model_files(model, load_config), settings, context_tokens


def _hardware(name: str) -> object:
    if name.startswith("cpu"):  # the CPU's attention kernels pack their pages by instruction set
        return (
            torch.backends.cpu.get_cpu_capability(),
            torch.cpu._is_avx512_bf16_supported(),
            torch.cpu._is_amx_tile_supported(),
        )
    return name
