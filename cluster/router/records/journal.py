"""Writes each request down when it ends: in the access log, the usage, the totals, the recent list and the trace."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import convert
from starlette.datastructures import MutableHeaders
from starlette.types import Scope

from cluster.config.classes import RequestClass
from cluster.index import leases
from cluster.index.counters import TOKEN_GAP_BOUNDS, TTFT_BOUNDS, Counters, Service, one_in_bucket
from cluster.index.schema import RENEW_S, Outcome, RequestRecord, RunningRequest
from cluster.protocol.pod_api import REQUEST_ID_HEADER
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.summary import END_WAIT_S, LateSummary, Summary
from cluster.router.checks.routes import RENDERED_ROUTES
from cluster.router.records.engine_errors import EngineError, error_in_body, error_in_events
from cluster.router.records.late_summaries import LateSummaries
from cluster.router.records.line_file import LineFile
from cluster.router.records.recorder import Recorder
from cluster.router.records.shared_records import SharedRecords
from cluster.router.records.spans import Spans
from cluster.router.records.usage import Usage
from cluster.router.tenant_limits import TenantLimits, cost_of
from cluster.routing.request import Attempt, RoutedRequest

CLIENT_LEFT = 499  # as nginx has it
LEFT = "The client left."
MAX_TEXT_CHARS = 200
# How the routes that run no model begin. Clients call them all the time, so only the log and the traces have them.
LOOKUPS = ("/v1/models", "/v1/responses/", "/v1/messages/count_tokens", "/tokenize", "/detokenize")


@dataclass(eq=False)
class JournalEntry:
    """The server and the handler fill it in as they learn more."""

    request_id: str
    route: str
    span: Any
    began_at: float = field(default_factory=time.monotonic)
    tenant: str | None = None  # its name, if the key was good
    usual_class: RequestClass | None = None  # its tenant's, for a request whose body was refused
    request: RoutedRequest | None = None
    status: int = CLIENT_LEFT  # until the client has been sent one
    error: str | None = None
    whole: bool = False  # the client was sent the answer's end
    engine_error: EngineError | None = None

    def note_sent(self, body: bytes, is_last: bool) -> None:
        """Call it for each part of the answer's body."""
        self.whole = is_last
        if self.error or self.engine_error:
            return
        if self.status >= 400:
            self.engine_error = error_in_body(self.status, body)
        elif not is_last:
            self.engine_error = error_in_events(body)


class Journal:
    def __init__(
        self,
        access_log: str | None,
        spans: Spans,
        usage: Usage,
        shared: SharedRecords,
        late: LateSummaries,
        limits: TenantLimits,
        recorder: Recorder | None,
        served_name: Callable[[str | None], str],
    ) -> None:
        self._limits = limits
        self._recorder = recorder
        self._served_name = served_name
        self.spans = spans
        self.usage = usage
        self.shared = shared
        self._late = late
        self._file = LineFile(access_log) if access_log else None
        self._asking: set[asyncio.Task[None]] = set()
        self._running: set[JournalEntry] = set()

    @property
    def busy(self) -> bool:
        return bool(self._asking or self._late.busy or self.usage.busy or (self._file and self._file.busy))

    @property
    def problems(self) -> list[str]:
        return list(filter(None, [self._file.problem if self._file else None, self.spans.problem, self.usage.problem]))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.spans.run())
            tasks.create_task(self.usage.run())
            tasks.create_task(self.shared.run())
            tasks.create_task(self._share_running())
            tasks.create_task(self._late.keep_claiming(self._add_claimed))

    async def close(self) -> None:
        """Call it after the last request."""
        if self._asking:
            await asyncio.wait(self._asking, timeout=END_WAIT_S)
        await asyncio.gather(self.usage.save(), self.shared.write(), asyncio.to_thread(self.spans.close))

    def begin(self, scope: Scope) -> JournalEntry:
        """Ray Serve has given the request an id unless the client did, and puts it on the answer too."""
        headers = MutableHeaders(scope=scope)
        route = scope["path"][:MAX_TEXT_CHARS]
        request_id = headers.get(REQUEST_ID_HEADER, "")[:MAX_TEXT_CHARS]
        entry = JournalEntry(request_id, route, self.spans.begin(f"{scope['method']} {route}", headers))
        if scope["method"] == "POST" and not route.startswith(LOOKUPS):
            self._running.add(entry)
        return entry

    def end(self, entry: JournalEntry) -> None:
        self._running.discard(entry)
        request = entry.request or RoutedRequest()
        record = _record(entry, request)
        attempt = request.attempt
        if attempt and not (entry.whole or entry.error or request.broken_by):
            task = asyncio.create_task(self._add_abandoned(record, entry.span, request, attempt))
            self._asking.add(task)
            task.add_done_callback(self._asking.discard)
        else:
            self._add(record, entry.span, request, _fill_in(record, request))

    async def _share_running(self) -> None:
        """No request pays for a write of its own, and an idle router writes nothing."""
        shared: list[RunningRequest] = []
        while leases.not_cancelled():
            await asyncio.sleep(RENEW_S)
            if self._running or shared:
                shared = list(map(_as_running, self._running))
                await self.shared.put_running(shared)

    async def _add_abandoned(self, record: RequestRecord, span: Any, request: RoutedRequest, attempt: Attempt) -> None:
        """A summary that came with the answer may be that of its first prompts only."""
        if not attempt.hints.background:
            attempt.summary = await self._late.of_ticket(attempt.pod, attempt.hints.ticket) or attempt.summary
        self._add(record, span, request, _fill_in(record, request))

    def _add_claimed(self, pod: PodInfo, late: LateSummary) -> None:
        record = RequestRecord(
            at=time.time(),
            request_id=late.request_id[:MAX_TEXT_CHARS],
            tenant=late.tenant,
            request_class=late.request_class,
            route=late.route[:MAX_TEXT_CHARS],
            status=200,
            outcome="answered",
            pod=pod.id,
            total_s=round(late.total_s, 6),
        )
        self._add(record, None, RoutedRequest(), _take_counts(record, late.summary, None))

    def _add(self, record: RequestRecord, span: Any, request: RoutedRequest, counters: Counters) -> None:
        """Nothing is counted in any other place, so they all agree."""
        if span:
            self.spans.end(span, record)
        if self._file:
            self._file.add(record)
        if self._recorder:
            self._recorder.add(request.trace_lines, record)
        tokens = record.prompt_tokens or 0, record.cached_tokens or 0, record.output_tokens or 0
        if record.prompt_tokens and record.tenant and record.model:
            self.usage.add(record.at, record.tenant, record.model, (1, *tokens))
        self._limits.settle(record.tenant, request.booked_tokens, cost_of(*tokens))
        if record.route.startswith(LOOKUPS):
            return
        counters.outcomes = {str(record.outcome): 1}
        by_cause = counters.computed | counters.habits
        counters.causes = {f"{record.tenant} {cause}": count for cause, count in by_cause.items()}
        if record.request_class and record.route in RENDERED_ROUTES:
            model = record.model if record.prompt_tokens else self._served_name(record.model)
            counters.service = {f"{record.tenant} {record.request_class} {model}": _service(record)}
        self.shared.add(record, counters)


def _as_running(entry: JournalEntry) -> RunningRequest:
    running = RunningRequest(
        at=time.time(),
        request_id=entry.request_id,
        tenant=entry.tenant,
        request_class=entry.usual_class,
        user=None,
        model=None,
        pod=None,
        total_s=time.monotonic() - entry.began_at,
    )
    if request := entry.request:
        running.request_class = request.request_class
        running.user = request.user
        running.model = request.model and request.model[:MAX_TEXT_CHARS]
        running.pod = request.attempt.pod.id if request.attempt else None
    return running


def _record(entry: JournalEntry, request: RoutedRequest) -> RequestRecord:
    record = RequestRecord(
        at=time.time(),
        request_id=entry.request_id,
        tenant=entry.tenant,
        request_class=request.request_class if entry.request else entry.usual_class,
        user=request.user,
        model=request.model and request.model[:MAX_TEXT_CHARS],
        route=entry.route,
        status=entry.status,
        error=_error(entry, request),
        total_s=round(time.monotonic() - entry.began_at, 6),
    )
    record.outcome = _outcome(entry, record.error)
    if request.prefilled:
        record.prefill_pod = request.prefilled.pod.id
    if not (attempt := request.attempt):
        return record
    record.model = record.model or next(iter(attempt.pod.names), attempt.pod.model)
    record.pod = attempt.pod.id
    record.retries = request.sendings - 1
    if record.retries or (request.prefilled and not request.prefilled.saved):
        record.retry_s = round(attempt.hints.routing_s - request.waited_s - _prefill_pod_s(request), 6)
    record.reason = attempt.hints.reason
    record.predicted_tokens = attempt.hints.predicted_tokens
    return record


def _prefill_pod_s(request: RoutedRequest) -> float:
    """The time on a prefill pod that failed is a retry's."""
    return request.prefilled.took_s if request.prefilled and request.prefilled.saved else 0


def _fill_in(record: RequestRecord, request: RoutedRequest) -> Counters:
    """Gives the record its pod's figures, and returns its part of the totals."""
    attempt = request.attempt
    if not (attempt and attempt.summary and attempt.summary.prompt_tokens):
        return Counters()
    summary = attempt.summary
    if summary.queue_s is not None and summary.prefill_s is not None and summary.decode_s is not None:
        elsewhere_s = _prefill_pod_s(request)
        record.queue_s = round(attempt.hints.routing_s - elsewhere_s - (record.retry_s or 0) + summary.queue_s, 6)
        record.prefill_s = round(elsewhere_s + summary.prefill_s, 6)
        record.decode_s = round(summary.decode_s, 6)
    return _take_counts(record, summary, request.prefilled.summary if request.prefilled else None)


def _take_counts(record: RequestRecord, summary: Summary, of_prefill_pod: Summary | None) -> Counters:
    record.model = summary.model or record.model
    record.prompt_tokens = summary.prompt_tokens
    record.cached_tokens = summary.cached_tokens
    record.output_tokens = summary.output_tokens
    record.miss = summary.miss
    record.preemptions = summary.preemptions
    record.token_gap_s = summary.token_gap_s and round(summary.token_gap_s, 6)
    counters = convert(summary.counts, Counters)
    record.ttft_s = round(counters.ttft_s, 6) if counters.requests else None
    if summary.is_counted_by_prefill_pod and of_prefill_pod:
        record.miss = of_prefill_pod.miss
        counters += convert(of_prefill_pod.counts, Counters)
    record.computed = counters.computed
    record.habits = counters.habits
    return counters


def _service(record: RequestRecord) -> Service:
    service = Service(requests=1, preemptions=record.preemptions or 0, retries=record.retries)
    service.errors = int(record.outcome == "error")
    service.invalid = int(record.outcome == "invalid")
    service.refusals = int(record.outcome == "refused")
    if record.ttft_s is not None:
        service.ttft_s = record.ttft_s
        service.ttft_buckets = one_in_bucket(TTFT_BOUNDS, record.ttft_s)
    if record.token_gap_s is not None:
        service.token_gap_s = record.token_gap_s
        service.token_gap_buckets = one_in_bucket(TOKEN_GAP_BOUNDS, record.token_gap_s)
    return service


def _error(entry: JournalEntry, request: RoutedRequest) -> str | None:
    if error := entry.error or request.broken_by:
        return error[:MAX_TEXT_CHARS]
    if entry.engine_error:
        return entry.engine_error.cause
    if not (entry.whole or (request.attempt and request.attempt.summary)):
        return LEFT
    return None


def _outcome(entry: JournalEntry, error: str | None) -> Outcome:
    status = entry.engine_error.status if entry.engine_error else entry.status
    if status == 429:
        return "refused"
    if 400 <= status < CLIENT_LEFT:
        return "invalid"
    if error == LEFT:
        return "left"
    return "error" if error else "answered"
