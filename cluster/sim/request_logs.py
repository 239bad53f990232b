"""Reads logs of requests: bodies that are bare, wrapped, or as LiteLLM logs them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from msgspec import Struct, ValidationError, convert, field, json

from cluster.sim.files import BYTE_ORDER_MARK, reading_text
from cluster.sim.request import Count
from cluster.sim.trace_lines import EPOCH_MS, EPOCH_S

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
PROMPT_FIELDS = {CHAT: "messages", COMPLETIONS: "prompt", MESSAGES: "messages", RESPONSES: "input"}
ROUTES_BY_CALL_TYPE = {  # `CallTypes` in LiteLLM's types/utils.py
    prefix + name: route
    for name, route in (
        ("completion", CHAT),
        ("text_completion", COMPLETIONS),
        ("anthropic_messages", MESSAGES),
        ("responses", RESPONSES),
    )
    for prefix in ("", "a")
}
ANTHROPIC_PARTS = ("tool_use", "tool_result", "image", "redacted_thinking")
REDACTED = b'"redacted-by-litellm"'
TRUNCATED = (b"(litellm_truncated skipped ", b"...truncated by litellm")
MAX_LINE_CHARACTERS = 128 << 20
Body = dict[str, Any]


class BadLine(Exception):
    """Says why a line gives no request."""


@dataclass
class LoggedRequest:
    route: str
    body: Body
    model: str | None
    tenant: str | int | None
    at_ms: int | None
    duration_ms: int | None = None
    answer_tokens: int | None = None
    prompt_tokens: int | None = None


class _Usage(Struct):
    completion_tokens: Count | None = None
    output_tokens: Count | None = None


class _Plain(Struct):
    """What may stand beside a body's own fields, or beside the body."""

    body: Body | None = None  # as in OpenAI's batch files
    payload: Body | None = None  # as in aiperf's
    url: str | None = None
    timestamp: float | str | None = None
    tenant: str | int | None = None
    output_length: Count | None = None
    usage: _Usage | None = None


class _LiteLlmMetadata(Struct):
    user_api_key_team_id: str | None = None


class _LiteLlm(Struct):
    """Its `StandardLoggingPayload`, or a row of its spend logs."""

    start: float | str = field(name="startTime")
    end: float | str | None = field(name="endTime", default=None)
    call_type: str = "completion"
    status: str | None = None
    cache_hit: bool | str | None = None
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    model: str | None = None
    model_group: str | None = None
    messages: Any = None
    model_parameters: Body | None = None
    proxy_server_request: Body | str | None = None
    metadata: _LiteLlmMetadata | str | None = None
    team_id: str | None = None


def read_log(file: Path, reject: Callable[[str, str], None]) -> Iterator[tuple[str, LoggedRequest]]:
    """Yields each request with its place. `reject` gets the place and the fault of each line that has none."""
    with reading_text(file, errors="surrogateescape") as stream:
        for number, text in enumerate(_lines(stream), 1):
            where = f"{file}, line {number}"
            try:
                records = _records(where, text)
            except BadLine as error:
                reject(where, str(error))
                continue
            for place, record in records:
                try:
                    yield place, _request(record)
                except (BadLine, ValidationError) as error:
                    reject(place, str(error))


def _lines(stream: TextIO) -> Iterator[str | None]:
    """A line that is too long is None."""
    while text := stream.readline(MAX_LINE_CHARACTERS):
        if len(text) < MAX_LINE_CHARACTERS:
            yield text
            continue
        while text and not text.endswith("\n"):
            text = stream.readline(MAX_LINE_CHARACTERS)
        yield None


def _records(where: str, text: str | None) -> list[tuple[str, Any]]:
    """LiteLLM writes a batch as one list."""
    if text is None:
        raise BadLine(f"it has over {MAX_LINE_CHARACTERS:,} characters")
    if not (text := text.lstrip(BYTE_ORDER_MARK).strip()):
        return []
    value = _decode(text)
    if isinstance(value, list):
        return [(f"{where}, item {number}", item) for number, item in enumerate(value, 1)]
    return [(where, value)]


def _decode(text: str) -> Any:
    try:
        return json.decode(text)
    except UnicodeError as error:
        raise BadLine("it is not UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise BadLine(f"not JSON: {error}") from error


def _request(record: Any) -> LoggedRequest:
    if not isinstance(record, dict):
        raise BadLine("it is not a JSON object")
    if isinstance(inner := record.get("standard_logging_object"), dict):  # as a callback gets it
        record = inner
    if "startTime" in record:
        return _from_litellm(convert(record, _LiteLlm, strict=False))
    plain = convert(record, _Plain, strict=False)
    body = plain.body or plain.payload or {name: record[name] for name in record if name not in plain.__struct_fields__}
    route = plain.url or _route_of(body)
    if route not in PROMPT_FIELDS:
        raise BadLine(f"its url is none of {', '.join(PROMPT_FIELDS)}")
    answer_tokens = plain.output_length
    if answer_tokens is None and plain.usage:
        answer_tokens = plain.usage.completion_tokens or plain.usage.output_tokens
    at_ms = None
    if isinstance(plain.timestamp, float) and (plain.payload or plain.output_length is not None):
        at_ms = _since_start_ms(plain.timestamp)
    elif plain.timestamp is not None:
        at_ms = _since_1970_ms(plain.timestamp)
    model = body.get("model")
    return LoggedRequest(route, body, str(model) if model else None, plain.tenant, at_ms, None, answer_tokens)


def _route_of(body: Body) -> str:
    if body.get("messages"):
        return MESSAGES if _is_anthropics(body) else CHAT
    if body.get("input") and not body.keys() & {"encoding_format", "dimensions"}:  # or else it is an embedding's
        return RESPONSES
    if body.get("prompt"):
        return COMPLETIONS
    raise BadLine("it is no request for a chat or a completion")


def _is_anthropics(body: Body) -> bool:
    """A chat with none of these marks has the same prompt in both APIs."""
    parts = (part for message in _objects(body["messages"]) for part in _objects(message.get("content")))
    return (
        body.get("system") is not None
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(part.get("type") in ANTHROPIC_PARTS or "signature" in part for part in parts)
    )


def _objects(items: Any) -> list[Body]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _from_litellm(logged: _LiteLlm) -> LoggedRequest:
    if logged.status == "failure":
        raise BadLine("the request failed")
    if logged.cache_hit in (True, "True"):
        raise BadLine("LiteLLM answered it from its own cache")
    if logged.call_type not in ROUTES_BY_CALL_TYPE:
        raise BadLine("its call_type is no chat or completion")
    route = ROUTES_BY_CALL_TYPE[logged.call_type]
    body = _litellm_body(logged, route)
    if not body.get(PROMPT_FIELDS[route]):
        raise BadLine("it has no prompt. LiteLLM's spend logs hold one only with store_prompts_in_spend_logs")
    prompt = json.encode([body.get(name) for name in (PROMPT_FIELDS[route], "system", "instructions", "tools")])
    if REDACTED in prompt:
        raise BadLine("LiteLLM has redacted its prompt (turn_off_message_logging)")
    if any(mark in prompt for mark in TRUNCATED):
        raise BadLine("LiteLLM has cut its prompt short (MAX_STRING_LENGTH_PROMPT_IN_DB, or the logger's own limit)")
    team = logged.team_id
    if isinstance(logged.metadata, _LiteLlmMetadata):
        team = team or logged.metadata.user_api_key_team_id
    at_ms = _since_1970_ms(logged.start)
    duration_ms = max(_since_1970_ms(logged.end) - at_ms, 0) if logged.end else None
    model = logged.model_group or logged.model
    return LoggedRequest(
        route, body, model, team or None, at_ms, duration_ms, logged.completion_tokens, logged.prompt_tokens
    )


def _litellm_body(logged: _LiteLlm, route: str) -> Body:
    sent = logged.proxy_server_request
    if isinstance(sent, str):
        sent = _decode(sent)
    if sent and isinstance(sent, dict):
        return {name: value for name, value in sent.items() if name != "metadata"}  # LiteLLM has put its own there
    body = {name: value for name, value in (logged.model_parameters or {}).items() if value is not None}
    if isinstance(extra := body.pop("extra_body", None), dict):
        body |= extra
    prompt: Any = None if logged.messages == "{}" else logged.messages  # a spend log with no prompt
    first = next(iter(_objects(prompt)), {})
    if route == COMPLETIONS and first:
        prompt = [message.get("content") for message in _objects(prompt)]
    if route == MESSAGES and first.get("role") == "system":  # `append_system_prompt_messages` has put it there
        body["system"] = first.get("content")
        prompt = prompt[1:]
    return body | {PROMPT_FIELDS[route]: prompt}


def _since_start_ms(time: float) -> int:
    """aiperf's lines count milliseconds from any start."""
    return round(time) if 0 <= time < EPOCH_S.start else _since_1970_ms(time)


def _since_1970_ms(time: float | str) -> int:
    if isinstance(time, str):
        try:
            moment = datetime.fromisoformat(time)
        except ValueError as error:
            raise BadLine("its time is neither a number nor in ISO 8601") from error
        time = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if EPOCH_S.start <= time < EPOCH_S.stop:
        return round(time * 1000)
    if EPOCH_MS.start <= time < EPOCH_MS.stop:
        return round(time)
    raise BadLine("the unit of its time is unclear. Give seconds or milliseconds since 1970, or ISO 8601")
