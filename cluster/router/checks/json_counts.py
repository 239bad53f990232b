"""Counts a JSON body's parts without parsing it.

Parsing, validating and templating cost far more for each value than for each byte, and hold the interpreter. This goes
a slice at a time, builds nothing, and stops at the first limit.
"""

import json
import re

from cluster.config.settings import Limits
from cluster.router.refusal import Refusal

SLICE_BYTES = 1 << 17
MIN_VALUE_BYTES = 2  # a pair of quotes or brackets, or a digit and its comma
STARTS_AS_JSON = re.compile(rb"\s*[{\[]")


def check_counts(raw: bytes, limits: Limits) -> None:
    if len(raw) <= MIN_VALUE_BYTES * min(limits.values, limits.tokens):
        return
    encoding = json.detect_encoding(raw)
    if encoding != "utf-8":  # in UTF-16, half of a character can look like a quote
        raw = raw.decode(encoding, errors="replace").encode()
    if not STARTS_AS_JSON.match(raw):
        return
    quotes = containers = commas = 0
    open_escape = b""
    for start in range(0, len(raw), SLICE_BYTES):
        part = (open_escape + raw[start : start + SLICE_BYTES]).replace(b"\\\\", b"")
        open_escape = b"\\" if part.endswith(b"\\") else b""
        pieces = part.replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        containers += outside_strings.count(b"{") + outside_strings.count(b"[")
        commas += outside_strings.count(b",")
        values = quotes // 2 + containers
        if values > limits.values:
            raise Refusal(400, f"The body is over the limit of {limits.values} strings, lists and objects.")
        if commas - values > limits.tokens:  # at least this many numbers
            raise Refusal(400, f"The body is over the limit of {limits.tokens} tokens.")
