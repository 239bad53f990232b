"""The parts of a chat that show a client's habits, in any of the three chat APIs. Nothing here changes a request."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from msgspec import json

from cluster.router.tokenize.media import url_of

SYSTEM_ROLES = ("system", "developer")
# With the leading system messages, these decide how a chat begins.
SETTINGS = ("model", "system", "instructions", "tools", "chat_template", "chat_template_kwargs", "reasoning_effort")
# Claude Code's first system block differs in each request. vLLM drops it (entrypoints/anthropic/serving.py).
BILLING_HEADER = "x-anthropic-billing-header"


@dataclass
class Shape:
    field: str  # the body's list of messages
    messages: list[dict[str, Any]]
    leading: int  # how many system messages come before the conversation
    system: str  # all the text before the conversation
    later_role: str | None  # of a system message inside the conversation
    last_share: float  # the last message's share of the request, by bytes
    chain: list[int]  # a hash of the settings and the leading messages, and then of each message with all before it

    @cached_property
    def asked(self) -> int:
        """The place in `chain` of the user's last words. Some APIs give a tool's result the user's role."""
        spoken = (place for place, message in reversed(list(enumerate(self.messages))) if _is_spoken(message))
        return max(next(spoken, 0) + 1 - self.leading, 0)


def shape_of(body: dict[str, Any], body_bytes: int, salt: str | None) -> Shape | None:
    field = "messages" if body.get("messages") else "input"
    messages = [{"role": "user", "content": body[field]}] if isinstance(body.get(field), str) else body.get(field)
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        return None
    if isinstance(body.get("system"), list):
        body = body | {"system": [part for part in body["system"] if not _text([part]).startswith(BILLING_HEADER)]}
    roles = [message.get("role") for message in messages]
    leading = next((place for place, role in enumerate(roles) if role not in SYSTEM_ROLES), len(roles))
    parts = [body.get("system"), body.get("instructions"), *(message.get("content") for message in messages[:leading])]
    later_role = next((role for role in roles[leading:] if role in SYSTEM_ROLES), None)
    start = hash(json.encode([salt, *map(body.get, SETTINGS), messages[:leading]]))
    texts = (_text(message.get("content")) for message in messages[leading:])
    chain = list(accumulate(texts, lambda before, text: hash((before, text)), initial=start))
    last_share = min(len(json.encode(messages[-1])) / body_bytes, 1)
    return Shape(field, messages, leading, "".join(map(_text, parts)), later_role, last_share, chain)


def probe_body(path: str, model: object, role: str, reminder: str) -> bytes:
    """A chat that is mostly one long message, with a reminder after it."""
    turns = [("user", "One two three. " * 20), ("assistant", "Yes."), (role, reminder), ("user", "Go on.")]
    messages = [{"role": speaker, "content": text} for speaker, text in turns]
    if path == "/v1/responses":
        return json.encode({"model": model, "instructions": "Help.", "input": messages, "max_output_tokens": 1})
    messages.insert(0, {"role": "system", "content": "Help."})
    return json.encode({"model": model, "messages": messages, "max_tokens": 1})


def shared_start(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """How many tokens two prompts begin with alike."""
    low = 0
    high = min(len(ours), len(theirs))
    ours = array("I", ours)
    theirs = array("I", theirs)
    while low < high:  # halving compares in bulk
        middle = (low + high + 1) // 2
        low, high = (middle, high) if ours[low:middle] == theirs[low:middle] else (low, middle - 1)
    return low


def _is_spoken(message: dict[str, Any]) -> bool:
    content = message.get("content")
    results = isinstance(content, list) and any(isinstance(part, dict) and "tool_use_id" in part for part in content)
    return message.get("role") == "user" and not results


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_text(part.get("text") or url_of(part)) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
