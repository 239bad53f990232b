"""Reads the files that `explain` and `warm` take."""

import json
import re
from typing import Any, BinaryIO

from cluster.config.text_files import decode_text
from cluster.errors import WarmpodError, say

# A prompt can begin with a brace too, as in `{company} helper`. A body has a quoted key there, and one of these.
BODY_START = re.compile(r"""\s*\{\s*["']""")
BODY_FIELD = re.compile(r"""["'](?:messages|prompt|input|instructions|system|tools)["']\s*:""")


def read_body(file: BinaryIO) -> dict[str, Any]:
    return _parse_body(file.name, _read_text(file))


def read_body_or_prompt(file: BinaryIO) -> dict[str, Any]:
    """Plain text becomes a chat with that system prompt."""
    text = _read_text(file)
    looks_like_body = BODY_START.match(text) and BODY_FIELD.search(text)
    if looks_like_body or file.name.lower().endswith(".json"):
        return _parse_body(file.name, text)
    if "\r" in text:
        say(
            f"The line ends of {file.name} are read as LF, as most programs read a text file. "
            "If your clients send CR, warm a request's body as JSON."
        )
    return {"messages": [{"role": "system", "content": re.sub(r"\r\n?", "\n", text)}]}


def _read_text(file: BinaryIO) -> str:
    if file.isatty():
        say("Reading standard input until Ctrl-D")
    text = decode_text(file.name, file.read())
    if not text.strip():
        raise WarmpodError(f"{file.name} is empty")
    return text


def _parse_body(name: str, text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise WarmpodError(f"{name} is read as a request's body, but it is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise WarmpodError(f"{name} must hold a request's body as a JSON object")
    return body
