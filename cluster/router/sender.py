"""Sends a request to the pod that was planned, once."""

import asyncio
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp
from msgspec import json
from starlette.datastructures import Headers
from starlette.types import Scope

from cluster.protocol.hints import Hints
from cluster.protocol.pod_api import FAILED_HEADER, HINTS_HEADER, SUSPECT
from cluster.protocol.ranks import rank_ids
from cluster.router.checks.body import encode_body
from cluster.router.inflight import InflightRequests
from cluster.router.pod_watch import PodWatch
from cluster.router.response_ids import ResponseIds, not_stored
from cluster.router.retries import Outcome
from cluster.router.streams.relay import HOP_BY_HOP, PrefillReceipt, Relay
from cluster.routing.plan import Plan
from cluster.routing.request import RoutedRequest

TOKEN_BYTES = array("I").itemsize
NOT_FOR_PODS = HOP_BY_HOP | {"host", "content-length", "expect", "authorization", "x-api-key", "x-data-parallel-rank"}
NOT_FOR_PODS |= {"content-encoding"}  # the router has unpacked the body


class Sender:
    def __init__(
        self, http: aiohttp.ClientSession, inflight: InflightRequests, watch: PodWatch, response_ids: ResponseIds
    ) -> None:
        self._http = http
        self._inflight = inflight
        self._watch = watch
        self._response_ids = response_ids

    async def send(self, scope: Scope, request: RoutedRequest, plan: Plan, relay: Relay | PrefillReceipt) -> Outcome:
        """The pod's answer goes to the relay."""
        plan.hints.routing_s = time.monotonic() - request.arrived_at
        request.waited_s = request.waited_s or plan.hints.routing_s
        plan.hints.background = _is_background(request) and not plan.hints.decode_url
        plan.hints.hold_rest = relay.proxy_collects
        plan.hints.kept_alive = bool(request.keep_alive_s)
        inflight = self._inflight.open(plan.pod.id, plan.hints, request.prompts(plan.pod.render_settings))
        outcome: Outcome = "failed"
        try:
            outcome = await self._exchange(scope, request, plan, relay)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            outcome = "unreached"
        except (aiohttp.ClientError, TimeoutError):
            pass
        finally:
            self._inflight.close(inflight, served=outcome == "answered" and relay.succeeded)
        if outcome != "answered":
            for rank_id in rank_ids(plan.pod):
                self._watch.avoid(rank_id)
        return outcome

    @contextmanager
    def reserving(self, plan: Plan) -> Iterator[None]:
        """Counts the answer as its pod's load already, lest all the prompts now in prefill choose the same pod."""
        hints = Hints("", "", answer_tokens=plan.hints.answer_tokens, weight=plan.hints.weight)
        hints.context_tokens = plan.hints.context_tokens
        hints.scheduler_hints.request_class = plan.hints.scheduler_hints.request_class
        inflight = self._inflight.open(plan.pod.id, hints, prompts=[])
        try:
            yield
        finally:
            self._inflight.close(inflight, served=False)

    async def _exchange(
        self, scope: Scope, request: RoutedRequest, plan: Plan, relay: Relay | PrefillReceipt
    ) -> Outcome:
        query = scope["query_string"].decode("latin-1")
        url = plan.pod.url + request.path + (f"?{query}" if query else "")
        async with asyncio.timeout(None) as deadline:
            with self._watch.waiting_on(plan.pod, abort=lambda: deadline.reschedule(0)):
                reply = await self._http.request(
                    scope["method"],
                    url,
                    data=self._body(request, plan, relay) or None,  # a variable would keep it for the whole stream
                    headers=_headers(scope, plan),
                    allow_redirects=False,
                )
        async with reply:
            if reply.status == 401:  # the address is no longer this pod's
                return "unreached"
            self._watch.note_status(plan.pod.id, reply.status)
            if reply.headers.get(FAILED_HEADER) == SUSPECT:
                return "blamed"
            if FAILED_HEADER in reply.headers or (relay.started and not reply.ok):
                return "failed"
            with self._watch.waiting_on(plan.pod, abort=reply.close):
                if request.stored_id and reply.status == 404 and request.stored_id.encode() in await reply.read():
                    raise not_stored()
                await relay.pass_on(reply)
        return "answered"

    def _body(self, request: RoutedRequest, plan: Plan, relay: Relay | PrefillReceipt) -> bytes:
        """The client's bytes, after any token ids. It notes in the hints what those are."""
        body = request.raw
        hints = plan.hints
        resumer = relay.resumer
        our_fields: dict[str, object] = {}
        if resumer:
            our_fields["return_token_ids"] = True
        if self._response_ids.enabled and request.path == "/v1/responses":
            our_fields["request_id"] = self._response_ids.new(plan.pod.id, request.cache_tenant)
        if hints.decode_url and request.path == "/v1/responses":
            our_fields |= {"store": False, "background": False}
        if our_fields and request.body is not None:
            body = encode_body(request.body | our_fields)
        if resumer and resumer.tokens:
            hints.answered_tokens = len(resumer.tokens)
            hints.exact = False
            body = array("I", resumer.tokens).tobytes() + body
        rendering = request.renderings.get(plan.pod.render_settings)
        if rendering and rendering.token_ids and rendering.token_ids.tokenizer == plan.pod.tokenizer:
            hints.prompt_tokens = len(rendering.token_ids.ids) // TOKEN_BYTES
            hints.text_digest = rendering.token_ids.text_digest
            body = rendering.token_ids.ids + body
        return body


def _is_background(request: RoutedRequest) -> bool:
    return request.path == "/v1/responses" and bool(request.body and request.body.get("background"))


def _headers(scope: Scope, plan: Plan) -> list[tuple[str, str]]:
    clients = Headers(scope=scope).items()
    kept = [(name, value) for name, value in clients if name not in NOT_FOR_PODS and not name.startswith("x-warmpod-")]
    return [*kept, (HINTS_HEADER, json.encode(plan.hints).decode())]
