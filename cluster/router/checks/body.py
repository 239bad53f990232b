"""Parses a request's body within the limits, and takes out the fields that steer an engine's internals."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from cluster.config.settings import Limits
from cluster.protocol.pod_api import INTERNAL_FIELDS
from cluster.router.checks.fit import check_lists
from cluster.router.checks.json_counts import check_counts
from cluster.router.checks.weight import count_sequences
from cluster.router.refusal import Refusal

CONTAINERS = frozenset([dict, list])
MODEL_IN_FORM = re.compile(rb'; name="model"\r\n(?:[^\r]{1,200}\r\n){0,3}\r\n([^\r]{1,500})\r\n')  # as audio comes


def parse_body(path: str, raw: bytes, limits: Limits) -> tuple[dict[str, Any] | None, bytes]:
    """Returns the fields, if it has any, and the bytes for the pod: the client's own, unless a field had to go."""
    check_counts(raw, limits)
    try:
        body, is_strict = _decode(raw)
        if _is_deeper(body, limits.nesting):
            raise RecursionError
    except RecursionError:
        raise Refusal(400, f"The body is nested deeper than the limit of {limits.nesting} levels.") from None
    if not isinstance(body, dict):
        return None, raw
    if count_sequences(path, body) > limits.batch:
        raise Refusal(400, f"The request's prompts times its choices are over the limit of {limits.batch}.")
    check_lists(path, body, limits)
    holders = [each for each in (body, body.get("vllm_xargs")) if isinstance(each, dict)]
    removed = [holder.pop(name) for holder in holders for name in INTERNAL_FIELDS if name in holder]
    if not is_strict and _has_half_characters(body):
        text = json.dumps(body, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return json.loads(text), text.encode()
    return body, encode_body(body) if removed else raw


def _decode(raw: bytes) -> tuple[Any, bool]:
    """Also returns whether it is strict JSON in UTF-8, which msgspec reads as Python does, in half the time."""
    with suppress(ValueError, msgspec.DecodeError):
        return msgspec.json.decode(raw), True
    with suppress(ValueError):
        return json.loads(raw), False  # as the engine does, so that both read the same whatever the spelling
    return None, False


def _has_half_characters(body: dict[str, Any]) -> bool:
    """Text that was cut in the middle of an emoji ends in a lone surrogate, which no tokenizer takes."""
    try:
        msgspec.json.encode(body)
    except UnicodeEncodeError:
        return True
    return False


def why_no_object(raw: bytes) -> str:
    try:
        value = json.loads(raw)
    except ValueError as error:
        return f"The body is not valid JSON: {error}." if raw.strip() else "The body is empty."
    kind = "a list" if isinstance(value, list) else "a single value"
    return f"The body is {kind}, and must be a JSON object such as a chat's."


def encode_body(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def model_of(body: dict[str, Any] | None, raw: bytes) -> str | None:
    if body is None:
        return form[1].decode(errors="replace") if (form := MODEL_IN_FORM.search(raw)) else None
    return model if isinstance(model := body.get("model"), str) else None


def _is_deeper(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels + 1):
        if CONTAINERS.isdisjoint(map(type, level)):  # which is quick for a prompt of token ids
            return False
        inner: list[Any] = []
        for each in level:
            if type(each) in CONTAINERS:
                inner += each.values() if type(each) is dict else each
        level = inner
    return True
