"""Hashes only the new part of a prompt. It remembers stretches of tokens, each by the hash of all before it."""

import zlib
from array import array
from collections.abc import Callable, Hashable

from cluster.prefix.keys import Prompt, chain_hashes, media_between, short_key
from cluster.prefix.layout import Scheme
from cluster.router.tokenize.shared_cache import SharedCache
from cluster.routing.seen import marks_of

STRETCH_TOKENS = 512
MAX_STRETCHES = 20_000  # of 6 KB at most, with their keys and marks


class Hashes:
    def __init__(self, digest: Callable[[object], bytes], max_stretches: int = MAX_STRETCHES) -> None:
        self._digest = digest
        self._keys: SharedCache[Hashable, tuple[bytes, list[int]]] = SharedCache(max_stretches)
        self._marks: SharedCache[Hashable, list[int]] = SharedCache(max_stretches)

    def keys(self, prompt: Prompt, scheme: Scheme) -> list[int]:
        tokens = _packed(prompt)
        lookahead = scheme.lookahead_tokens
        stretch = max(STRETCH_TOKENS // scheme.unit_tokens, 1) * scheme.unit_tokens
        parent = scheme.root
        keys = list[int]()
        for start in range(0, len(tokens), stretch):
            part = tokens[start : start + stretch + lookahead]
            salt = None if start else prompt.salt
            media = media_between(prompt.media, start, start + len(part)) if prompt.media else ()
            name = (parent, scheme, salt, prompt.lora, part.tobytes(), media)
            if (known := self._keys.get(name)) is None:
                hashes = chain_hashes(Prompt(part, salt, prompt.lora, media), scheme, self._digest, parent)
                known = hashes[-1] if hashes else parent, list(map(short_key, hashes))
                if len(part) == stretch + lookahead:
                    self._keys[name] = known
            parent = known[0]
            keys += known[1]
        return keys

    def marks(self, prompt: Prompt, seed: Hashable) -> list[int]:
        tokens = _with_image_names(prompt)
        marks = [hash((seed, prompt.salt, prompt.lora))]
        stretch = STRETCH_TOKENS
        for start in range(0, len(tokens), stretch):
            part = tokens[start : start + stretch]
            # A mark only explains and places, so the tokens' hash will do for the tokens.
            if (known := self._marks.get(name := (marks[-1], hash(part.tobytes())))) is None:
                known = marks_of(part, marks[-1])
                if len(part) == stretch:
                    self._marks[name] = known
            marks += known
        return marks[1:]


def _with_image_names(prompt: Prompt) -> "array[int]":
    """Two images of one size have the same tokens, so a hash of each one's name takes the place of its first."""
    if not prompt.media:
        return _packed(prompt)
    tokens = _packed(prompt)[:]
    for item in prompt.media:
        if item.offset < len(tokens):
            tokens[item.offset] = zlib.crc32(item.name.encode())
    return tokens


def _packed(prompt: Prompt) -> "array[int]":
    return prompt.tokens if isinstance(prompt.tokens, array) else array("I", prompt.tokens)
