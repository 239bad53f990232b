"""The story of one inference request: check, limit, queue, tokenize, plan, send, retry."""

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.types import Scope, Send

from cluster.config.classes import CLASS_HEADER, WINDOW_HEADER
from cluster.protocol.stream_handoff import CARRIED_ROUTES, OVERTAKING_S, until_disconnected
from cluster.router.admission import AdmissionQueues, QueuedRequest
from cluster.router.checks.reader import RequestReader
from cluster.router.checks.routes import pods_with_route
from cluster.router.live_fleet import LiveFleet
from cluster.router.records.recorder import Recorder
from cluster.router.refusal import NO_POD, Refusal
from cluster.router.response_ids import not_stored
from cluster.router.retries import Failures, Retries
from cluster.router.sender import Sender
from cluster.router.streams.handoff import StreamPaths
from cluster.router.streams.relay import BROKEN, PrefillReceipt, Relay
from cluster.router.tenant_limits import TenantLimits
from cluster.routing.plan import Plan, Planner
from cluster.routing.request import Attempt, Prefilled, RoutedRequest
from cluster.routing.split import tell_decode_pod

BATCH_RENDERINGS = 2  # at once, so that a job's burst of long prompts keeps no other class from being tokenized


@dataclass
class Handler:
    reader: RequestReader
    limits: TenantLimits
    queues: AdmissionQueues
    fleet: LiveFleet
    planner: Planner
    sender: Sender
    retries: Retries
    recorder: Recorder | None
    streams: StreamPaths
    _batch_renderings: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(BATCH_RENDERINGS))

    async def read(self, client: Request, tenant: str | None) -> RoutedRequest:
        """Call `handle` next, which frees the body."""
        request = await self.reader.read(client, tenant)
        if request.path in CARRIED_ROUTES and request.body and request.body.get("stream") is True:
            request.keep_alive_s = self.fleet.ready_for(request.model).keep_alive_s
        return request

    async def handle(self, client: Request, request: RoutedRequest, send: Send) -> None:
        """It raises a `Refusal` only while it has sent nothing."""
        answering = asyncio.create_task(self.answer(client.scope, request, send))
        leaving = asyncio.create_task(until_disconnected(client.receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if request.carried:  # the proxy may leave with the whole stream before the pod's summary is here
                await asyncio.wait([answering], timeout=OVERTAKING_S)
        finally:
            leaving.cancel()
            answering.cancel()  # this closes the connection to the pod, which stops the engine's work
            self.reader.release(request)
        with suppress(asyncio.CancelledError):
            await answering

    async def answer(self, scope: Scope, request: RoutedRequest, send: Send) -> None:
        needs_no_engine = scope["method"] != "POST" or request.path.endswith("/cancel")
        if needs_no_engine and not request.body_bytes:
            return await self._forward(scope, request, send, on_committed=request.drop_body)
        priority = request.priority if request.priority and self.fleet.has_priorities(request.model) else 0
        queued = QueuedRequest(request.tenant, request.weight, request.body_bytes, request.request_class, priority)
        async with self.limits.admission(request), self.queues.of(request.model).admission(queued) as uncount_body:

            def free_body() -> None:
                request.drop_body()
                uncount_body()

            if not needs_no_engine:
                async with self._batch_renderings if request.request_class == "batch" else nullcontext():
                    await self.reader.tokenize(request)
            await self._forward(scope, request, send, on_committed=free_body)

    def headers_for(self, request: RoutedRequest) -> dict[str, str]:
        """For whatever answer it gets."""
        headers = {CLASS_HEADER: str(request.request_class)} | self.limits.headers(request.tenant, request.path)
        if request.request_class == "batch":
            window = self.queues.of(request.model).batch_window(request.tenant)
            headers[WINDOW_HEADER] = str(window * self.fleet.count_routers())
        return headers

    async def _forward(
        self, scope: Scope, request: RoutedRequest, send: Send, on_committed: Callable[[], None]
    ) -> None:
        resumer = self.streams.resumer_for(request)
        relay = Relay(send, request, resumer, self.streams.hands_off(scope, request, resumer), on_committed)
        try:
            await self._send_until_answered(scope, request, relay)
        except Refusal as refusal:
            if not relay.started:
                raise
            why_not_resumed = f" {refusal}" if refusal.status == 503 else ""  # a 502 only says that pods failed
            request.broken_by = BROKEN + why_not_resumed
            await relay.break_off(request.path)

    async def _send_until_answered(self, scope: Scope, request: RoutedRequest, relay: Relay) -> None:
        failures = self.retries.begin(request)
        while True:
            plan = self._plan(request, failures)
            if plan.prefill:
                request.prefilled = await self._prefill(scope, request, plan, failures)
            if request.prefilled:
                tell_decode_pod(plan.hints, plan.pod, request.prefilled, request.prompt_tokens)
            request.attempt = Attempt(plan.pod, plan.hints)
            request.sendings += 1
            outcome = await self.sender.send(scope, request, plan, relay)
            if outcome == "answered":
                return
            self.retries.note_failure(request, failures, plan.pod, outcome)
            if relay.has_last_token:
                return await relay.complete()
            self.retries.allow_another(request, failures, relay.can_move)
            relay.restart()

    async def _prefill(self, scope: Scope, request: RoutedRequest, plan: Plan, failures: Failures) -> Prefilled:
        """If the prefill pod fails, the pod that answers computes the prompt."""
        assert plan.prefill
        pod = plan.prefill.pod
        hints = plan.prefill.hints
        receipt = PrefillReceipt()
        began_at = time.monotonic()
        with self.sender.reserving(plan):
            outcome = await self.sender.send(scope, request, plan.prefill, receipt)
        if outcome != "answered":
            self.retries.note_failure(request, failures, pod, outcome)
            self.retries.allow_another(request, failures, can_move=True)
        cached_tokens = receipt.summary.cached_tokens if receipt.summary else plan.hints.predicted_tokens
        return Prefilled(pod, hints, receipt.succeeded, cached_tokens, time.monotonic() - began_at, receipt.summary)

    def _plan(self, request: RoutedRequest, failures: Failures) -> Plan:
        if request.pinned:
            plan = self._plan_pinned(request, failures)
        else:
            ready = self.fleet.ready_for(request.model, request.request_class)
            plan = self.planner.plan(request, pods_with_route(request.path, ready, ready.load), failures.pods)
        if plan is None:
            raise Refusal(503, NO_POD)
        self.planner.remember(request, plan)
        self.limits.planned(request, (plan.prefill or plan).hints.predicted_tokens)
        if self.recorder and not failures.pods:
            self.recorder.note(request, plan)
        return plan

    def _plan_pinned(self, request: RoutedRequest, failures: Failures) -> Plan | None:
        """A draining pod still has its stored responses."""
        pod = self.fleet.mirror.pods.get(request.pinned or "")
        if request.stored_id and pod is None:
            raise not_stored()
        if pod is None or not (pod.info.state == "ready" or request.stored_id):
            raise Refusal(404, f"No ready pod has the id {request.pinned}.")
        if pod.info.id in failures.pods:
            return None
        ready = self.fleet.ready_for(request.model, request.request_class)
        return self.planner.plan_among(request, ready, [pod.info], compared=ready.infos)
