"""Remembers a prompt up to its last image, with the images' tokens put in, since vLLM searches all of it for them."""

from array import array
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from cluster.protocol.placeholders import expand_placeholders
from cluster.router.tokenize.shared_cache import SharedCache

MAX_TOKENS = 16 << 20  # of four bytes each
ENTRY_TOKENS = 200  # for what an entry takes beside them
Span = tuple[int, int]  # an image's offset and length


class _Start(NamedTuple):
    text: "array[int]"
    expanded: "array[int]"
    spans: list[Span]


class Expansions:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._starts: SharedCache[Hashable, _Start] = SharedCache(MAX_TOKENS, _size_tokens)

    def expand(
        self, tokens: "array[int]", placeholders: Sequence[bytes], last_source: str
    ) -> tuple["array[int]", list[Span]]:
        """`last_source` names the last image and its tenant, and so tells one chat from most others."""
        name = (last_source, hash(tuple(placeholders)))
        start = self._starts.get(name)
        if start and tokens[: len(start.text)] == start.text:
            return start.expanded + tokens[len(start.text) :], start.spans
        as_list, spans = expand_placeholders(self._processor, tokens.tolist(), placeholders)
        expanded = array("I", as_list)
        end = max(offset + length for offset, length in spans)
        text_end = len(tokens) - (len(expanded) - end)
        if expanded[end:] == tokens[text_end:]:  # a processor may also change a prompt's end
            self._starts[name] = _Start(tokens[:text_end], expanded[:end], spans)
        return expanded, spans


def _size_tokens(start: _Start) -> int:
    return len(start.text) + len(start.expanded) + ENTRY_TOKENS
