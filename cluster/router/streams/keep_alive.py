"""vLLM's `--sse-keep-alive-interval`, for the times when no engine is writing a request's stream.

The first comment needs a head before it, so the router sends its own 200. An answer that then turns out to be an error
becomes the stream's only event.
"""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import Message, Send

from cluster.protocol.stream_handoff import KEEP_ALIVE_EVENT, REST_HEADER, begins_stream
from cluster.router.refusal import Refusal


class KeepAlive:
    """Stands between an answer and its client. Until `start`, it passes each message on as it is."""

    def __init__(self, send: Send, path: str) -> None:
        self._to_client = send
        self._path = path
        self._ticking: asyncio.Task[None] | None = None
        self._sending = asyncio.Lock()
        self._sent_at = time.monotonic()
        self._has_head = False  # the client has a status, ours or the answer's
        self._error_status: int | None = None  # of an answer that came after our head, and is no stream
        self._error_body = b""
        self.is_waiting = False  # the client has our head, and nothing of the answer

    def start(self, interval_s: float, own_headers: Callable[[], dict[str, str]]) -> None:
        self._ticking = asyncio.create_task(self._tick(interval_s, own_headers))

    def stop(self) -> None:
        if self._ticking:
            self._ticking.cancel()

    async def send(self, message: Message) -> None:
        if not self._ticking:
            return await self._to_client(message)
        async with self._sending:
            self._sent_at = time.monotonic()
            if message["type"] == "http.response.start":
                await self._begin_answer(message)
            else:
                await self._continue_answer(message)

    async def _tick(self, interval_s: float, own_headers: Callable[[], dict[str, str]]) -> None:
        while True:
            await asyncio.sleep(self._sent_at + interval_s - time.monotonic())
            async with self._sending:
                if time.monotonic() - self._sent_at < interval_s:
                    continue
                if not self._has_head:
                    await self._send_own_head(own_headers())
                await self._send_events(KEEP_ALIVE_EVENT)
                self._sent_at = time.monotonic()

    async def _send_own_head(self, headers: dict[str, str]) -> None:
        self._has_head = True
        self.is_waiting = True
        raw_headers = Headers(headers | {"content-type": "text/event-stream; charset=utf-8"}).raw
        await self._to_client({"type": "http.response.start", "status": 200, "headers": raw_headers})

    async def _begin_answer(self, start: Message) -> None:
        directions = Headers(raw=start["headers"]).get(REST_HEADER)
        if directions or not begins_stream(start):
            self.stop()  # the proxy takes any word after a carried stream's first events to mean that it is broken
        if not self._has_head:
            self._has_head = True
            return await self._to_client(start)
        if not begins_stream(start):
            self._error_status = start["status"]
            self._error_body = b""
            return
        self.is_waiting = False
        if directions:
            await self._send_events(f": {REST_HEADER} {directions}\n\n".encode())

    async def _continue_answer(self, message: Message) -> None:
        is_last = not message.get("more_body")
        if is_last:
            self.stop()
        if self._error_status is None:
            return await self._to_client(message)
        self._error_body += message.get("body", b"")
        if is_last:
            self.is_waiting = False
            event = _refusal_in(self._error_status, self._error_body).event(self._path)
            await self._to_client({"type": "http.response.body", "body": event})

    async def _send_events(self, events: bytes) -> None:
        await self._to_client({"type": "http.response.body", "body": events, "more_body": True})


def _refusal_in(status: int, body: bytes) -> Refusal:
    """The errors of both APIs have their message in the same place."""
    with suppress(ValueError, LookupError, TypeError):
        return Refusal(status, json.loads(body)["error"]["message"])
    return Refusal(502, f"The engine answered with the status {status}, and with no stream.")
