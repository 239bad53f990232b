"""Sends a stream's first events to the router, and the rest to the proxy that comes for it."""

import asyncio
import secrets
import time
from collections.abc import Callable

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.index.waking import wait_at_most
from cluster.protocol.stream_handoff import (
    CLIENT_LEFT_EVENT,
    HELD_HEADER,
    OVERTAKING_S,
    begins_stream,
    until_disconnected,
)
from cluster.protocol.summary import EVENT_END, SUMMARY_START, Summary, as_event, take_summary


class HeldStreams:
    def __init__(self) -> None:
        self._uncollected: dict[str, _HeldStream] = {}  # by ticket

    async def serve(
        self, app: ASGIApp, scope: Scope, receive: Receive, send: Send, on_router_lost: Callable[[], None]
    ) -> None:
        """Runs a router's request. An answer that is no stream goes to the router whole.

        At the end of a stream that went on without its router, it calls `on_router_lost`.
        """
        stream = _HeldStream(receive, send)
        self._uncollected[stream.ticket] = stream
        try:
            await app(scope, stream.receive, stream.send)
            await stream.finish()
            if stream.has_outlived_router:
                on_router_lost()
        finally:
            self._uncollected.pop(stream.ticket, None)
            await stream.close()

    async def collect(self, ticket: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs a proxy's request."""
        stream = self._uncollected.pop(ticket, None)
        if stream is None:
            return await JSONResponse({"error": "No stream is held under this ticket."}, 404)(scope, receive, send)
        await stream.collect(receive, send)


class _HeldStream:
    def __init__(self, from_router: Receive, to_router: Send) -> None:
        self.ticket = secrets.token_hex(16)
        self._from_router = from_router
        self._to_router = to_router
        self._to_proxy: Send | None = None
        self._start: Message | None = None  # of an answer that is a stream
        self._first_events = b""
        self._summary: Summary | None = None
        self._is_held = False  # the router has the first events and the ticket
        self._is_whole = False
        self._router_left_at: float | None = None
        self._proxy_left_at: float | None = None
        self._holding: asyncio.Task[None] | None = None
        self._following_router: asyncio.Task[None] | None = None
        self._decided = asyncio.Event()  # it is collected, or never will be
        self._abandoned = asyncio.Event()
        self._closed = asyncio.Event()

    @property
    def has_outlived_router(self) -> bool:
        """If both left at about one time, then the client left, or the router gave this pod up."""
        if self._router_left_at is None or self._to_proxy is None:
            return False
        return self._proxy_left_at is None or self._proxy_left_at - self._router_left_at > OVERTAKING_S

    async def receive(self) -> Message:
        if self._following_router:
            await self._abandoned.wait()
            return {"type": "http.disconnect"}
        message = await self._from_router()
        if not message.get("more_body"):
            self._following_router = asyncio.create_task(self._follow_router())
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and begins_stream(message):
            self._start = message
            return
        if self._start is None:
            return await self._to_router(message)
        events = message.get("body", b"")
        if SUMMARY_START in events:
            events, self._summary = take_summary(events)
        self._is_whole = not message.get("more_body")
        if not self._is_held:
            self._first_events += events
            if not self._holding:
                self._holding = asyncio.create_task(self._hold())
            return
        if not self._to_proxy:
            await self._decided.wait()
        if self._to_proxy:
            await self._to_proxy({"type": "http.response.body", "body": events, "more_body": True})

    async def collect(self, from_proxy: Receive, to_proxy: Send) -> None:
        await to_proxy({"type": "http.response.start", "status": 200, "headers": []})
        self._to_proxy = to_proxy
        self._decided.set()
        following = asyncio.create_task(self._follow_proxy(from_proxy))
        try:
            await self._closed.wait()
        finally:
            following.cancel()
        if self._is_whole:  # or else the connection is cut, and the proxy tells the client
            await to_proxy({"type": "http.response.body"})

    async def finish(self) -> None:
        """Ends the router's answer, once vLLM has ended its own without an error."""
        if self._start is None:
            return
        last = as_event(self._summary) if self._summary else b""
        if not self._is_held:
            start = self._start
            self._start = None
            await self._to_router(start)
            last += self._first_events
        elif not self._is_whole:
            last += CLIENT_LEFT_EVENT
        await self._to_router({"type": "http.response.body", "body": last})

    async def close(self) -> None:
        self._closed.set()
        if self._following_router:
            self._following_router.cancel()
        if self._holding:
            await self._holding

    async def _hold(self) -> None:
        """It runs in the loop's next turn, so the first token goes with a chat's opening event."""
        if self._start is None or self._is_whole or not self._first_events.endswith(EVENT_END):
            self._holding = None  # a router passes only whole events on
            return
        self._is_held = True
        held = HELD_HEADER.encode(), f"{len(self._first_events)} {self.ticket}".encode()
        await self._to_router({**self._start, "headers": [*self._start["headers"], held]})
        await self._to_router({"type": "http.response.body", "body": self._first_events, "more_body": True})

    async def _follow_router(self) -> None:
        """A stream that is collected outlives its router."""
        await until_disconnected(self._from_router)
        self._router_left_at = time.monotonic()
        if self._is_held:
            await wait_at_most(self._decided, OVERTAKING_S)
        if not self._to_proxy:
            self._decided.set()
            self._abandoned.set()

    async def _follow_proxy(self, from_proxy: Receive) -> None:
        await until_disconnected(from_proxy)
        self._proxy_left_at = time.monotonic()
        self._abandoned.set()
