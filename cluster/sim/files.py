"""Opens the files of traces and logs, packed or not, and reads JSON from them a line at a time."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from cluster.errors import WarmpodError

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BYTE_ORDER_MARK = "\ufeff"  # files that were joined have one each


def open_bytes(file: Path, mode: str) -> Any:
    return OPENERS.get(file.suffix.lower(), open)(file, mode)


@contextmanager
def reading_text(file: Path, errors: str = "strict") -> Iterator[TextIO]:
    try:
        with open_bytes(file, "rb") as data:
            yield io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), errors)
    except (OSError, UnicodeError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise WarmpodError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}") from error


def json_files(path: Path) -> list[Path]:
    """A file itself, or those in a folder."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.glob("[!.]*") if _is_json(file))


def json_records(file: Path) -> Iterator[tuple[str, Any]]:
    """JSON values one after another, on a line each or not, or one list of them. Each comes with its place."""
    with reading_text(file) as stream:
        for line, text in enumerate(stream, 1):
            try:
                records = list(_parse(file, text, line))
            except WarmpodError:  # the value may go on in the next lines
                records = list(_parse(file, text + stream.read(), line))
            yield from records


def _is_json(file: Path) -> bool:
    unpacked = file.with_suffix("") if file.suffix.lower() in OPENERS else file
    return unpacked.suffix.lower() in (".json", ".jsonl")


def _parse(file: Path, text: str, line: int) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder()
    at = 0
    while at < len(text):
        if text[at].isspace() or text[at] == BYTE_ORDER_MARK:
            line += text.count("\n", at, at + 1)
            at += 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise WarmpodError(f"{file}, line {line}: not JSON: {getattr(error, 'msg', error)}") from error
        if isinstance(value, list):
            yield from ((f"{file}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{file}, line {line}", value
        line += text.count("\n", at, end)
        at = end
