"""Gives vLLM only what is new in a request, and remembers what it made of the rest.

The settings go through the whole API app once, around a stand-in for the prompt. Each segment of a chat is checked and
parsed once. The template still gets the whole conversation, so it may do what it likes. Tenants share nothing here, or
the time taken would tell one of another's text.
"""

from array import array
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from msgspec import json, msgpack

from cluster.prefix.keys import Call
from cluster.protocol.handed_ids import text_digest
from cluster.router.checks.weight import answer_limit
from cluster.router.tokenize.no_engine import Capture, NoEngine
from cluster.router.tokenize.renderer import Body
from cluster.router.tokenize.segments import MESSAGES_FIELDS, ChatApis
from cluster.router.tokenize.shared_cache import SharedCache

MAX_SETTINGS_BYTES = 32 << 20
MAX_SEGMENTS_BYTES = 96 << 20
SETTINGS_BYTES = 2000  # beside their tools
PARSED_TOOLS_FACTOR = 8  # a schema's dicts and short strings, against their packed size
MESSAGE_BYTES = 600  # beside its text
MAX_TOKEN_CHARACTERS = 16  # on average; vLLM refuses far longer texts without tokenizing them
STAND_IN_TEXT = "Hi"  # with a capital, which shows whether vLLM lowers a text's case
STAND_IN_MESSAGE = {"role": "user", "content": STAND_IN_TEXT}


@dataclass
class _Settings:
    """What the app made of a request's settings."""

    call: Call | None  # for the stand-in; None if these settings need the whole app
    chat_params: Any
    add_special_tokens: bool
    takes_parts: bool  # the template gets a message's content as a list of parts
    size_bytes: int


@dataclass
class _Segment:
    conversation: list[Any]  # its messages, as the template gets them
    has_media: bool
    size_bytes: int


class NextTurns:
    def __init__(
        self, engine: NoEngine, apis: ChatApis, run_app: Callable[[str, bytes, Capture], Awaitable[Capture]]
    ) -> None:
        self._engine = engine
        self._context_tokens: int = engine.model_config.max_model_len
        self._apis = apis
        self._run_app = run_app
        self._segments: SharedCache[Hashable, _Segment] = SharedCache(MAX_SEGMENTS_BYTES, _size_bytes)
        self.forget_settings()

    def forget_settings(self) -> None:
        self._settings: SharedCache[Hashable, _Settings] = SharedCache(MAX_SETTINGS_BYTES, _size_bytes)

    async def call(self, path: str, body: Body, tenant: str | None) -> Call | None:
        """Returns None for all that needs the whole app, or that it would refuse. A prompt may exceed the context."""
        with suppress(Exception):  # vLLM's checks, and templates, raise errors of any kind
            if path in MESSAGES_FIELDS:
                return await self._chat(path, body, tenant)
            if path == "/v1/completions":
                return await self._completion(path, body, tenant)
        return None

    async def _chat(self, path: str, body: Body, tenant: str | None) -> Call | None:
        field = MESSAGES_FIELDS[path]
        fields, segments = self._apis.split(path, body)
        settings = await self._try_settings(path, fields | {field: [STAND_IN_MESSAGE]}, tenant)
        if not (settings.call and settings.chat_params):
            return None
        conversation = []
        with_media = []
        for segment in segments:
            parsed = await self._parse(path, segment, settings, tenant)
            conversation += parsed.conversation
            if parsed.has_media:
                with_media += segment[field]
        if with_media and not settings.takes_parts:  # vLLM then writes a mark for each image, and may number them
            return None
        if with_media:  # the app counts the images, and notes them
            settings = await self._try_settings(path, fields | {field: [*with_media, STAND_IN_MESSAGE]}, tenant)
        text = await self._engine.text_of(conversation, settings.chat_params)
        return await self._with_text(settings, text, body, tenant)

    async def _completion(self, path: str, body: Body, tenant: str | None) -> Call | None:
        prompt = body["prompt"]
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            [prompt] = prompt
        if isinstance(prompt, list):
            ids = array("I", prompt)  # it raises for a batch of prompts
        elif not isinstance(prompt, str):
            return None
        settings = await self._try_settings(path, body | {"prompt": STAND_IN_TEXT}, tenant)
        if isinstance(prompt, str):
            return await self._with_text(settings, prompt, body, tenant)
        return await self._with_ids(settings, ids, "", body)

    async def _try_settings(self, path: str, body: Body, tenant: str | None) -> _Settings:
        known = self._settings  # an adapter may be swapped during the run
        packed = msgpack.encode(body)
        settings = known.get(name := (tenant, path, hash(packed)))
        if settings is None:
            run = await self._run_app(path, json.encode(body), Capture(tenant))
            is_plain = len(run.calls) == 1 and run.calls[0].text_digest  # vLLM only tokenized the text
            takes_parts = bool(run.templated and isinstance(run.templated[-1]["content"], list))
            size_bytes = SETTINGS_BYTES + PARSED_TOOLS_FACTOR * len(packed)
            call = run.calls[0] if is_plain else None
            settings = _Settings(call, run.chat_params, run.add_special_tokens, takes_parts, size_bytes)
            known[name] = settings
        return settings

    async def _parse(self, path: str, segment: Body, settings: _Settings, tenant: str | None) -> _Segment:
        packed = msgpack.encode(segment)
        parsed = self._segments.get(name := (tenant, path, settings.takes_parts, hash(packed)))
        if parsed is None:
            messages = self._apis.chat_messages(path, msgpack.decode(packed))  # a copy
            conversation, has_media = await self._engine.parse(messages, settings.chat_params)
            parsed = _Segment(conversation, has_media, len(packed) + MESSAGE_BYTES * (len(conversation) + 1))
            self._segments[name] = parsed
        return parsed

    async def _with_text(self, settings: _Settings, text: str, body: Body, tenant: str | None) -> Call | None:
        if not (settings.call and 0 < len(text) <= MAX_TOKEN_CHARACTERS * self._context_tokens):
            return None
        ids = await self._engine.pieces.tokenize(text, settings.add_special_tokens, tenant)
        return await self._with_ids(settings, ids, text_digest(text, settings.add_special_tokens), body)

    async def _with_ids(self, settings: _Settings, ids: "array[int]", digest: str, body: Body) -> Call | None:
        room_tokens = self._context_tokens - len(ids)
        if not (settings.call and ids and room_tokens):
            return None
        if 0 < room_tokens < answer_limit(body) and not await self._shortens_answers():
            return None
        return replace(settings.call, prompt=replace(settings.call.prompt, tokens=ids), text_digest=digest)

    async def _shortens_answers(self) -> bool:
        """Other releases refuse a request whose answer's limit does not fit into the context."""
        body = {"prompt": STAND_IN_TEXT, "max_tokens": self._context_tokens}
        return (await self._try_settings("/v1/completions", body, None)).call is not None


def _size_bytes(entry: _Settings | _Segment) -> int:
    return entry.size_bytes
