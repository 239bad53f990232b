"""Passes a pod's answer to the client, unparsed and as it comes. Until the first byte, the pod can still be changed.

Behind our proxy, only a stream's first events come this way (handoff.py).
"""

from collections.abc import Callable

import aiohttp
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Send

from cluster.protocol.pod_api import PREFILLED_HEADER
from cluster.protocol.stream_handoff import CLIENT_LEFT_EVENT, HELD_HEADER
from cluster.protocol.summary import SUMMARY_HEADER, SUMMARY_START, Summary, from_header, take_summary
from cluster.router.refusal import Refusal
from cluster.router.streams.handoff import directions_to_rest
from cluster.router.streams.resume import Resumer
from cluster.routing.request import RoutedRequest

HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "proxy-authorization"}
NOT_FOR_CLIENTS = {name.encode() for name in HOP_BY_HOP | {"date", "server", SUMMARY_HEADER, HELD_HEADER}}
BROKEN = "The pod failed in the middle of this answer."


def pod_headers(request: RoutedRequest) -> dict[str, str]:
    """Where the request was last sent to be answered, and why."""
    if not (attempt := request.attempt):
        return {}
    headers = {
        "x-warmpod-pod": attempt.pod.id,
        "x-warmpod-predicted-tokens": str(attempt.hints.predicted_tokens),
        "x-warmpod-reason": attempt.hints.reason,
    }
    if attempt.hints.prefilled and request.prefilled:
        headers["x-warmpod-prefill-pod"] = request.prefilled.pod.id
    return headers


class PrefillReceipt:
    """It takes a relay's place for a prefill pod, whose answer is for the router alone."""

    started = False
    resumer = None
    proxy_collects = False

    def __init__(self) -> None:
        self.succeeded = False  # the pod has saved the prompt
        self.summary: Summary | None = None

    async def pass_on(self, reply: aiohttp.ClientResponse) -> None:
        self.succeeded = PREFILLED_HEADER in reply.headers
        if self.succeeded:
            self.summary = from_header(reply.headers[PREFILLED_HEADER])


class Relay:
    def __init__(
        self,
        send: Send,
        request: RoutedRequest,
        resumer: Resumer | None,
        proxy_collects: bool,
        on_committed: Callable[[], None],
    ) -> None:
        """`on_committed` is called when the answer has begun, and can no longer move to another pod."""
        self.started = False  # the client has the status and headers
        self.succeeded = False  # and that status is no error
        self.resumer = resumer
        self.proxy_collects = proxy_collects
        self._send = send
        self._request = request
        self._has_events = False
        self._on_committed = on_committed

    @property
    def can_move(self) -> bool:
        return not self.started or self.resumer is not None

    @property
    def has_last_token(self) -> bool:
        return self.resumer is not None and self.resumer.finished

    def restart(self) -> None:
        """The answer now comes from another pod."""
        if self.resumer:
            self.resumer.restart()

    async def complete(self) -> None:
        """Ends a stream that broke after its last token."""
        assert self.resumer
        await self.end(self.resumer.ending())

    async def pass_on(self, reply: aiohttp.ClientResponse) -> None:
        if reply.content_length is not None:
            body = await reply.read()
            await self._start(reply)
            return await self.end(body)
        has_events = reply.content_type == "text/event-stream"
        unfinished = b""
        async for chunk in reply.content.iter_any():
            if has_events:  # a client must never be left with half an event
                chunk = unfinished + chunk
                unfinished = b""
                if not chunk.endswith(b"\n\n"):
                    chunk, ending, unfinished = chunk.rpartition(b"\n\n")
                    chunk += ending
                if SUMMARY_START in chunk:
                    chunk, summary = take_summary(chunk)
                    self._note(summary)
                if self._request.carried and chunk == CLIENT_LEFT_EVENT:
                    raise ClientDisconnect
                if self.resumer:
                    chunk = self.resumer.follow(chunk)
                if not chunk:
                    continue
            if not self.started:
                await self._start(reply)
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        if not self.started:
            await self._start(reply)
        await self.end(unfinished)

    async def end(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body})

    async def break_off(self, path: str) -> None:
        if not self._has_events:
            raise ConnectionAbortedError("A pod failed in the middle of its answer.")  # so that it does not look whole
        await self.end(Refusal(502, BROKEN).event(path))

    def _note(self, summary: Summary | None) -> None:
        if self._request.attempt:
            self._request.attempt.summary = summary

    async def _start(self, reply: aiohttp.ClientResponse) -> None:
        if SUMMARY_HEADER in reply.headers:
            self._note(from_header(reply.headers[SUMMARY_HEADER]))
        headers = [(name.lower(), value) for name, value in reply.raw_headers if name.lower() not in NOT_FOR_CLIENTS]
        ours = pod_headers(self._request)
        if HELD_HEADER in reply.headers:
            ours |= directions_to_rest(reply, Refusal(502, BROKEN).event(self._request.path))
            self._request.carried = True
        headers += Headers(ours).raw
        self.started = True
        self.succeeded = reply.ok
        self._has_events = reply.content_type == "text/event-stream"
        if not self.can_move:
            self._on_committed()
        await self._send({"type": "http.response.start", "status": reply.status, "headers": headers})
