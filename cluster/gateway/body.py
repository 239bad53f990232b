"""Reads a request's body within the limits, and takes out the fields that steer an engine's internals."""

import json
import re
from contextlib import suppress
from typing import Any

from starlette.requests import Request

from cluster.config import Limits
from cluster.engine.messages import INTERNAL_FIELDS
from cluster.gateway.errors import Refusal

BATCH_FIELDS = (
    "prompt",
    "input",
    "inputs",
    "texts",
    "documents",
    "queries",
    "items",
    "data_1",
    "data_2",
    "text_1",
    "text_2",
)
MODEL_IN_FORM = re.compile(rb'; name="model"\r\n(?:[^\r]{1,200}\r\n){0,3}\r\n([^\r]{1,500})\r\n')  # as audio comes


async def read_body(request: Request, limits: Limits) -> bytes:
    declared = request.headers.get("content-length", "")
    size, chunks = 0, []
    if not (declared.isdecimal() and int(declared[:20]) > limits.body):
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limits.body:
                break
        else:
            return b"".join(chunks)
    raise Refusal(413, f"The body is over the limit of {limits.body.human_readable()}.")


def parse_body(path: str, raw: bytes, limits: Limits) -> tuple[dict[str, Any] | None, bytes]:
    """Returns the fields, if it has any, and the bytes for the pod: the client's own, unless a field had to go."""
    body = None
    try:
        with suppress(ValueError):
            body = json.loads(raw)  # as the engine does, so that both read the same whatever the spelling
        if _is_deeper(body, limits.nesting):
            raise RecursionError
    except RecursionError:
        raise Refusal(400, f"The body is nested deeper than the limit of {limits.nesting} levels.") from None
    if not isinstance(body, dict):
        return None, raw
    if _batch_size(path, body) > limits.batch:
        raise Refusal(400, f"The request's prompts times its choices are over the limit of {limits.batch}.")
    holders = [each for each in (body, body.get("vllm_xargs")) if isinstance(each, dict)]
    removed = [holder.pop(name) for holder in holders for name in INTERNAL_FIELDS if name in holder]
    return body, encode_body(body) if removed else raw


def encode_body(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def model_of(body: dict[str, Any] | None, raw: bytes) -> str | None:
    if body is None:
        return form[1].decode(errors="replace") if (form := MODEL_IN_FORM.search(raw)) else None
    return model if isinstance(model := body.get("model"), str) else None


def _is_deeper(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels + 1):
        if not (level := [each for each in level if type(each) in (dict, list)]):
            return False
        level = [inner for each in level for inner in (each.values() if type(each) is dict else each)]
    return True


def _batch_size(path: str, body: dict[str, Any]) -> int:
    """A list of numbers is one prompt, as is a chat's list of messages."""
    names = {"/v1/responses": (), "/v1/chat/completions/batch": ("messages",)}.get(path, BATCH_FIELDS)
    lists = (each for each in map(body.get, names) if isinstance(each, list) and each and type(each[0]) is not int)
    choices = body.get("n")
    with suppress(TypeError, ValueError, OverflowError):
        return max(map(len, lists), default=1) * max(int(float(choices or 1)), 1)
    return 1  # the engine refuses such an `n`
