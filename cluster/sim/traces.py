"""Reads a trace: a request on each line, or coding agents' conversations."""

import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from cluster.errors import WarmpodError
from cluster.routing.expect import shared_units
from cluster.routing.placement import SYSTEM_END, Anchor
from cluster.sim.files import json_files, json_records
from cluster.sim.request import Count, Request, Size, Time, Trace, chained, checked
from cluster.sim.trace_lines import read_lines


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


def read_trace(path: Path, block_tokens: int | None = None, time_unit_s: float | None = None) -> Trace:
    """A file, or a folder of them. The units are for lines that do not give their own."""
    records = chain.from_iterable(map(json_records, json_files(path)))
    first = next(records, None)
    if first is None:
        raise WarmpodError(f"{path} holds no requests")
    records = chain([first], records)
    if isinstance(first[1], dict) and "requests" in first[1]:
        trace = _read_conversations(records)
    else:
        trace = read_lines(records, block_tokens, time_unit_s)
    trace.sessions = [_with_answers(session, trace.unit_tokens) for session in trace.sessions if session]
    if not trace.sessions:
        raise WarmpodError(f"{path} holds no requests")
    return trace


def _read_conversations(records: Iterable[tuple[str, Any]]) -> Trace:
    """Each has ids of its own."""
    trace = Trace(0, [], timed=False)
    for where, record in records:
        conversation = checked(where, record, _Conversation)
        if trace.sessions and conversation.block_size != trace.unit_tokens:
            raise WarmpodError(f"{where}: block_size differs from the {trace.unit_tokens} before it")
        trace.unit_tokens = conversation.block_size
        turns = _turns(where, conversation, conversation.block_size, 0, count())
        trace.sessions.append(sorted(turns, key=lambda request: request.at_s))
    return trace


def _turns(
    where: str, parent: _Conversation | _Turn, unit: int, start_s: float, sessions: Iterator[int]
) -> Iterator[Request]:
    anchors = (Anchor(parent.tool_tokens + parent.system_tokens, SYSTEM_END),)
    session = next(sessions)
    ids: list[int] = []
    keys = array("q")
    for number, turn in enumerate(parent.requests or (), 1):
        place = f"{where}, request {number}"
        if turn.requests is not None:
            yield from _turns(place, turn, unit, start_s + turn.t, sessions)
            continue
        repeated = len(ids) if turn.hash_ids[: len(ids)] == ids else 0  # most turns repeat the one before
        keys = _keys(place, turn.tokens, unit, turn.hash_ids, keys[:repeated])
        ids = turn.hash_ids
        yield Request(start_s + turn.t, turn.tokens, max(turn.out, 1), keys, anchors, session, turn.api_time or 0)


def _keys(where: str, tokens: int, unit: int, ids: list[int], known: "array[int]") -> "array[int]":
    """`known` are the first of them."""
    if not tokens:
        raise WarmpodError(f"{where}: it has no prompt tokens (`in`)")
    units = tokens // unit
    if not units - 1 <= len(ids) <= units + 1:
        raise WarmpodError(f"{where}: {len(ids)} hash_ids do not fit {tokens} tokens in blocks of {unit}")
    known = known[:units]
    new_ids = [*ids, zlib.crc32(where.encode(errors="replace"))][len(known) : units]
    return known + chained(new_ids, known[-1] if known else 0)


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
