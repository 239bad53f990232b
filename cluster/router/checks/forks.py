"""Asks for checkpoints where a batch job's later prompts leave this one.

A hybrid resumes only at a checkpoint, so without these the second prompt would compute the shared prefix again. The job
knows those places only in bytes. Each is found in tokens by rendering a body that differs from there.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import DecodeError, json
from starlette.datastructures import Headers

from cluster.config.classes import MAX_FORKS, SHARED_BYTES_HEADER
from cluster.routing.expect import shared_units
from cluster.routing.placement import CERTAIN, Anchor
from cluster.routing.request import Rendering, RoutedRequest

# In compact JSON, a body stays valid with `DIFFERENCE` before a space or a character beyond ASCII, between two token
# ids, and after text that has no escape and is no key.
CHANGEABLE = re.compile(rb'(?=[ \xc0-\xff])|(?<=\d)(?=,\d)|(?<=[^\\"]{5}[A-Za-z .?!])(?!\w{0,40}":)')
DIFFERENCE = b",9,9"
SEARCHED_BYTES = 256


def shared_bytes_of(headers: Headers) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", headers.get(SHARED_BYTES_HEADER, ""))[:MAX_FORKS]]


async def add_fork_anchors(
    request: RoutedRequest, rendering: Rendering, render: Callable[[bytes, dict[str, Any]], Awaitable[Rendering]]
) -> None:
    if len(rendering.prompts) != 1 or not request.shared_bytes:
        return
    rendering.has_all_forks = len(request.shared_bytes) < MAX_FORKS
    for shared_bytes in filter(None, request.shared_bytes):
        try:
            raw = _differing_before(request.raw, shared_bytes)
            fork = (await render(raw, json.decode(raw))).prompts[0]
            for scheme, keys in rendering.prompts[0].keys.items():
                shared_tokens = shared_units(keys, fork.keys[scheme]) * scheme.unit_tokens + scheme.lookahead_tokens
                rendering.anchors.append(Anchor(shared_tokens, CERTAIN))
        except (DecodeError, LookupError):
            rendering.has_all_forks = False


def _differing_before(raw: bytes, end: int) -> bytes:
    """Raises `IndexError` if no place near there can be changed."""
    start = max(end - SEARCHED_BYTES, 0)

    places = [match.start() for match in CHANGEABLE.finditer(raw, start, end + SEARCHED_BYTES) if match.start() <= end]
    return raw[: places[-1]] + DIFFERENCE + raw[places[-1] :]
