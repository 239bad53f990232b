"""What earlier prompts held, in finer steps than an engine's keys, whether it was cached or not."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence

from cluster.prefix.recent import Recent

STEP_TOKENS = 16
MOST_MARKS, MOST_SYSTEM_PROMPTS = 500_000, 20_000
SYSTEM_TAIL_CHARACTERS = 200


def marks_of(tokens: Sequence[int], mark: int) -> list[int]:
    """One for each step after `mark`, the last of which may be short. Each names everything up to its end."""
    return [mark := hash((mark, *tokens[at : at + STEP_TOKENS])) for at in range(0, len(tokens), STEP_TOKENS)]


def system_marks(text: str, seed: Hashable) -> tuple[int, int] | None:
    """Of a system prompt's end, and of its whole."""
    long_enough = len(text) > SYSTEM_TAIL_CHARACTERS
    return (hash((seed, "end", text[-SYSTEM_TAIL_CHARACTERS:])), hash((seed, text))) if long_enough else None


class SeenPrompts:
    def __init__(self, step_tokens: int = STEP_TOKENS) -> None:
        self._step_tokens = step_tokens
        self._marks, self._systems = Recent(MOST_MARKS * STEP_TOKENS // step_tokens), Recent(MOST_SYSTEM_PROMPTS)

    def tokens(self, marks: Sequence[int], prompt_tokens: int) -> int:
        # A prompt is always added whole, so the marks that are known come first.
        known = bisect_left(marks, True, key=lambda mark: mark not in self._marks)
        return min(known * self._step_tokens, prompt_tokens)

    def changed_its_start(self, system: tuple[int, int] | None) -> bool:
        return system is not None and system[0] in self._systems and system[1] not in self._systems

    def add(self, marks: Sequence[int], system: tuple[int, int] | None) -> None:
        first_to_add = bisect_left(marks, True, key=lambda mark: not self._marks.is_new(mark))
        self._marks.add(marks[first_to_add:])
        self._systems.add(system or ())
