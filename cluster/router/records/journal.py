"""Makes one record of each request when it ends: for the access log, the recent list and the trace."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import msgpack
from redis import RedisError
from starlette.datastructures import MutableHeaders
from starlette.types import Scope

from cluster.index import leases
from cluster.index.schema import RECENT_REQUESTS, RECORDS_KEPT_S, Names, RequestRecord
from cluster.router.records.line_file import LineFile
from cluster.router.records.spans import Spans
from cluster.routing.request import RoutedRequest

REQUEST_ID_HEADER = "x-request-id"
CLIENT_LEFT = 499  # as nginx has it
WRITE_EVERY_S = 0.05
LONGEST_TEXT = 200


@dataclass
class JournalEntry:
    """The server and the handler fill it in as they learn more."""

    request_id: str
    route: str
    span: Any
    began_at: float = field(default_factory=time.monotonic)
    tenant: str | None = None  # its name, if the key was good
    request: RoutedRequest | None = None
    status: int = CLIENT_LEFT  # until the client has been sent one
    error: str | None = None
    whole: bool = False  # the client was sent the answer's end


class Journal:
    def __init__(self, access_log: str | None, spans: Spans) -> None:
        self.spans = spans
        self._file = LineFile(access_log) if access_log else None
        self._unsent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self._added, self._sending = asyncio.Event(), False

    @property
    def busy(self) -> bool:
        return bool(self._unsent or self._sending or (self._file and self._file.busy))

    @property
    def problems(self) -> list[str]:
        return list(filter(None, [self._file.problem if self._file else None, self.spans.problem]))

    def begin(self, scope: Scope) -> JournalEntry:
        """Ray Serve has given the request an id unless the client did, and puts it on the answer too."""
        headers, route = MutableHeaders(scope=scope), scope["path"][:LONGEST_TEXT]
        request_id = headers.get(REQUEST_ID_HEADER, "")[:LONGEST_TEXT]
        return JournalEntry(request_id, route, self.spans.begin(f"{scope['method']} {route}", headers))

    def end(self, entry: JournalEntry) -> None:
        record = _record(entry)
        if entry.span:
            self.spans.end(entry.span, record)
        if self._file:
            self._file.add(record)
        self._unsent.append(record)
        self._added.set()

    async def keep_recent(self, redis: leases.Client, names: Names) -> None:
        while leases.not_cancelled():
            await self._added.wait()
            self._added.clear()
            with suppress(RedisError, OSError):  # the mirror reports it
                await self.send_recent(redis, names)
            await asyncio.sleep(WRITE_EVERY_S)

    async def send_recent(self, redis: leases.Client, names: Names) -> None:
        if not self._unsent:
            return
        pipe = redis.pipeline().lpush(names.recent, *map(msgpack.encode, self._unsent))
        pipe.ltrim(names.recent, 0, RECENT_REQUESTS - 1).expire(names.recent, RECORDS_KEPT_S)
        self._unsent.clear()
        self._sending = True
        try:
            await pipe.execute()
        finally:
            self._sending = False


def _record(entry: JournalEntry) -> RequestRecord:
    request, total_s = entry.request or RoutedRequest(), time.monotonic() - entry.began_at
    record = RequestRecord(
        at=time.time(),
        request_id=entry.request_id,
        tenant=entry.tenant,
        model=request.model and request.model[:LONGEST_TEXT],
        route=entry.route,
        status=entry.status,
        error=_error(entry, request),
        total_s=round(total_s, 6),
    )
    if request.prefilled:
        record.prefill_pod = request.prefilled.pod.id
    if not (attempt := request.attempt):
        return record
    record.model = record.model or next(iter(attempt.pod.names), attempt.pod.model)
    record.pod, record.reason = attempt.pod.id, attempt.hints.reason
    record.predicted_tokens = attempt.hints.predicted_tokens
    if not (summary := attempt.summary):
        return record
    record.prompt_tokens, record.cached_tokens = summary.prompt_tokens, summary.cached_tokens
    record.output_tokens, record.miss = summary.output_tokens, summary.miss
    if summary.queue_s is not None and summary.prefill_s is not None and summary.decode_s is not None:
        elsewhere_s = request.prefilled.took_s if request.prefilled else 0
        record.queue_s = round(attempt.hints.routing_s - elsewhere_s + summary.queue_s, 6)
        record.prefill_s, record.decode_s = round(elsewhere_s + summary.prefill_s, 6), round(summary.decode_s, 6)
    return record


def _error(entry: JournalEntry, request: RoutedRequest) -> str | None:
    """An engine's own message is left out, since it can quote the prompt."""
    if error := entry.error or request.broken_by:
        return error[:LONGEST_TEXT]
    if not (entry.whole or (request.attempt and request.attempt.summary)):
        return "The client left."
    return "The engine refused the request." if entry.status >= 400 else None
