"""What a pod tells a router of a request that has ended. The client gets none of it.

A request counts when a router has its summary, and only then: in the access log, in usage and in the totals at once.
So a pod that died, or that its router gave up for another, counts nothing. A summary comes in one of three ways:

- It comes with the answer.
- If the client has left, the router asks for it by the request's ticket.
- If the request has outlived its router or its answer, the pod says so in its lease, and any router claims it.
"""

from base64 import b64decode, b64encode
from typing import Any

from msgspec import Struct, field, json

from cluster.config.classes import RequestClass

END_WAIT_S = 5  # for an abandoned request to stop, before its summary is left to any router
SUMMARY_HEADER = "x-warmpod-summary"  # on an answer that was whole before its first byte
# In a stream it is a comment. JSON escapes its line ends, so no text can pass for one.
SUMMARY_START = b": warmpod-summary\n: "
EVENT_END = b"\n\n"


class Summary(Struct):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    # By the engine's clock. There are none with vLLM's `--disable-log-stats`.
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None
    token_gap_s: float | None = None  # the mean time between a sequence's tokens
    preemptions: int | None = None
    miss: str | None = None  # the reason for most of its computed tokens
    model: str = ""  # the adapter's name, or the model's first
    counts: dict[str, Any] = field(default_factory=dict)  # its part of the totals, by the field of `Counters`
    is_counted_by_prefill_pod: bool = False  # that pod's summary has the prompt's `counts` and `miss`


class LateSummary(Struct):
    """With all that a router needs who has never seen the request."""

    summary: Summary
    request_id: str
    route: str
    tenant: str
    total_s: float
    request_class: RequestClass = "standard"


def as_header(summary: Summary) -> str:
    """A model's name may be any text."""
    return b64encode(json.encode(summary)).decode()


def from_header(header: str) -> Summary:
    return json.decode(b64decode(header), type=Summary)


def as_event(summary: Summary) -> bytes:
    return SUMMARY_START + json.encode(summary) + EVENT_END


def take_summary(events: bytes) -> tuple[bytes, Summary | None]:
    """Returns the other events, and the last summary among them."""
    summary = None
    while SUMMARY_START in events:
        before, _, rest = events.partition(SUMMARY_START)
        record, _, after = rest.partition(EVENT_END)
        events = before + after
        summary = json.decode(record, type=Summary)
    return events, summary
