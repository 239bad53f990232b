"""What stands in front of vLLM's API app: it admits only routers, and applies their hints."""

import secrets
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import aiohttp
from msgspec import json, msgpack
from msgspec.structs import replace
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.config.patching import replace_name
from cluster.pod.crashes import Crashes
from cluster.pod.flow import Flow
from cluster.pod.hand_over import take_over
from cluster.pod.meter import Meter
from cluster.pod.metered_answer import MeteredAnswer
from cluster.pod.prefill_leg import PrefillLeg, stop_after_prompt
from cluster.pod.rank import Rank, pod_gauges
from cluster.pod.records import Records
from cluster.pod.stream_handoff import HeldStreams
from cluster.pod.tracker import TrackedRequest
from cluster.prefix.keys import clients_salt, engine_salt
from cluster.protocol import pod_api
from cluster.protocol.handed_ids import text_digest
from cluster.protocol.hints import NO_RESTORE, SCHEDULER_HINTS, Hints, decode_hints
from cluster.protocol.pod_api import (
    FAILED_HEADER,
    HINTS_HEADER,
    INTERNAL_FIELDS,
    REQUEST_ID_HEADER,
    SIGNATURE_HEADER,
    SUSPECT,
    TOKEN_HEADER,
)
from cluster.protocol.pod_client import pod_client
from cluster.protocol.ranks import split_path
from cluster.protocol.stream_handoff import REST_PATH
from cluster.routing.cost import USUAL_ANSWER_TOKENS

DIRECT = "(direct)"  # in place of a router's id, for a client of an external pod's own port
current_request: ContextVar[TrackedRequest | None] = ContextVar("request", default=None)
_current_rank: ContextVar[Rank] = ContextVar("rank")


class Front:
    def __init__(self, engine: Any, secret: str, flow: Flow, resumes: bool = True) -> None:
        """Call `attach` before the first request."""
        self._engine = engine
        self._secret = secret
        self._flow = flow
        self._resumes = resumes
        self._crashes = Crashes(engine)
        self._meter = Meter(engine)
        self._held_streams = HeldStreams()
        self.own_salt: Callable[[Any], str | None] = attrgetter("cache_salt")  # of a request, before its tenant's
        # vLLM lets no plugin edit a request. Every route reaches the engine by this call, with its parameters final.
        replace_name(engine.engine_core, "add_request_async", self._submit)

    def attach(self, app: ASGIApp, ranks: Sequence[Rank]) -> None:
        """The self-test attaches its own first, so that its requests are in no count of the pod's."""
        self._app = app
        self._ranks = {rank.core.rank: rank for rank in ranks}
        self._records = {rank.core.rank: Records(rank.tracker, self._meter, rank.read_reports) for rank in ranks}
        self._token = pod_api.token_for(self._secret, ranks[0].publisher.info.url)
        self._flow.slots = ranks[0].publisher.info.slots

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(REST_PATH):
            return await self._held_streams.collect(scope["path"].removeprefix(REST_PATH), scope, receive, send)
        headers = Headers(scope=scope)
        if not pod_api.is_same_proof(headers.get(TOKEN_HEADER, ""), self._token):
            return await JSONResponse({"error": "This port is for warmpod's routers."}, 401)(scope, receive, send)
        number, path = split_path(scope["path"])
        if number not in self._ranks:
            return await JSONResponse({"error": f"This pod has no rank {number}."}, 404)(scope, receive, send)
        rank = self._ranks[number]
        scope = {**scope, "path": path}
        if path.startswith(pod_api.CONTROL_PREFIX):
            response = await self._control(rank, Request(scope, receive))
            return await response(scope, receive, send)
        if HINTS_HEADER not in headers:
            return await self._app(scope, receive, send)
        hints = decode_hints(headers[HINTS_HEADER])
        if hints.answered_tokens and not self._resumes:  # the router then tries another pod
            return await Response(status_code=503, headers={FAILED_HEADER: "1"})(scope, receive, send)
        serve = partial(self._serve, rank, hints)
        if hints.hold_rest:
            on_router_lost = partial(self._records[number].give_to_any_router, hints.ticket)
            return await self._held_streams.serve(serve, scope, receive, send, on_router_lost)
        await serve(scope, receive, send)

    async def serve_direct(self, app: ASGIApp, tenant: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        """For an external pod's old clients. Their requests count as load and are cached, and are nobody's usage."""
        rank = min(self._ranks.values(), key=lambda each: each.publisher.engine.requests)
        if scope["type"] == "http" and rank.publisher.info.state != "ready":  # or else a drain would never end
            refusal = JSONResponse({"error": "This server is stopping."}, 503, {"connection": "close"})
            return await refusal(scope, receive, send)
        if scope.get("method") != "POST":
            return await app(scope, receive, send)
        hints = Hints(DIRECT, secrets.token_hex(8), answer_tokens=USUAL_ANSWER_TOKENS, billed=False)
        hints.scheduler_hints.tenant = tenant
        with self._tracking(rank, hints, scope):
            await app(scope, receive, send)

    @contextmanager
    def _tracking(self, rank: Rank, hints: Hints, scope: Scope) -> Iterator[TrackedRequest]:
        records = self._records[rank.core.rank]
        tracked = rank.tracker.open(hints, Headers(scope=scope).get(REQUEST_ID_HEADER, ""), scope["path"])
        records.open(tracked)
        token = current_request.set(tracked)
        _current_rank.set(rank)
        try:
            yield tracked
        finally:
            current_request.reset(token)
            self._flow.forget(tracked)
            rank.read_reports()  # so that routers hear of its blocks no later than of its end
            rank.tracker.close(tracked)
            records.close(tracked)

    async def _serve(self, rank: Rank, hints: Hints, scope: Scope, receive: Receive, send: Send) -> None:
        records = self._records[rank.core.rank]
        with self._tracking(rank, hints, scope) as tracked, suppress(ClientDisconnect):
            app = self._app
            send = self._unless_dead(send, tracked)
            if hints.decode_url:
                app = partial(PrefillLeg(self._engine, tracked, records, self._to_pods).run, self._app)
            else:
                send = MeteredAnswer(send, tracked, records).send
            await app(scope, await _take_tokens(tracked, scope, receive), send)

    @cached_property
    def _to_pods(self) -> aiohttp.ClientSession:
        return pod_client(self._secret)

    def drain(self) -> bool:
        for rank in self._ranks.values():
            rank.publisher.info = replace(rank.publisher.info, state="draining")
            rank.publisher.wake()
        return True

    async def _control(self, rank: Rank, request: Request) -> Response:
        if HINTS_HEADER in request.headers:
            return JSONResponse({"error": "A client's request cannot control a pod."}, 403)
        path = request.scope["path"]
        match request.method, path:
            case "POST", (pod_api.RESET_PATH | pod_api.DRAIN_PATH):
                done = await rank.core.reset_cache() if path == pod_api.RESET_PATH else self.drain()
                rank.read_reports()
                return JSONResponse({"done": done, "update": rank.publisher.wake()})
            case "POST", pod_api.TAKE_OVER_PATH:
                return await take_over(rank.core, rank.publisher, await request.body())
            case "POST", pod_api.SUMMARY_PATH:
                late = await self._records[rank.core.rank].take((await request.body()).decode(errors="replace"))
                return Response(json.encode([late] if late else []))
            case "POST", pod_api.UNCLAIMED_PATH:
                return Response(json.encode(self._records[rank.core.rank].take_unclaimed()))
            case "GET", pod_api.GAUGES_PATH:
                return JSONResponse(pod_gauges([each.tracker for each in self._ranks.values()]))
            case "GET", pod_api.INFO_PATH:
                record = msgpack.encode(rank.publisher.info)
                return Response(record, headers={SIGNATURE_HEADER: pod_api.info_signature(self._secret, record)})
            case "GET", pod_api.ALIVE_PATH:
                return Response(status_code=503 if self._engine.errored else 200)
        return JSONResponse({"error": f"A pod has no route {request.method} {path}."}, 404)

    def _unless_dead(self, send: Send, tracked: TrackedRequest) -> Send:
        """vLLM would tell the client that its engine has died. The router has other pods to try."""
        unsent: list[Message] = []  # the headers wait for the first chunk, so that a stream can still fail by them

        async def send_or_fail(message: Message) -> None:
            if message["type"] == "http.response.start":
                return unsent.append(message)
            if self._engine.errored:
                if unsent:
                    failure = SUSPECT if self._crashes.raised and tracked.waiting else "1"
                    headers = [(FAILED_HEADER.encode(), failure.encode())]
                    await send({"type": "http.response.start", "status": 503, "headers": headers})
                raise ConnectionAbortedError("the engine is dead")
            if unsent:
                await send(unsent.pop())
            await send(message)

        return send_or_fail

    async def _submit(self, request: Any) -> None:
        request.cache_salt = clients_salt(request.cache_salt)
        if tracked := current_request.get():
            hints = tracked.hints
            rank = _current_rank.get()
            rank.core.claim(request)
            own_connector = rank.publisher.info.render_settings.own_connector
            request.cache_salt = engine_salt(hints.scheduler_hints.tenant, self.own_salt(request), own_connector)
            # A form's fields, unlike a JSON body's, come here unread. An old client may steer its own connector.
            for name in INTERNAL_FIELDS if hints.router != DIRECT else ():
                (getattr(request.params, "extra_args", None) or {}).pop(name, None)
            if hints.skip_reading:
                request.params.skip_reading_prefix_cache = True
            if hints.decode_url:
                stop_after_prompt(request.params)
            request.trace_headers = {
                **(request.trace_headers or {}),
                SCHEDULER_HINTS: json.encode(hints.scheduler_hints).decode(),
            }
            if not hints.restore:
                request.trace_headers[NO_RESTORE] = ""
            reads_cache = not request.params.skip_reading_prefix_cache
            rank.tracker.submit(tracked, request.external_req_id, request.request_id, reads_cache)
            self._records[rank.core.rank].add(tracked, request)
            if tracked.answered:
                from cluster.pod.answer_replay import replay_answer  # it loads vLLM, which the rest does not need

                replay_answer(self._engine, request, tracked.answered)
        await self._flow.add(tracked if tracked and not tracked.closed else None, request)


async def handed_ids(text: str, add_special_tokens: bool) -> list[int] | None:
    tracked = current_request.get()
    if not (tracked and tracked.prompt and tracked.hints.text_digest == text_digest(text, add_special_tokens)):
        return None
    tracked.took_ids = True
    return tracked.prompt


async def _take_tokens(tracked: TrackedRequest, scope: Scope, receive: Receive) -> Receive:
    """Returns a `receive` that gives the client's own bytes."""
    prompt_tokens = tracked.hints.prompt_tokens
    ids = array("I")
    if not (size := (prompt_tokens + tracked.hints.answered_tokens) * ids.itemsize):
        return receive
    body = await Request(scope, receive).body()
    ids.frombytes(body[:size])
    tracked.prompt = ids[:prompt_tokens].tolist()
    tracked.answered = ids[prompt_tokens:].tolist()
    MutableHeaders(scope=scope)["content-length"] = str(len(body) - size)
    unread: list[Message] = [{"type": "http.request", "body": body[size:]}]

    async def receive_rest() -> Message:
        return unread.pop() if unread else await receive()

    return receive_rest
