"""Tokenizes only the new parts of a text.

A tokenizer splits a text at its added tokens before all else, and never merges across one. So a text that is cut just
before each of them gives the same ids piece by piece, and a chat's next turn has few new pieces.
"""

import asyncio
import re
import sys
from array import array
from math import inf
from typing import Any

from cluster.router.tokenize.shared_cache import SharedCache

MAX_BYTES = 256 << 20
ENTRY_BYTES = 400  # the cache's own, beside a piece's text and ids
INLINE_CHARACTERS = 2000  # more is tokenized on a thread, so that other requests go on
MAX_CUTS = 2000
Piece = tuple[str, "array[int]"]


class TextPieces:
    def __init__(self, backend: Any, max_bytes: int = MAX_BYTES, context_tokens: float = inf) -> None:
        self._backend = backend
        self._context_tokens = context_tokens
        self._adds_tokens = backend.num_special_tokens_to_add(False) > 0
        cuts = cutting_tokens(list(backend.get_added_tokens_decoder().values()))
        self._cuts = re.compile(f"({_any_of(cuts)})") if cuts else None
        self._known: SharedCache[tuple[str | None, str], Piece] = SharedCache(max_bytes, _size_bytes)

    async def tokenize(self, text: str, add_special_tokens: bool, tenant: str | None) -> "array[int]":
        """Tenants share no piece, or the time taken would tell one of another's text."""
        if not self._cuts or (add_special_tokens and self._adds_tokens):
            return (await self._encode([text], add_special_tokens))[0]
        first, *rest = self._cuts.split(text)
        pieces = [first, *map(str.__add__, rest[::2], rest[1::2])]
        found = {piece: self._known.get((tenant, piece), ("", None))[1] for piece in pieces}
        new = [piece for piece, ids in found.items() if ids is None]
        found.update(zip(new, await self._encode(new, False), strict=True))
        ids = array("I", b"".join(map(found.__getitem__, pieces)))
        if len(ids) <= self._context_tokens:  # or else it is refused, and has no next turn
            for piece in new:
                if _size_bytes((piece, found[piece])) <= self._known.maxsize:
                    self._known[tenant, piece] = piece, found[piece]
        return ids

    async def _encode(self, texts: list[str], add_special_tokens: bool) -> list["array[int]"]:
        if sum(map(len, texts)) <= INLINE_CHARACTERS:
            encodings = [self._backend.encode(text, add_special_tokens=add_special_tokens) for text in texts]
        else:
            encodings = await asyncio.to_thread(
                self._backend.encode_batch_fast, texts, add_special_tokens=add_special_tokens
            )
        return [array("I", encoding.ids) for encoding in encodings]


def cutting_tokens(added: list[Any]) -> list[str]:
    """Those that are sure to be matched wherever their text stands, whatever comes before."""
    if any(token.single_word for token in added):  # whether it matches depends on the character after it
        return []
    texts = [token.content for token in added if not token.normalized]
    tails = {text[start:] for text in texts for start in range(1, len(text))}
    starts_of_tails = {tail[:end] for tail in tails for end in range(1, len(tail) + 1)}
    stripping = [token.content for token in added if token.lstrip]
    return [
        text
        for text in texts
        if not text[0].isspace()
        and not any(text.startswith(each) or each.startswith(text) for each in stripping)
        and text not in starts_of_tails  # no other token can begin before it and cover its start
        and not any(text[:end] in tails for end in range(1, len(text)))
    ][:MAX_CUTS]


def _any_of(texts: list[str]) -> str:
    """Grouped by their first two characters, which keeps a search quick among hundreds."""
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(text[:2], []).append(re.escape(text[2:]))
    return "|".join(f"{re.escape(start)}(?:{'|'.join(ends)})" for start, ends in groups.items())


def _size_bytes(piece: Piece) -> int:
    return sys.getsizeof(piece[0]) + sys.getsizeof(piece[1]) + ENTRY_BYTES
