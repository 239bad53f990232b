"""Tokenizes only the new parts of a text.

A tokenizer splits a text at its added tokens before all else, and never merges across one. So a text that is cut just
before each of them gives the same ids piece by piece, and a chat's next turn has few new pieces. Most tokenizers
never merge across the gap between two words either, so a long text is cut there too.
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
PIECE_CHARACTERS = 2000  # a longer piece ends at the next gap between words
WORD_GAP = re.compile(r"(?<=[a-z]) (?=[a-z])")
SPANS_WORDS = re.compile(r"[A-Za-z][ \u0120\u2581]")  # a space, also as byte-level BPE and SentencePiece write it
SAMPLE_TEXT = "So the first one's end.\n\nAnd a  second, of 12 words: def f(x):\n    return x or not y \u00e9 at last"
Piece = tuple[str, "array[int]"]


class TextPieces:
    def __init__(self, backend: Any, max_bytes: int = MAX_BYTES, context_tokens: float = inf) -> None:
        self._backend = backend
        self._context_tokens = context_tokens
        self._special_ids = _special_ids_around(backend)
        cuts = cutting_tokens(list(backend.get_added_tokens_decoder().values()))
        self._cuts = re.compile(_any_of(cuts)) if cuts else None
        self._cuts_words = keeps_words_apart(backend)
        self._known: SharedCache[tuple[str | None, str], Piece] = SharedCache(max_bytes, _size_bytes)

    async def tokenize(self, text: str, add_special_tokens: bool, tenant: str | None) -> "array[int]":
        """Tenants share no piece, or the time taken would tell one of another's text."""
        pieces = self._cut(text)
        found = {piece: known[1] for piece in pieces if (known := self._known.get((tenant, piece)))}
        new = list({piece for piece in pieces if piece not in found})
        found.update(zip(new, await self._encode(new), strict=True))
        ids = array("I", b"".join(map(found.__getitem__, pieces)))
        if len(ids) <= self._context_tokens:  # or else it is refused, and has no next turn
            for piece in new:
                self._known[tenant, piece] = piece, found[piece]
        before, after = self._special_ids
        return before + ids + after if add_special_tokens else ids

    def _cut(self, text: str) -> list[str]:
        pieces = []
        start = 0
        token_starts = [match.start() for match in self._cuts.finditer(text)] if self._cuts else []
        for end in [*token_starts, len(text)]:
            while end - start > PIECE_CHARACTERS and self._cuts_words:
                if not (gap := WORD_GAP.search(text, start + PIECE_CHARACTERS, end)):
                    break
                pieces.append(text[start : gap.start()])
                start = gap.start()
            pieces.append(text[start:end])
            start = end
        return pieces

    async def _encode(self, texts: list[str]) -> list["array[int]"]:
        if sum(map(len, texts)) <= INLINE_CHARACTERS:
            encodings = [self._backend.encode(text, add_special_tokens=False) for text in texts]
        else:
            encodings = await asyncio.to_thread(self._backend.encode_batch_fast, texts, add_special_tokens=False)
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


def keeps_words_apart(backend: Any) -> bool:
    """No token may span a gap, and the start of a text may get nothing that the start of a word does not."""

    def ids_of(text: str) -> list[int]:
        return list(backend.encode(text, add_special_tokens=False).ids)

    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip and token.content[-1].isalpha() for token in added):
        return False
    if SPANS_WORDS.search("\n".join(backend.get_vocab())):
        return False
    gaps = (gap.start() for gap in WORD_GAP.finditer(SAMPLE_TEXT))
    return all(ids_of(SAMPLE_TEXT[:gap]) + ids_of(SAMPLE_TEXT[gap:]) == ids_of(SAMPLE_TEXT) for gap in gaps)


def _special_ids_around(backend: Any) -> tuple["array[int]", "array[int]"]:
    """Those that `add_special_tokens` puts before and after any text."""
    encoding = backend.encode(SAMPLE_TEXT, add_special_tokens=True)
    of_text = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return array("I", encoding.ids[: of_text[0]]), array("I", encoding.ids[of_text[-1] + 1 :])


def _any_of(texts: list[str]) -> str:
    """Grouped by their first two characters, which keeps a search quick among hundreds."""
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(text[:2], []).append(re.escape(text[2:]))
    return "|".join(f"{re.escape(start)}(?:{'|'.join(ends)})" for start, ends in groups.items())


def _size_bytes(piece: Piece) -> int:
    return sys.getsizeof(piece[0]) + sys.getsizeof(piece[1]) + ENTRY_BYTES
