"""Splits flags into words, as they come when people paste them from a shell script or a web page."""

import json
import re
import shlex
from typing import Any

# What lies between words. A backslash that ended a line has a space after it once YAML has folded the line.
_GAP = re.compile(r"(?:\s+|\\(?=\s|$)|#[^\n]*)*")
_SHELL_WORD = re.compile(r"""(?:[^\s'"\\]|\\(?!\s+-)[^\r\n]|\\\r?\n(?=[^\s-])|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.DOTALL)
_BEFORE_JSON = re.compile(r"(?:-[\w.+-]+=)?(?=[{\[])")
_AS_IF_JSON = re.compile(r'(?:\{|\[[\s{]*)\s*"')


def flag_words(value: object) -> object:
    """Flags as people write them: text, or a list whose items are a word, a number, or a flag with its value."""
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
    return (text[:end], end) if not text[end : end + 1].strip(" \t\r\n\\") else None


def _shell_word(text: str) -> tuple[str, int]:
    word = _SHELL_WORD.match(text)
    if not word or text.startswith(("'", '"'), word.end()):
        raise ValueError(f"No closing quotation in {text[:60]}")
    return "".join(shlex.split(re.sub(r"\\\r?\n", "", word[0]))), word.end()


def _plain_spaces(value: Any) -> Any:
    """Flags copied from a web page come with no-break spaces between them."""
    return re.sub(r"(?:^|(?<=\s))(-\S+?)\xa0|\xa0(?=-)", r"\1 ", value) if isinstance(value, str) else value
