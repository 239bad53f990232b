"""Turns the bytes of a user's file into text."""

import json

from cluster.errors import WarmpodError


def decode_text(name: str, content: bytes) -> str:
    """It takes UTF-8, UTF-16 and UTF-32, and drops a byte order mark."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise WarmpodError(f"Line {line} of {name} is not UTF-8. Save the file with the encoding UTF-8.") from None
