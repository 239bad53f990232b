"""vLLM's flags as text. Reading them here spares loading vLLM's parser, which takes seconds."""

import argparse
import json
import re
import shlex
from collections.abc import Callable
from typing import Any

# vLLM flags that warmpod cannot honour, and what to do instead.
REFUSED_FLAGS = {
    "--model": "give the model as MODEL, or as `model` in the config file",
    "--host": "pods choose their own address; give --host before the --",
    "--port": "pods choose their own port; give --port before the --",
    "--api-key": "the router checks keys; give --api-key before the --",
    "--config": "list vLLM's flags under `vllm_flags`",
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
FILE_FLAGS = {"--chat-template", "--tokenizer", "--lora-modules", "--tool-parser-plugin", "--reasoning-parser-plugin"}


def flag_words(value: object) -> object:
    """Flags as people write them: one line, or a list whose items are a word, a number, or a flag with its value."""
    if isinstance(value, str):
        return shlex.split(_plain_spaces(value))
    if not isinstance(value, list):
        return [] if value is None else value
    words: list[object] = []
    for item in map(_plain_spaces, value):
        if isinstance(item, str) and item.startswith("-") and " " in item.partition("=")[0]:
            flag, _, rest = item.partition(" ")
            words += [flag, rest.strip()] if rest.lstrip().startswith(("{", "[")) else shlex.split(item)
        else:
            words.append(item)
    return words


def _plain_spaces(value: Any) -> Any:
    """Flags copied from a web page come with no-break spaces between them."""
    return re.sub(r"(?:^|(?<=\s))(-\S+?)\xa0|\xa0(?=-)", r"\1 ", value) if isinstance(value, str) else value


def flag_names(flags: list[str]) -> set[str]:
    """vLLM takes `_` for `-`, `--flag=value` and `--flag.key value`."""
    return {flag.partition("=")[0].partition(".")[0].replace("_", "-") for flag in flags if flag.startswith("-")}


def flag_value(flags: list[str], *spellings: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*spellings, spellings[0][:2] + spellings[0][2:].replace("-", "_"), nargs="?")
    [value] = vars(parser.parse_known_args(flags)[0]).values()
    return None if value is None else str(value)


def flag_json(flags: list[str], *spellings: str) -> dict[str, Any]:
    """A flag that takes a JSON object, whole or as `--flag.key value`. vLLM itself reports one that is malformed."""
    texts = {flag.partition("=")[0] for flag in flags if flag_names([flag]) & set(spellings)}
    dotted = {text.partition(".")[2].replace("-", "_"): flag_value(flags, text) for text in texts if "." in text}
    whole = _json(flag_value(flags, *spellings))
    return (whole if isinstance(whole, dict) else {}) | {key: _json(value) for key, value in dotted.items()}


def _json(text: str | None) -> Any:
    try:
        return json.loads(text or "")
    except ValueError:
        return text


def without_flag(flags: list[str], *spellings: str) -> list[str]:
    kept, inside = [], False
    for word in flags:
        inside = flag_names([word]) <= set(spellings) if word.startswith("-") else inside
        kept += [] if inside else [word]
    return kept


def map_files(flags: list[str], place: Callable[[str], str]) -> list[str]:
    """Passes each value that may name a file through `place`. It may follow a `NAME=`."""
    words, flag = [], set[str]()
    for word in flags:
        flag = flag_names([word]) or flag
        name, equals, value = word.rpartition("=")
        words.append(name + equals + place(value) if flag & FILE_FLAGS else word)
    return words
