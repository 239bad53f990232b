"""What earlier prompts held, in finer steps than an engine's keys, whether it was cached or not."""

import re
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from heapq import nlargest
from typing import NamedTuple

from cluster.prefix.recent import Recent

STEP_TOKENS = 16
MAX_MARKS = 500_000
MAX_PHRASES = 200_000
COMPARED_PHRASES = 8
SEARCHED_CHARACTERS = 4000  # of a system prompt's start
_PHRASE = re.compile(r"[^.,;:!?\n\d\u3002\uff0c]+")  # it stops at a digit too, since a time needs no full stop


class Phrase(NamedTuple):
    """One of a system prompt's longest."""

    characters: int
    mark: int
    chained_mark: int  # of the prompt up to its end


def marks_of(tokens: Sequence[int], mark: int) -> list[int]:
    """One for each step after `mark`, the last of which may be short. Each names everything up to its end."""
    return [mark := hash((mark, *tokens[at : at + STEP_TOKENS])) for at in range(0, len(tokens), STEP_TOKENS)]


def system_phrases(text: str, seed: Hashable) -> tuple[Phrase, ...]:
    longest = nlargest(COMPARED_PHRASES, _PHRASE.finditer(text, 0, SEARCHED_CHARACTERS), lambda found: len(found[0]))
    return tuple(
        Phrase(len(found[0]), hash((seed, found[0])), hash((seed, 0, text[: found.end()]))) for found in longest
    )


class SeenPrompts:
    def __init__(self, step_tokens: int = STEP_TOKENS) -> None:
        self._step_tokens = step_tokens
        self._marks = Recent(MAX_MARKS * STEP_TOKENS // step_tokens)
        self._phrases = Recent(MAX_PHRASES)

    def tokens(self, marks: Sequence[int], prompt_tokens: int) -> int:
        # A prompt is always added whole, so the marks that are known come first.
        known = bisect_left(marks, True, key=lambda mark: mark not in self._marks)
        return min(known * self._step_tokens, prompt_tokens)

    def changed_its_start(self, system: Sequence[Phrase]) -> bool:
        """Whether most of a system prompt is known text that comes after something new."""
        moved = (each for each in system if each.mark in self._phrases and each.chained_mark not in self._phrases)
        return 2 * sum(each.characters for each in moved) > sum(each.characters for each in system)

    def add(self, marks: Sequence[int], system: Sequence[Phrase]) -> None:
        first_to_add = bisect_left(marks, True, key=lambda mark: not self._marks.is_new(mark))
        self._marks.add(marks[first_to_add:])
        self._phrases.add(mark for each in system for mark in (each.mark, each.chained_mark))
