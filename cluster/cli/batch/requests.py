"""Reads a file in OpenAI's batch format. The bodies go to a file of their own, so memory holds none."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from json import detect_encoding
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash
from msgspec import DecodeError, json

from cluster.errors import WarmpodError
from cluster.router.checks.routes import RENDERED_ROUTES

MAX_LINE_CHARS = 256 << 20
# In the order in which they shape a prompt, so that bodies begin alike where their prompts do.
PROMPT_FIELDS = ("model", "cache_salt", "tools", "system", "instructions", "messages", "prompt", "input")
STREAM_FIELDS = ("stream", "stream_options", "background")
CustomId = str | int


@dataclass(slots=True, eq=False)
class BatchRequest:
    line: int
    custom_id: CustomId
    id: str  # a digest of all that it asks
    route: str
    offset: int = 0  # of its body among the `Bodies`
    body_bytes: int = 0
    # These follow from the order (order.py).
    leader: "BatchRequest | None" = None  # it computes the prefix that this one shares
    followers: int = 0
    shared_bytes: list[int] = field(default_factory=list)  # where its followers leave it
    done: bool = False


class BadLine(NamedTuple):
    line: int
    custom_id: CustomId | None
    cause: str


class Bodies:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add(self, request: BatchRequest, body: bytes) -> None:
        request.offset = self._file.tell()
        request.body_bytes = len(body)
        self._file.write(body)
        self._file.flush()

    def read(self, request: BatchRequest, start: int = 0, end: int | None = None) -> bytes:
        end = request.body_bytes if end is None else min(end, request.body_bytes)
        return os.pread(self._file.fileno(), max(end - start, 0), request.offset + start)


def read_requests(path: Path) -> Iterator[tuple[BatchRequest, bytes] | BadLine]:
    """Each request comes with its body."""
    first_lines: dict[CustomId, int] = {}
    for number, text in _lines(path):
        custom_id = None
        try:
            fields = _parse(text)
            custom_id = _custom_id(fields)
            if (first_line := first_lines.setdefault(custom_id, number)) != number:
                raise ValueError(f"it has the custom_id of line {first_line}")
            route = _route(fields)
            body = _body(fields)
        except ValueError as error:
            yield BadLine(number, custom_id, str(error))
            continue
        digest = xxhash.xxh3_128_hexdigest(json.encode([custom_id, route]) + body)
        yield BatchRequest(number, custom_id, f"batch_req_{digest}", route), body


def _lines(path: Path) -> Iterator[tuple[int, str | None]]:
    """A line that is too long comes as None."""
    try:
        with path.open("rb") as raw:
            encoding = detect_encoding(raw.peek(4)[:4])
            file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):
                is_whole = len(text) < MAX_LINE_CHARS
                while len(text) == MAX_LINE_CHARS and not text.endswith("\n"):
                    text = file.readline(MAX_LINE_CHARS)
                if not is_whole or text.strip():
                    yield number, text if is_whole else None
    except (OSError, UnicodeError) as error:
        raise WarmpodError(f"Cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _parse(text: str | None) -> dict[str, Any]:
    if text is None:
        raise ValueError(f"it has more than {MAX_LINE_CHARS:,} characters")
    try:
        fields = json.decode(text.removeprefix("\ufeff").encode())  # files that were joined keep their marks
    except UnicodeError:
        raise ValueError("it is not UTF-8") from None
    except (DecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    return fields


def _custom_id(fields: dict[str, Any]) -> CustomId:
    custom_id = fields.get("custom_id")
    if type(custom_id) not in (str, int) or custom_id == "":
        raise ValueError("it needs a custom_id, as text")
    return custom_id  # type: ignore[return-value]


def _route(fields: dict[str, Any]) -> str:
    if str(fields.get("method", "POST")).upper() != "POST":
        raise ValueError("its method must be POST")
    url = str(fields.get("url")).rstrip("/")
    for route in (url, f"/v1{url}"):  # Azure's files leave /v1 out
        if route in RENDERED_ROUTES:
            return route
    raise ValueError("its url must be an inference route, such as /v1/chat/completions")


def _body(fields: dict[str, Any]) -> bytes:
    body = fields.get("body")
    if not isinstance(body, dict):
        raise ValueError("it needs a body, as a JSON object")
    ordered = {name: body[name] for name in PROMPT_FIELDS if name in body} | body
    return json.encode({name: value for name, value in ordered.items() if name not in STREAM_FIELDS})
