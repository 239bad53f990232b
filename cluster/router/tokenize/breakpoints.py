"""The places that a client marks for caching: Anthropic's `cache_control` and OpenAI's `prompt_cache_breakpoint`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cluster.router.tokenize.chat import Shape

STAND_IN = "\N{SNOWMAN}"


class Breakpoint(NamedTuple):
    message: int | None  # None for the body's `system`
    part: int  # the last that it covers
    ends_message: bool


def find_breakpoints(body: dict[str, Any], shape: Shape) -> Iterator[Breakpoint]:
    """From the prompt's start. LiteLLM may mark a message, and not its last part."""
    for part in _marked_parts(body.get("system")):
        yield Breakpoint(None, part, part == len(body["system"]) - 1)
    for place, message in enumerate(shape.messages):
        content = message.get("content")
        last_part = len(content) - 1 if isinstance(content, list) else 0
        for part in _marked_parts(content):
            yield Breakpoint(place, part, part == last_part)
        if _is_marked(message):
            yield Breakpoint(place, last_part, True)


def leaving_at(body: dict[str, Any], shape: Shape, breakpoint: Breakpoint) -> dict[str, Any]:
    """A request that is the same up to the breakpoint, and then differs."""
    question = {"role": "user", "content": STAND_IN}
    if breakpoint.message is None:
        return body | {"system": _cut(body["system"], breakpoint.part), shape.field: [question]}
    *before, marked = shape.messages[: breakpoint.message + 1]
    if isinstance(marked.get("content"), list):
        marked = marked | {"content": _cut(marked["content"], breakpoint.part)}
    return body | {shape.field: [*before, marked, question]}


def _cut(parts: list[Any], last: int) -> list[Any]:
    """A template may end a message, or join its parts, with text of its own. So a part that followed is replaced."""
    if last == len(parts) - 1:
        return parts
    kind = parts[last].get("type") if "text" in parts[last] else "text"
    return [*parts[: last + 1], {"type": kind, "text": STAND_IN}]


def _marked_parts(content: Any) -> list[int]:
    if not isinstance(content, list):
        return []
    return [place for place, part in enumerate(content) if isinstance(part, dict) and _is_marked(part)]


def _is_marked(item: dict[str, Any]) -> bool:
    return bool(item.get("cache_control") or item.get("prompt_cache_breakpoint"))
