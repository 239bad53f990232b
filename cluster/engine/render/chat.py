"""The parts of a chat that show a client's habits, in any of the three chat APIs. Nothing here changes a request."""

from dataclasses import dataclass
from typing import Any

from msgspec import json

SYSTEM_ROLES = ("system", "developer")


@dataclass
class Shape:
    system: str  # the text before the conversation
    later_role: str | None  # of a system message inside the conversation
    last_share: float  # the last message's share of the request, by bytes


def shape_of(body: dict[str, Any]) -> Shape | None:
    messages = body.get("messages") or body.get("input")
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        return None
    roles = [message.get("role") for message in messages]
    leading = next((place for place, role in enumerate(roles) if role not in SYSTEM_ROLES), len(roles))
    parts = [body.get("system"), body.get("instructions"), *(message.get("content") for message in messages[:leading])]
    whole = len(json.encode([messages, body.get("tools"), *parts[:2]]))
    later_role = next((role for role in roles[leading:] if role in SYSTEM_ROLES), None)
    return Shape("".join(map(_text, parts)), later_role, len(json.encode(messages[-1])) / whole)


def probe_body(path: str, model: object, role: str, reminder: str) -> bytes:
    """A chat that is mostly one long message, with a reminder after it."""
    turns = [("user", "One two three. " * 20), ("assistant", "Yes."), (role, reminder), ("user", "Go on.")]
    messages = [{"role": speaker, "content": text} for speaker, text in turns]
    if path == "/v1/responses":
        return json.encode({"model": model, "instructions": "Help.", "input": messages, "max_output_tokens": 1})
    messages.insert(0, {"role": "system", "content": "Help."})
    return json.encode({"model": model, "messages": messages, "max_tokens": 1})


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_text(part.get("text")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
