"""Reads traces: Mooncake's lines, which a router's own recording extends, and coding agents' conversations."""

import bz2
import gzip
import json
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, ValidationError, convert, field

from cluster.errors import WarmpodError
from cluster.routing.expect import shared_units
from cluster.routing.placement import SYSTEM_END, Anchor

UNPACKERS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
T = TypeVar("T")
MOONCAKE_BLOCK_TOKENS = 512
MAX_BRANCHES = 2  # a prompt's end from which more prompts go their own ways is a prefix that sessions share
Count = Annotated[int, Meta(ge=0, le=1 << 24)]
Size = Annotated[int, Meta(ge=1, le=1 << 24)]
Time = Annotated[float, Meta(ge=0, le=1e15)]


@dataclass(frozen=True, slots=True)
class Request:
    at_s: float
    tokens: int
    answer_tokens: int
    keys: list[int]  # one for each whole unit
    anchors: tuple[Anchor, ...] = ()
    session: int = 0  # a subagent has its own
    took_s: float = 0  # as it was recorded
    answer_keys: Sequence[int] = ()  # they follow `keys`, if the session's next prompt holds the answer

    def copy_for(self, owner: int, at_s: float) -> "Request":
        """Two owners' copies share no key and no session."""
        return replace(
            self,
            at_s=at_s,
            keys=[key ^ owner for key in self.keys],
            session=self.session ^ owner,
            answer_keys=[key ^ owner for key in self.answer_keys],
        )


@dataclass
class Trace:
    unit_tokens: int
    sessions: list[list[Request]]
    timed: bool  # one session, with its own clock; or else conversations whose starts were not recorded


class _Line(Struct):
    timestamp: Time
    input_length: Size
    output_length: Count
    hash_ids: list[int]
    block_size: Size = MOONCAKE_BLOCK_TOKENS
    anchors: list[tuple[Count, Annotated[float, Meta(ge=0, le=1)]]] = field(default_factory=list)


class _Turn(Struct):
    t: Time
    tokens: Count = field(name="in", default=0)
    out: Count = 0
    api_time: Time | None = None
    hash_ids: list[int] = field(default_factory=list)
    requests: list["_Turn"] | None = None  # a subagent's, timed from its start
    tool_tokens: Count = 0
    system_tokens: Count = 0


class _Conversation(Struct):
    block_size: Size
    requests: list[_Turn]
    tool_tokens: Count = 0
    system_tokens: Count = 0


def read_trace(path: Path) -> Trace:
    """A file, or a folder of them. Each conversation has ids of its own; lines share theirs."""
    files = sorted(each for each in path.glob("[!.]*") if _is_trace(each))
    records = [record for file in (files if path.is_dir() else [path]) for record in _records(file)]
    if not records:
        raise WarmpodError(f"{path} holds no requests")
    timed = not (isinstance(records[0][1], dict) and "requests" in records[0][1])
    units: dict[int, str] = {}
    sessions: list[list[Request]] = [[]] if timed else []
    for where, record in records:
        if timed:
            line = _check(where, record, _Line)
            units.setdefault(line.block_size, where)
            anchors = tuple(Anchor(*each) for each in line.anchors)
            keys = _keys(where, line.input_length, line.block_size, line.hash_ids)
            request = Request(line.timestamp / 1000, line.input_length, max(line.output_length, 1), keys, anchors)
            sessions[0].append(request)
        else:
            conversation = _check(where, record, _Conversation)
            units.setdefault(conversation.block_size, where)
            sessions.append(list(_turns(where, conversation, conversation.block_size, 0, count())))
    if len(units) > 1:
        raise WarmpodError(f"{list(units.values())[1]}: block_size differs from that of {records[0][0]}")
    sessions = [sorted(session, key=lambda request: request.at_s) for session in sessions if session]
    if not sessions:
        raise WarmpodError(f"{path} holds no requests")
    unit_tokens = next(iter(units))
    if timed:
        sessions = [_with_sessions(sessions[0])]
    return Trace(unit_tokens, [_with_answers(session, unit_tokens) for session in sessions], timed)


def _is_trace(file: Path) -> bool:
    unpacked = file.with_suffix("") if file.suffix.lower() in UNPACKERS else file
    return unpacked.suffix.lower() in (".json", ".jsonl")


def _records(file: Path) -> Iterator[tuple[str, Any]]:
    """JSON values one after another, on a line each or not, or one list of them."""
    try:
        data = UNPACKERS.get(file.suffix.lower(), bytes)(file.read_bytes())
        text = data.decode(json.detect_encoding(data))
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise WarmpodError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    decoder = json.JSONDecoder()
    at = 0
    line = 1
    while at < len(text):
        if text[at].isspace() or text[at] == "\ufeff":  # files that were joined have a mark each
            line += text.count("\n", at, at + 1)
            at += 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise WarmpodError(f"{file}, line {line}: not JSON: {error}") from error
        if isinstance(value, list):
            yield from ((f"{file}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{file}, line {line}", value
        line += text.count("\n", at, end)
        at = end


def _check(where: str, record: Any, kind: type[T]) -> T:
    try:
        return convert(record, kind, strict=False)
    except (ValidationError, RecursionError) as error:
        raise WarmpodError(f"{where}: {error}") from error


def _turns(
    where: str, parent: _Conversation | _Turn, unit: int, start_s: float, sessions: Iterator[int]
) -> Iterator[Request]:
    anchors = (Anchor(parent.tool_tokens + parent.system_tokens, SYSTEM_END),)
    session = next(sessions)
    ids: list[int] = []
    keys: list[int] = []
    for number, turn in enumerate(parent.requests or (), 1):
        place = f"{where}, request {number}"
        if turn.requests is not None:
            yield from _turns(place, turn, unit, start_s + turn.t, sessions)
            continue
        known = keys[: len(ids)] if turn.hash_ids[: len(ids)] == ids else []  # most turns repeat the one before
        keys = _keys(place, turn.tokens, unit, turn.hash_ids, known)
        ids = turn.hash_ids
        yield Request(start_s + turn.t, turn.tokens, max(turn.out, 1), keys, anchors, session, turn.api_time or 0)


def _keys(where: str, tokens: int, unit: int, ids: list[int], known: Sequence[int] = ()) -> list[int]:
    """They are chained here too, so that a key always names all before it. `known` are the first of them."""
    if not tokens:
        raise WarmpodError(f"{where}: it has no prompt tokens (`in`)")
    units = tokens // unit
    if not units - 1 <= len(ids) <= units + 1:
        raise WarmpodError(f"{where}: {len(ids)} hash_ids do not fit {tokens} tokens in blocks of {unit}")
    keys = list(known[:units])
    key = keys[-1] if keys else 0
    for each in [*ids, zlib.crc32(where.encode(errors="replace"))][len(keys) : units]:
        key = hash((key, each)) & (1 << 62) - 1
        keys.append(key)
    return keys


def _with_sessions(requests: list[Request]) -> list[Request]:
    """A request belongs to the session of the longest earlier prompt that it goes on from."""
    branches: dict[int, set[int]] = {key: set() for request in requests for key in request.keys[-2:]}
    for request in requests:
        for key, following in pairwise(request.keys):
            if key in branches:
                branches[key].add(following)
    by_end: dict[int, int] = {}
    labelled = []
    for new_session, request in enumerate(requests):
        session = next((by_end[key] for key in reversed(request.keys[1:]) if key in by_end), new_session)
        for key in reversed(request.keys[-2:]):
            if len(branches[key]) > MAX_BRANCHES:
                break
            by_end[key] = session
        labelled.append(replace(request, session=session))
    return labelled


def _with_answers(requests: list[Request], unit: int) -> list[Request]:
    """A next prompt holds the answer if it holds the whole prompt and is long enough."""
    following: dict[int, Request] = {}
    answered = []
    for request in reversed(requests):
        later = following.get(request.session)
        following[request.session] = request
        end_tokens = request.tokens + request.answer_tokens
        if later and later.tokens >= end_tokens and shared_units(request.keys, later.keys) == len(request.keys):
            request = replace(request, answer_keys=later.keys[len(request.keys) : end_tokens // unit])
        answered.append(request)
    return answered[::-1]
