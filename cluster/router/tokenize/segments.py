"""Cuts a chat into segments that vLLM converts alike, whether each comes alone or all come together.

A segment is a body with a few messages and no settings. A chat's next turn has the same segments, but for the last.
"""

from typing import Any

from fastapi import FastAPI, Request
from vllm.entrypoints.anthropic import api_router as anthropic_router
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import construct_input_messages, should_continue_final_message

from cluster.router.tokenize.renderer import Body

MESSAGES_FIELDS = {"/v1/chat/completions": "messages", "/v1/messages": "messages", "/v1/responses": "input"}
SYSTEM_FIELDS = {"/v1/messages": "system", "/v1/responses": "instructions"}
SEGMENT_MESSAGES = 8  # at least
OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
# Other items of the Responses API add tools to the request, or are read together with distant items.
PLAIN_TYPES = (None, "message", "reasoning", "function_call", "custom_tool_call", *OUTPUT_TYPES)


class NeedsWholeChat(Exception):
    """A message has an effect beyond its own place."""


class ChatApis:
    def __init__(self, app: FastAPI) -> None:
        self._app = app

    def split(self, path: str, body: Body) -> tuple[Body, list[Body]]:
        """Returns the body's settings and its segments."""
        field = MESSAGES_FIELDS[path]
        settings = dict(body)
        messages = settings.pop(field)
        if path == "/v1/responses" and isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not messages or (path == "/v1/responses" and should_continue_final_message(messages)):
            raise NeedsWholeChat
        start: Body = {field: []}
        if (system_field := SYSTEM_FIELDS.get(path)) and system_field in settings:
            start[system_field] = settings.pop(system_field)
        if path == "/v1/messages" and self._merges_system_messages:
            start[field] = [message for message in messages if message["role"] == "system"]
            messages = [message for message in messages if message["role"] != "system"]
        segments = [{field: each} for each in _cut(messages)]
        return settings, segments if start == {field: []} else [start, *segments]

    def chat_messages(self, path: str, segment: Body) -> list[Any]:
        """Checks a segment, and converts it to the messages of the Chat Completions API. vLLM may change it."""
        if path == "/v1/messages":
            return self._from_anthropic(segment)
        if path == "/v1/responses":
            return _from_responses(segment)
        return list(ChatCompletionRequest.model_validate(segment).messages)

    @property
    def _anthropic(self) -> Any:
        return anthropic_router.messages(Request({"type": "http", "app": self._app}))

    @property
    def _merges_system_messages(self) -> bool:
        return bool(self._anthropic._merge_inline_system)

    def _from_anthropic(self, segment: Body) -> list[Any]:
        request = AnthropicCountTokensRequest.model_validate(segment | {"model": "any"})
        chat = self._anthropic.to_chat_completion_request(request, merge_inline_system=self._merges_system_messages)
        if chat.tools is not None:  # a message adds or removes one
            raise NeedsWholeChat
        return list(chat.messages)


def _from_responses(segment: Body) -> list[Any]:
    if any(item.get("type") not in PLAIN_TYPES for item in segment["input"]):
        raise NeedsWholeChat
    request = ResponsesRequest.model_validate(segment)
    return list(construct_input_messages(request_instructions=request.instructions, request_input=request.input))


def _cut(messages: list[Body]) -> list[list[Body]]:
    """Never after the assistant, whose reasoning, text and calls the Responses API joins into one message."""
    groups = []
    start = 0
    end = SEGMENT_MESSAGES
    while start < len(messages):
        while end < len(messages) and _is_assistants(messages[end - 1]):
            end += 1
        groups.append(messages[start:end])
        start = end
        end += SEGMENT_MESSAGES
    return groups


def _is_assistants(message: Body) -> bool:
    return message.get("role") in ("assistant", None) and message.get("type") not in OUTPUT_TYPES
