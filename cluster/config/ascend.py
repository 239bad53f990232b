"""Rules of the vllm-ascend plugin. They were read from its source and documentation, and have not run on an NPU."""

import json
from collections.abc import Iterator
from typing import Any

from cluster.config.flags import flag_json, flag_names, flag_value, without_flag

DRIVER_PATHS = (
    "/usr/local/dcmi",
    "/usr/local/bin/npu-smi",
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/version.info",
    "/etc/ascend_install.info",
)
# The number of /dev/davinciN differs between nodes, so a container gets the whole of /dev.
CONTAINER_OPTIONS = ("--privileged", "--volume=/dev:/dev", *(f"--volume={path}:{path}:ro" for path in DRIVER_PATHS))

CONTEXT_TOKENS_310P = 16384  # the attention mask can be its square
KERNEL_BLOCKS_310P = (128, 64)
MAX_BLOCK_ELEMENTS_310P = 16384  # block x head size
GRAPH_FLAGS = ("--compilation-config", "-cc")
GRAPH_MODE_310P = "FULL_DECODE_ONLY"
SWITCHES_REFUSED_BY_310P = {
    "--kv-transfer-config": "KV connectors",
    "--kv-offloading-size": "KV connectors",
    "--enable-sleep-mode": "sleep mode",
    "--enable-expert-parallel": "expert parallelism",
    "-ep": "expert parallelism",
}
SIZES_REFUSED_BY_310P = {
    ("--pipeline-parallel-size", "-pp"): "pipeline parallelism",
    ("--data-parallel-size", "-dp"): "data parallelism",
    ("--decode-context-parallel-size", "-dcp"): "context parallelism",
    ("--prefill-context-parallel-size", "-pcp"): "context parallelism",
}


def flags_for_310p(flags: list[str], ranks: int) -> list[str]:
    """With prefix caching on, vLLM keeps Mamba checkpoints, and the plugin sizes its block tables for them."""
    graphs = {"cudagraph_mode": GRAPH_MODE_310P} | ({"cudagraph_capture_sizes": [1, 8]} if ranks > 1 else {})
    caching = "--no-enable-prefix-caching" if _speculation(flags) else "--enable-prefix-caching"
    return [
        *("--dtype", "float16", "--mamba-ssm-cache-dtype", "float16", "--max-model-len", str(CONTEXT_TOKENS_310P)),
        *(caching, "--compilation-config", json.dumps(graphs | flag_json(flags, *GRAPH_FLAGS))),
        *without_flag(flags, *GRAPH_FLAGS),
    ]


def refusals_of_310p(flags: list[str], model_settings: dict[str, Any], ranks: int) -> Iterator[str]:
    for flag in sorted(flag_names(flags) & SWITCHES_REFUSED_BY_310P.keys()):
        yield f"has no {SWITCHES_REFUSED_BY_310P[flag]}: remove {flag}"
    for spellings, feature in SIZES_REFUSED_BY_310P.items():
        if flag_value(flags, *spellings) not in (None, "1"):
            yield f"has no {feature}: remove {spellings[0]}"
    for flag in ("--dtype", "--mamba-ssm-cache-dtype"):
        if flag_value(flags, flag) not in (None, "float16", "half"):
            yield f"computes in float16: remove {flag}"
    if (method := _speculation(flags)) and "mtp" not in method:
        yield f"has no speculation but MTP, so not {method}"
    if model_settings.get("kv_lora_rank"):
        yield "has no MLA, and this model uses it"
    if (model_settings.get("head_dim") or 0) * min(KERNEL_BLOCKS_310P) > MAX_BLOCK_ELEMENTS_310P:
        yield f"has no attention kernel for heads of size {model_settings['head_dim']}"
    block = flag_value(flags, "--block-size") or ""
    if block.isdecimal() and int(block) % min(KERNEL_BLOCKS_310P):
        yield f"has kernel blocks of 128 or 64, so --block-size cannot be {block}"
    graphs = flag_json(flags, *GRAPH_FLAGS)
    if str(graphs.get("cudagraph_mode", "NONE")).upper() not in ("NONE", GRAPH_MODE_310P):
        yield f"captures graphs only in the mode {GRAPH_MODE_310P}"
    if ranks > 1 and len(graphs.get("cudagraph_capture_sizes") or ()) > 2:
        yield "captures at most two graph sizes with tensor parallelism"


def warnings_for_310p(flags: list[str]) -> list[str]:
    if not _speculation(flags) or "--no-enable-prefix-caching" in flag_names(flags):
        return []
    report = "On an Ascend 310P, MTP together with prefix caching is reported to lose accuracy"
    if "--enable-prefix-caching" in flag_names(flags):
        return [f"{report}."]
    return [f"{report}, so prefix caching is off. To turn it on, add: -- --enable-prefix-caching"]


def _speculation(flags: list[str]) -> str | None:
    settings = flag_json(flags, "--speculative-config", "-sc")
    return flag_value(flags, "--spec-method") or (str(settings.get("method", "a draft model")) if settings else None)
