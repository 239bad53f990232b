"""Adds a request's summary to its answer, for the router, and corrects the answer's `cached_tokens`."""

import re

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from cluster.pod.meter import created_cache_tokens
from cluster.pod.records import Records
from cluster.pod.tracker import TrackedRequest
from cluster.protocol.stream_handoff import KEEP_ALIVE_EVENT
from cluster.protocol.summary import SUMMARY_HEADER, Summary, as_event, as_header

# Inside a string these quotes would be escaped, so no text can match.
_DETAILS = re.compile(rb'"prompt_tokens_details":\{[^{}]*')
_COUNT = re.compile(rb'("cached_tokens":|"created_cache_tokens":)\d+')


class MeteredAnswer:
    def __init__(self, send: Send, tracked: TrackedRequest, records: Records) -> None:
        self._send = send
        self._tracked = tracked
        self._records = records
        self._unsent_start: Message | None = None
        self._streams = False
        self._summarized = 0, 0  # prompts and sequences

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._unsent_start = message
            self._streams = MutableHeaders(scope=message).get("content-type", "").startswith("text/event-stream")
            return
        body = message.get("body", b"")
        if self._unsent_start and self._tracked.hints.kept_alive and body == KEEP_ALIVE_EVENT:
            return  # it would bind the request to this pod, which may yet fail
        is_last = not message.get("more_body")
        start = self._unsent_start
        self._unsent_start = None
        summary = await self._owed_summary(is_last) if self._streams or start else None
        if len(self._tracked.sequences) > 1 or self._tracked.hints.answered_tokens:
            body = _DETAILS.sub(self._with_true_counts, body)
        if summary and self._streams:
            body = as_event(summary) + body  # first, since a client may leave at the last event
        if start and not self._streams:
            headers = MutableHeaders(scope=start)
            if is_last and "content-length" in headers:
                headers["content-length"] = str(len(body))
            if summary:
                headers[SUMMARY_HEADER] = as_header(summary)
        if start:
            await self._send(start)
        await self._send({**message, "body": body})

    async def _owed_summary(self, is_last: bool) -> Summary | None:
        """A response that calls a built-in tool goes on with further prompts, and then owes another."""
        tracked = self._tracked
        submitted = len(tracked.prompts), len(tracked.sequences)
        if tracked.unclaimed or self._summarized == submitted:
            return None
        if not (is_last or self._records.is_finished(tracked)):
            return None
        self._summarized = submitted
        return await self._records.summarize(tracked)

    def _with_true_counts(self, details: re.Match[bytes]) -> bytes:
        """vLLM gives the counts of whichever sequence it saw first or last (entrypoints/openai/*/serving.py).

        It takes a resumed answer's from the replay, which has none.
        """
        counts = {
            b'"cached_tokens":': self._tracked.cached_tokens,
            b'"created_cache_tokens":': created_cache_tokens(self._tracked),
        }
        return _COUNT.sub(lambda count: b"%s%d" % (count[1], counts[count[1]]), details[0])
