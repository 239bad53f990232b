"""Reads traces with a request on each line: Mooncake's, ours and aiperf's, which extend it, and Qwen-Bailian's."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from cluster.errors import WarmpodError
from cluster.routing.cost import USUAL_ANSWER_TOKENS
from cluster.routing.placement import Anchor
from cluster.sim.request import MAX_TOKENS, Count, Request, Size, Time, Trace, chained, checked
from cluster.sim.sessions import with_sessions

MOONCAKE_BLOCK_TOKENS = 512
FINE_BLOCK_TOKENS = 16  # Bailian's, and that of a trace with no hashes
MILLISECOND_S = 0.001
SPACING_S = 1  # between sessions whose starts are not given
ANSWER_TOKENS_PER_S = 50  # for the end of an answer, from which a `delay` counts
EPOCH_S = range(10**9, 10**10)  # the years 2001 to 2286
EPOCH_MS = range(10**12, 10**13)
MAX_LIKELY_RATE = 100  # requests a second; above it, times with fractions are more likely seconds than milliseconds
TEXT_FIELDS = {"messages", "payload", "prompt", "input", "text_input"}
Name = str | int | None


class _Line(Struct):
    input_length: Size
    output_length: Count | None = None
    timestamp: Time | None = None
    hash_ids: list[int] = field(default_factory=list)
    # Ours.
    block_size: Size | None = None
    anchors: list[tuple[Count, Annotated[float, Meta(ge=0, le=1)]]] = field(default_factory=list)
    tenant: Name = None
    model: Name = None
    duration_ms: Time = 0
    habit: str | None = None
    habit_end: Count = 0
    # aiperf's.
    session_id: Name = None
    delay: Time | None = None
    # Bailian's.
    chat_id: int | None = None
    parent_chat_id: int | None = None

    @property
    def is_bailians(self) -> bool:
        return self.chat_id is not None

    @property
    def answer_tokens(self) -> int:
        return USUAL_ANSWER_TOKENS if self.output_length is None else max(self.output_length, 1)


@dataclass(slots=True)
class _Row:
    where: str
    line: _Line  # without its ids, which take five times the memory of the keys
    root: int  # tenants and models share no key
    keys: "array[int]"  # one for each id


def read_lines(records: Iterable[tuple[str, Any]], block_tokens: int | None, time_unit_s: float | None) -> Trace:
    rows = [_row(where, record) for where, record in records]
    unit_tokens = _block_tokens(rows, block_tokens)
    has_clock = any(row.line.timestamp is not None for row in rows)
    reader = _Reader(unit_tokens, time_unit_s or _time_unit_s(rows), has_clock)
    requests = sorted(map(reader.request, rows), key=lambda request: request.at_s)
    if all(row.line.session_id is None and not row.line.is_bailians for row in rows):
        requests = with_sessions(requests)
    assumptions = list(reader.assumptions)
    if any(row.line.output_length is None for row in rows):
        assumptions.append(f"An answer with no output_length has {USUAL_ANSWER_TOKENS} tokens.")
    if len({row.line.model for row in rows}) > 1:
        assumptions.append("The trace has several models. They share the pods here, but no prefix.")
    return Trace(unit_tokens, [requests], timed=True, assumptions=assumptions)


def _row(where: str, record: Any) -> _Row:
    if isinstance(record, dict) and "input_length" not in record and record.keys() & TEXT_FIELDS:
        raise WarmpodError(f"{where}: it holds text, and no input_length. `warmpod trace` makes a trace of requests")
    line = checked(where, record, _Line)
    root = 0
    if line.tenant is not None or line.model is not None:
        root = int.from_bytes(hashlib.sha256(ascii((line.tenant, line.model)).encode()).digest()[:7])
    keys = chained(line.hash_ids, root)
    line.hash_ids = []
    return _Row(where, line, root, keys)


def _block_tokens(rows: list[_Row], given: int | None) -> int:
    first = rows[0]
    is_fine = first.line.is_bailians or not any(row.keys for row in rows)
    usual = given or (FINE_BLOCK_TOKENS if is_fine else MOONCAKE_BLOCK_TOKENS)
    block_tokens = first.line.block_size or usual
    if given and given != block_tokens:
        raise WarmpodError(f"{first.where}: its block_size is {block_tokens}, but --trace-block-tokens is {given}")
    for row in rows:
        if row.line.is_bailians != first.line.is_bailians:
            raise WarmpodError(f"{row.where}: lines with a chat_id and lines without one have different units")
        if (row.line.block_size or usual) != block_tokens:
            raise WarmpodError(f"{row.where}: block_size differs from that of {first.where}")
        _check_ids(row, block_tokens)
    return block_tokens


def _check_ids(row: _Row, block_tokens: int) -> None:
    line = row.line
    blocks = line.input_length // block_tokens
    may_be_a_prefix = not row.keys or line.session_id is not None  # aiperf takes the rest for new text
    if len(row.keys) > blocks + 1 or (len(row.keys) < blocks - 1 and not may_be_a_prefix):
        fact = f"{len(row.keys)} hash_ids do not fit {line.input_length} tokens in blocks of {block_tokens}"
        remedy = "" if line.block_size else ". Give the tokens of a block as --trace-block-tokens"
        raise WarmpodError(f"{row.where}: {fact}{remedy}")


def _time_unit_s(rows: list[_Row]) -> float:
    """That of the format, unless the timestamps speak against it."""
    times = [row.line.timestamp for row in rows if row.line.timestamp is not None]
    first = min(times, default=0)
    span_s = (max(times, default=0) - first) * MILLISECOND_S
    if rows[0].line.is_bailians:
        if int(first) not in EPOCH_MS:
            return 1
        doubt = "Bailian's are in seconds, but these look like milliseconds since 1970"
    elif int(first) in EPOCH_S:
        doubt = "this format's are in milliseconds, but these look like seconds since 1970"
    elif any(time % 1 for time in times) and 0 < span_s < (len(times) - 1) / MAX_LIKELY_RATE:
        doubt = f"they have fractions, and as milliseconds they give {(len(times) - 1) / span_s:,.0f} requests a second"
    else:
        return MILLISECOND_S
    raise WarmpodError(
        f"{rows[0].where}: the unit of the timestamps is unclear: {doubt}. Give --trace-time-unit s or ms"
    )


class _Reader:
    """It takes the rows in the file's order, which is that of a session's turns."""

    def __init__(self, unit_tokens: int, time_unit_s: float, has_clock: bool) -> None:
        self.assumptions: dict[str, None] = {}
        self._unit_tokens = unit_tokens
        self._time_unit_s = time_unit_s
        self._has_clock = has_clock
        self._new_sessions = count()
        self._new_ids: Iterator[int] = count(1 << 60)  # for text that no other session has
        self._chat_sessions: dict[int | None, int] = {}
        self._last_turns: dict[tuple[int, Name], Request] = {}

    def request(self, row: _Row) -> Request:
        line = row.line
        before = self._last_turns.get((row.root, line.session_id))
        session = before.session if before else self._session(line)
        tokens, keys = self._prompt(row, before)
        took_s = line.duration_ms * MILLISECOND_S
        if line.session_id is not None and not took_s:
            took_s = line.answer_tokens / ANSWER_TOKENS_PER_S
        request = Request(
            self._at_s(row, before, session),
            tokens,
            line.answer_tokens,
            keys,
            anchors=tuple(Anchor(*each) for each in line.anchors),
            session=session,
            took_s=took_s,
            habit=line.habit,
            habit_end=min(line.habit_end, tokens),
        )
        if line.session_id is not None:
            self._last_turns[row.root, line.session_id] = request
        return request

    def _session(self, line: _Line) -> int:
        session = self._chat_sessions.get(line.parent_chat_id)
        if session is None:
            session = next(self._new_sessions)
        if line.is_bailians:
            self._chat_sessions[line.chat_id] = session
        return session

    def _at_s(self, row: _Row, before: Request | None, session: int) -> float:
        line = row.line
        if line.timestamp is not None:
            return line.timestamp * self._time_unit_s
        if before:
            self.assumptions[f"A delay follows an answer of {ANSWER_TOKENS_PER_S} tokens a second."] = None
            return before.at_s + before.took_s + (line.delay or 0) * self._time_unit_s
        if self._has_clock:
            raise WarmpodError(f"{row.where}: it has no timestamp and follows no turn, while other lines have one")
        self.assumptions[f"The trace has no timestamps, so its sessions start {SPACING_S} s apart."] = None
        return session * SPACING_S

    def _prompt(self, row: _Row, before: Request | None) -> tuple[int, "array[int]"]:
        """aiperf sends a later turn's input after the session so far. An input that begins as that does holds it."""
        tokens = row.line.input_length
        keys = row.keys
        if before and not (keys and before.keys and keys[0] == before.keys[0]):
            self.assumptions["A later turn's input_length is added to its session's prompts and answers so far."] = None
            tokens += before.tokens + before.answer_tokens
            keys = array("q", before.keys)
        elif not keys and tokens >= self._unit_tokens:
            self.assumptions["A prompt with no hash_ids shares nothing with other sessions."] = None
        if tokens > MAX_TOKENS:
            raise WarmpodError(f"{row.where}: its session has grown past {MAX_TOKENS:,} tokens")
        units = tokens // self._unit_tokens
        del keys[units:]
        keys += chained(islice(self._new_ids, units - len(keys)), keys[-1] if keys else row.root)
        return tokens, keys
