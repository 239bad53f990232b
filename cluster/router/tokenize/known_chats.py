"""What vLLM made of recent chats, so that only the new messages of a next turn are checked and parsed.

vLLM parses each message by itself. The template still gets the whole conversation, so it may do what it likes.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from msgspec import json

from cluster.prefix.keys import Call
from cluster.router.tokenize.shared_cache import SharedCache

MAX_BYTES = 128 << 20
MESSAGE_BYTES = 400  # beside its text
MAX_NEW_MESSAGES = 64


@dataclass
class KnownChat:
    num_messages: int  # of the client's
    body_bytes: int
    conversation: list[Any]  # those messages as the template gets them
    chat_params: Any
    add_special_tokens: bool
    call: Call  # with no tokens


class KnownChats:
    def __init__(self) -> None:
        self._chats: SharedCache[int, KnownChat] = SharedCache(MAX_BYTES, _size_bytes)

    def take(self, names: list[int]) -> KnownChat | None:
        """The longest chat that this one goes on from. Its next turn will take its place."""
        return self._chats.take_first(reversed(names[-MAX_NEW_MESSAGES:]))

    def keep(self, names: list[int], chat: KnownChat) -> None:
        if _size_bytes(chat) <= MAX_BYTES:
            self._chats[names[-1]] = chat


def names_of(body: dict[str, Any], tenant: str | None) -> list[int]:
    """One for the chat up to each of its messages. Every other field is part of them."""
    messages = body.get("messages")
    if not isinstance(messages, list):
        return []
    settings = hash((tenant, json.encode(body | {"messages": None})))
    names = accumulate(map(json.encode, messages), lambda before, message: hash((before, message)), initial=settings)
    return list(names)[1:]


def _size_bytes(chat: KnownChat) -> int:
    return chat.body_bytes + MESSAGE_BYTES * chat.num_messages
