"""Turns flags into words, as they come when people paste them from a shell script, a web page or vLLM's YAML."""

import json
import re
import shlex
from typing import Any

from cluster.config.variables import IN_FLAGS, VARIABLE, not_expanded

# vLLM has no --no- form of these, and leaves one out if its value is false (utils/argparse_utils.py).
ONE_WAY_SWITCHES = {
    "--aggregate-engine-logging",
    "--data-parallel-multi-port-external-lb",
    "--disable-log-stats",
    "--grpc",
    "--headless",
    "--hf-token",
    "--keep-system-messages",
}
# What lies between words. A backslash that ended a line has a space after it once YAML has folded the line.
_GAP = re.compile(r"(?:\s+|\\(?=\s|$)|#[^\n]*)*")
_SHELL_WORD = re.compile(r"""(?:[^\s'"\\]|\\(?!\s+-)[^\r\n]|\\\r?\n(?=[^\s-])|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.DOTALL)
_BEFORE_JSON = re.compile(r"(?:-[\w.+-]+=)?(?=[{\[])")
_AS_IF_JSON = re.compile(r'(?:\{|\[[\s{]*)\s*"')
# In a word, an escaped character and what stands in single quotes are literal. Double quotes hide single ones.
_QUOTING = re.compile(r"""\\.|'[^']*'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)
_EXPANSION = re.compile(r"\$(?:\w+|\{[^}]*\}?|\([^)]*\)?|[@*])|`[^`]*`?")


def flag_words(value: object) -> object:
    """Flags as people write them: text, a mapping, or a list of words, numbers and flags with their values."""
    if isinstance(value, dict):
        return [word for key, setting in value.items() for word in _setting_words(str(key), setting)]
    if isinstance(value, str):
        return _split(_plain_spaces(value))
    if not isinstance(value, list):
        return [] if value is None else value
    words: list[object] = []
    for item in map(_plain_spaces, value):
        if isinstance(item, str) and item.startswith("-") and " " in item.partition("=")[0]:
            words += _split_item(item)
        elif item != "\\":
            words.append(item)
    return words


def _setting_words(key: str, value: Any) -> list[str]:
    """What `vllm serve --config` makes of one key. A key with no value counts as left out."""
    name, dot, inner_key = key.partition(".")
    flag = (name if name.startswith("-") else f"--{name}").replace("_", "-") + dot + inner_key
    if value is None or value == []:
        return []
    if inner_key:
        return [flag, _value_word(value)]
    if value is True:
        return [flag]
    if value is False:
        return [] if flag in ONE_WAY_SWITCHES or flag.startswith("--no-") else [f"--no-{flag.lstrip('-')}"]
    return [flag, *map(_value_word, value if isinstance(value, list) else [value])]


def _value_word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _split_item(item: str) -> list[str]:
    flag, _, rest = item.partition(" ")
    rest = rest.removesuffix(" \\").strip()
    is_one_value = rest.startswith(("{", "[")) and rest.endswith(("}", "]")) and not _AS_IF_JSON.match(rest)
    return [flag, rest] if is_one_value else _split(item)


def _split(text: str) -> list[str]:
    words = []
    while text := _GAP.sub("", text, count=1):
        word, length = _json_word(text) or _shell_word(text)
        words.append(word)
        text = text[length:]
    return words


def _json_word(text: str) -> tuple[str, int] | None:
    """JSON with no quotes around it. A shell would take its own quotes away."""
    flag = _BEFORE_JSON.match(text)
    if not flag:
        return None
    try:
        _, end = json.JSONDecoder().raw_decode(text, flag.end())
    except ValueError as error:
        if _AS_IF_JSON.match(text, flag.end()):
            raise ValueError(f"this is not valid JSON ({error}): {text[:60]}") from error
        return None
    if text[end : end + 1].strip(" \t\r\n\\"):
        return None
    if variable := VARIABLE.search(text, endpos=end):
        raise ValueError(not_expanded(variable[0], IN_FLAGS))
    return text[:end], end


def _shell_word(text: str) -> tuple[str, int]:
    word = _SHELL_WORD.match(text)
    if not word or text.startswith(("'", '"'), word.end()):
        raise ValueError(f"No closing quotation in {text[:60]}")
    if expansion := _EXPANSION.search(_QUOTING.sub(_expanded_part, word[0])):
        raise ValueError(not_expanded(expansion[0], IN_FLAGS))
    return "".join(shlex.split(re.sub(r"\\\r?\n", "", word[0]))), word.end()


def _expanded_part(quoted: re.Match[str]) -> str:
    """The spaces keep a $ from joining what follows it."""
    in_double_quotes = re.sub(r"\\.", " ", quoted[1] or "")
    return f" {in_double_quotes} "


def _plain_spaces(value: Any) -> Any:
    """Flags copied from a web page come with no-break spaces between them."""
    return re.sub(r"(?:^|(?<=\s))(-\S+?)\xa0|\xa0(?=-)", r"\1 ", value) if isinstance(value, str) else value
