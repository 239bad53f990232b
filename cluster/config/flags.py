"""Looks up a few of vLLM's flags with argparse, where vLLM is not installed or would take seconds to load.

Each look-up sees through abbreviations, as vLLM does. Only vLLM's own parser decides whether the flags are valid.
"""

import argparse
import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

HASH_FLAG = "--prefix-caching-hash-algo"
HASH_ALGORITHM = "sha256_cbor"  # the default pickles its input, and equal inputs can pickle differently
CONNECTOR_FLAGS = {"--kv-transfer-config", "--kv-offloading-size"}
DEFAULT_FLAGS = (HASH_FLAG, HASH_ALGORITHM, "--enable-prompt-tokens-details")  # later flags win
# Each turns on vLLM's external or hybrid load balancing, in which one server reaches only some ranks (arg_utils.py).
BALANCING_FLAGS = (
    *("--data-parallel-external-lb", "-dpe", "--data-parallel-multi-port-external-lb", "-dpm"),
    *("--data-parallel-hybrid-lb", "-dph", "--data-parallel-rank", "-dpn", "--data-parallel-start-rank", "-dpr"),
)
RANK_PLACING_FLAGS = (
    *("--data-parallel-size-local", "-dpl", "--data-parallel-backend", "-dpb"),
    *("--data-parallel-address", "-dpa", "--data-parallel-rpc-port", "-dpp"),
)
# vLLM flags that warmpod cannot honour, and what to do instead.
REFUSED_FLAGS = {
    "--model": "give the model as `model` in the config file, or as warmpod's MODEL",
    "--host": "pods choose their own; give the endpoint's as `host` in the config file, or as warmpod's own --host",
    "--port": "pods choose their own; give the endpoint's as `port` in the config file, or as warmpod's own --port",
    "--api-key": "the router checks keys; give it as `api_key` in the config file, or as warmpod's own --api-key",
    "--config": "put that file's settings under `vllm_flags` in warmpod's config file, as they are",
    **dict.fromkeys(BALANCING_FLAGS, "routers choose each request's rank; give only --data-parallel-size"),
    **dict.fromkeys(RANK_PLACING_FLAGS, "a pod places its ranks itself; give only --data-parallel-size"),
    "--enable-elastic-ep": "a pod keeps its number of ranks; let `max_pods` add pods instead",
}
# These change which tokens or keys a request has. The router renders once for all pods, so all must share them.
SHARED_FLAGS = (
    "--chat-template",
    "--default-chat-template-kwargs",
    "--convert",
    "--enable-auto-tool-choice",
    "--exclude-tools",
    "--keep-system-messages",
    "--lora-modules",
    "--reasoning-parser",
    "--revision",
    "--runner",
    "--served-model-name",
    "--tokenizer",
    "--tool-call-parser",
)
# These change a request's tokens too, so a router that cannot read one of them cannot render.
TOKEN_FLAGS = (*SHARED_FLAGS, "--anthropic-disabled-thinking-effort", "--reasoning-effort-map", "--trust-request")
FILE_FLAGS = {"--chat-template", "--tokenizer", "--lora-modules", "--tool-parser-plugin", "--reasoning-parser-plugin"}
_RENDER_OPTIONS = """
    --code-revision --config-format --enable-lora --enable-mm-embeds --generation-config --hf-config-path --hf-overrides
    --interleave-mm-strings --language-model-only --limit-mm-per-prompt --max-logprobs --media-io-kwargs
    --mm-processor-kwargs --pooler-config --trust-remote-code
"""
# What routers are told of an external pod, by how the names begin. Its other flags may hold secrets.
RENDER_FLAGS = (*TOKEN_FLAGS, *_RENDER_OPTIONS.split())
_OTHER_FLAGS = """
    --block-size --compilation-config --data-parallel-size --decode-context-parallel-size --distributed-executor-backend
    --dtype --enable-expert-parallel --enable-prefix-caching --enable-sleep-mode --enforce-eager
    --gpu-memory-utilization --headless --hf-token --kv-cache-dtype --kv-cache-memory-bytes --kv-offloading-size
    --kv-transfer-config --mamba-block-size --mamba-cache-dtype --mamba-ssm-cache-dtype --master-addr --master-port
    --max-model-len --nnodes --no-enable-auto-tool-choice --no-enable-prefix-caching --no-enforce-eager --node-rank
    --pipeline-parallel-size --prefill-context-parallel-size --prefix-match-unit --quantization --spec-method
    --speculative-config --tensor-parallel-size -cc -dp -ep -n -pcp -pp -q -r -sc -tp
"""
SECOND_NAMES = {  # from vLLM 0.35 (utils/argparse_utils.py)
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--disable-auto-tool-choice": "--no-enable-auto-tool-choice",
    "--disable-prefix-caching": "--no-enable-prefix-caching",
}
# Every flag that warmpod looks for must be here, so that its abbreviations are found too.
LOOKED_UP = {*_OTHER_FLAGS.split(), *REFUSED_FLAGS, *RENDER_FLAGS, *FILE_FLAGS, *SECOND_NAMES, HASH_FLAG}


class Adapter(msgspec.Struct, frozen=True):
    """A LoRA adapter, with the fields of vLLM's `--lora-modules`."""

    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False


def written_name(word: str) -> str:
    """vLLM takes `_` for `-`, `--flag=value` and `--flag.key value`."""
    return word.partition("=")[0].partition(".")[0].replace("_", "-")


def usual_name(name: str) -> str:
    """The full name of a flag that we look up. vLLM takes any start of a flag that fits no other flag."""
    completions = [flag for flag in LOOKED_UP if flag.startswith(name)]
    if name not in LOOKED_UP and len(completions) == 1:
        name = completions[0]
    return SECOND_NAMES.get(name, name)


def flag_names(flags: list[str]) -> set[str]:
    return {usual_name(written_name(word)) for word in flags if word.startswith("-")}


def has_own_connector(flags: list[str]) -> bool:
    return not flag_names(flags).isdisjoint(CONNECTOR_FLAGS)


def flag_of_each_word(flags: list[str]) -> list[str]:
    """The name, as written, of the flag that each word is or follows. It is empty before the first flag."""
    names = []
    name = ""
    for word in flags:
        if re.fullmatch(r"--?[A-Za-z][\w-]*", written_name(word)):
            name = written_name(word)
        names.append(name)
    return names


def words_by_flag(flags: list[str]) -> dict[str, list[str]]:
    """Each flag's words, its own included, by its name as written."""
    found: dict[str, list[str]] = {}
    for name, word in zip(flag_of_each_word(flags), flags, strict=True):
        found.setdefault(name, []).append(word)
    return found


def _take_flag(flags: list[str], spellings: tuple[str, ...]) -> tuple[dict[str, str | None], list[str]]:
    """One flag's values by their dotted key, which is empty for a plain value, and the words of all other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for written in dict.fromkeys(word.partition("=")[0] for word in flags):
        if flag_names([written]).intersection(spellings):
            parser.add_argument(written, dest=written.partition(".")[2], nargs="?")
    values, others = parser.parse_known_args(flags)
    return vars(values), others


def flag_value(flags: list[str], *spellings: str) -> str | None:
    values, _ = _take_flag(flags, spellings)
    return values.get("")


def without_flag(flags: list[str], *spellings: str) -> list[str]:
    _, others = _take_flag(flags, spellings)
    return others


def flag_json(flags: list[str], *spellings: str) -> dict[str, Any]:
    """A flag that takes a JSON object, whole or as `--flag.key value`. vLLM itself reports one that is malformed."""
    values, _ = _take_flag(flags, spellings)
    whole = _json(values.pop("", None))
    settings = whole if isinstance(whole, dict) else {}
    for dotted, text in values.items():
        *parents, key = dotted.replace("-", "_").split(".")
        inner = settings
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]
        inner[key.removesuffix("+")] = (text or "").split(",") if key.endswith("+") else _json(text)
    return settings


def _json(text: str | None) -> Any:
    try:
        return json.loads(text or "")
    except ValueError:
        return text


def map_files(flags: list[str], place: Callable[[str], str]) -> list[str]:
    """Passes each value that may name a file through `place`. It may follow a `NAME=`."""
    words = []
    flag = set[str]()
    for word in flags:
        flag = flag_names([word]) or flag
        name, equals, value = word.rpartition("=")
        words.append(name + equals + place(value) if flag & FILE_FLAGS else word)
    return words


def adapters_in(flags: list[str]) -> list[Adapter]:
    """Those of the last `--lora-modules`, whose values are `NAME=PATH` or JSON. Raises `ValueError` for any other."""
    return [_adapter(value) for value in flag_values(flags, "--lora-modules")]


def flag_values(flags: list[str], flag: str) -> list[str]:
    """Those of a flag that takes several. If it is given twice, the last counts."""
    values: list[str] = []
    for name, word in zip(flag_of_each_word(flags), flags, strict=True):
        if usual_name(name) != flag:
            continue
        if word.startswith("-"):
            values = word.split("=", 1)[1:]
        else:
            values.append(word)
    return [value for value in values if value]


def _adapter(value: str) -> Adapter:
    if value.startswith("{"):
        return msgspec.json.decode(value, type=Adapter)
    name, _, path = value.partition("=")
    if not (name and path):
        raise ValueError(f"--lora-modules takes NAME=PATH, not {value}")
    return Adapter(name, path)
