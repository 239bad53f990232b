"""What a pod tells the router of a request that has ended. The client gets none of it."""

from msgspec import Struct, json

SUMMARY_HEADER = "x-warmpod-summary"  # on an answer that was whole before its first byte
# In a stream it is a comment. JSON escapes its line ends, so no text can pass for one.
SUMMARY_START, EVENT_END = b": warmpod-summary\n: ", b"\n\n"


class Summary(Struct):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    # By the engine's clock. There are none with vLLM's `--disable-log-stats`.
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None
    miss: str | None = None  # the reason for most of its computed tokens


def as_event(summary: Summary) -> bytes:
    return SUMMARY_START + json.encode(summary) + EVENT_END


def take_summary(events: bytes) -> tuple[bytes, Summary | None]:
    """Returns the other events, and the last summary among them."""
    summary = None
    while SUMMARY_START in events:
        before, _, rest = events.partition(SUMMARY_START)
        record, _, after = rest.partition(EVENT_END)
        events, summary = before + after, json.decode(record, type=Summary)
    return events, summary
