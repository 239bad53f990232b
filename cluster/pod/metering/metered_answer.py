"""Adds a request's summary to its answer, for the router, and corrects the answer's `cached_tokens`."""

import re
from collections.abc import Callable

from msgspec import json
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from cluster.pod.metering.meter import Meter, computed_prompts, summarize
from cluster.pod.tracker import TrackedRequest
from cluster.protocol.summary import SUMMARY_HEADER, as_event

# Inside a string these quotes would be escaped, so no text can match.
_DETAILS = re.compile(rb'"prompt_tokens_details":\{[^{}]*')
_COUNT = re.compile(rb'("cached_tokens":|"created_cache_tokens":)\d+')


class MeteredAnswer:
    def __init__(self, send: Send, tracked: TrackedRequest, meter: Meter, read_reports: Callable[[], None]) -> None:
        self._send, self._tracked, self._meter, self._read_reports = send, tracked, meter, read_reports
        self._unsent_start: Message | None = None
        self._streams = False
        self._summarized_sequences = 0

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._unsent_start = message
            self._streams = MutableHeaders(scope=message).get("content-type", "").startswith("text/event-stream")
            return
        body = message.get("body", b"")
        if len(self._tracked.sequence_ids) > 1:
            body = _DETAILS.sub(self._with_true_counts, body)
        start, self._unsent_start = self._unsent_start, None
        if self._streams and self._owes_summary():
            body = as_event(summarize(self._tracked)) + body  # first, since a client may leave at the last event
        elif start and not message.get("more_body"):
            headers = MutableHeaders(scope=start)
            if "content-length" in headers:
                headers["content-length"] = str(len(body))
            if self._owes_summary():
                headers[SUMMARY_HEADER] = json.encode(summarize(self._tracked)).decode()
        if start:
            await self._send(start)
        await self._send({**message, "body": body})

    def _owes_summary(self) -> bool:
        """A response that calls a built-in tool goes on with further sequences, and then owes another."""
        tracked = self._tracked
        if not tracked.hints.wants_summary or self._summarized_sequences == len(tracked.sequence_ids):
            return False
        if not self._meter.is_finished(tracked):
            return False
        self._summarized_sequences = len(tracked.sequence_ids)
        self._read_reports()
        return True

    def _with_true_counts(self, details: re.Match[bytes]) -> bytes:
        """vLLM gives the counts of whichever sequence it saw first or last (entrypoints/openai/*/serving.py)."""
        prompts = computed_prompts(self._tracked)
        counts = {
            b'"cached_tokens":': sum(state.num_cached_tokens for state in prompts),
            b'"created_cache_tokens":': sum(state.num_cache_creation_tokens for state in prompts),
        }
        return _COUNT.sub(lambda count: b"%s%d" % (count[1], counts[count[1]]), details[0])
