"""Where a pod should keep a checkpoint, and which ones a conversation has left behind.

A checkpoint is a Mamba state, or a window of blocks, that a later prompt can resume from.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from cluster.prefix.layout import CacheGroup, Layout, floor_to
from cluster.prefix.recent import Recent

# The chance that a later prompt leaves this one at each kind of place.
BRANCH = 0.5
SYSTEM_END = 0.5
CERTAIN = 1.0
EDITED_END = 0.25
EDITED_TOKENS = 64  # how much of its end a prompt that is sent again may have changed
DISPLACED_REUSE = 0.1  # the chance that what a checkpoint pushes out of a full cache would have been used
MAX_STEP_TOKENS = 128  # a busy engine takes the extra step anyway
MAX_PLACED = 4
# Just under the 8,192 tokens of a GPU's usual step, so that these checkpoints move its chunks' ends and add few.
STRIDE_TOKENS = 7168
MAX_STRIDES = 16
LARGEST_STRIDE_SHARE = 0.25  # a checkpoint's size, over that of a stride's attention
QUESTION_TOKENS = 192  # a question that may change
LONG_TEXT_TOKENS = 2048  # the least text before a question that is worth keeping
MAX_KEYS = 100_000
MAX_SUPERSEDED = 4
SEARCHED_UNITS = 1024
HeldAmong = Callable[[Sequence[int]], set[int]]  # from some keys to those that the fleet holds


class Anchor(NamedTuple):
    shared_tokens: int  # a later prompt may share this much, and no more
    chance: float


def resumes_anywhere(layout: Layout) -> bool:
    return all(group.kind in ("full", "chunked") for group in layout.groups)


def resumes_after_answers(layout: Layout) -> bool:
    """Whether a next turn hits up to the last block edge of the answer that it holds."""
    return all(group.kind in ("full", "mamba") for group in layout.groups)


def dropped_tokens(layout: Layout) -> int:
    """With speculation, a prompt must share this much past a position to resume there."""
    return layout.scheme.lookahead_tokens + layout.match_tokens * any(group.draft for group in layout.groups)


def checkpoint_for(layout: Layout, shared_tokens: int) -> int:
    return floor_to(max(shared_tokens - dropped_tokens(layout), 0), layout.match_tokens)


def own_checkpoints(layout: Layout, prompt_tokens: int) -> tuple[int, int]:
    """Those that vLLM keeps unasked: at the prompt's last block edge, and at its last match unit."""
    tail = checkpoint_for(layout, prompt_tokens - (not layout.scheme.lookahead_tokens))
    return floor_to(tail, layout.block_tokens), tail


def chunk_stops(layout: Layout, prompt_tokens: int) -> set[int]:
    """The checkpoints that end a chunk of any prompt. A window of blocks is kept without that."""
    if any(group.kind == "mamba" for group in layout.groups):
        return set(own_checkpoints(layout, prompt_tokens))
    return set()


def entries_of(group: CacheGroup, position: int) -> range:
    """The positions of a group's entries that make up a checkpoint. Full attention has none of its own."""
    if group.kind == "window":
        first = max(position - group.span_tokens, 0)
        return range(position + group.draft * group.block_tokens, first, -group.block_tokens)
    if group.kind == "mamba":
        return range(position, position + 1)
    return range(0)


def place(
    layout: Layout, prompt_tokens: int, hit_tokens: int, anchors: Iterable[Anchor], step_tokens: float, full: bool
) -> list[int]:
    """Positions in rising order. The pod makes those above its hit, and keeps the others fresh.

    A checkpoint must be expected to spare more tokens than its extra step and, in a `full` cache, its pages cost.
    """
    if resumes_anywhere(layout):
        return []
    edge, tail = own_checkpoints(layout, prompt_tokens)
    cost_tokens = min(step_tokens + 1, MAX_STEP_TOKENS) + full * DISPLACED_REUSE * _size_tokens(layout)
    # Where both of vLLM's own sit in the prompt's last words, a small edit there would lose all of it.
    edited = _edited_end(layout, prompt_tokens)
    placed: list[int] = []
    for shared_tokens, chance in sorted([*anchors, *([] if full else [edited])], key=lambda each: -each.chance):
        position = checkpoint_for(layout, shared_tokens)
        if not 0 < position < tail or position == edge or position in placed:
            continue
        nearest = max(each for each in (min(hit_tokens, position), edge, *placed) if each <= position)
        # One at the hit costs nothing, and a hit that is only expected may not come.
        if chance == CERTAIN or position == hit_tokens or chance * (position - nearest) >= cost_tokens:
            placed.append(position)
    return sorted(placed[:MAX_PLACED])


def place_in_new_text(layout: Layout, prompt_tokens: int, hit_tokens: int, placed: Sequence[int]) -> list[int]:
    """`placed`, and more for a pod with host memory, where a checkpoint outlasts the device's cache.

    Nothing tells where a later prompt will leave a long new text, such as a document. With these it loses a stride at
    most, and little if only the question after the text has changed.
    """
    if resumes_anywhere(layout) or _size_tokens(layout) > LARGEST_STRIDE_SHARE * STRIDE_TOKENS:
        return list(placed)
    block = layout.block_tokens
    edge, _ = own_checkpoints(layout, prompt_tokens)
    guess = checkpoint_for(layout, _edited_end(layout, prompt_tokens).shared_tokens)
    known = [position for position in placed if position != guess]  # up to these, the prompt's branches are known
    start = floor_to(max([hit_tokens, *known]), block)
    stride = max(floor_to(STRIDE_TOKENS, block), block)
    added = list(range(start + stride, edge - LONG_TEXT_TOKENS // 2, stride)[:MAX_STRIDES])
    before_question = floor_to(prompt_tokens - QUESTION_TOKENS, block)
    if max([start, *added]) + LONG_TEXT_TOKENS <= before_question < edge:
        added.append(before_question)
    return sorted({*placed, *added})


def _edited_end(layout: Layout, prompt_tokens: int) -> Anchor:
    return Anchor(floor_to(max(prompt_tokens - EDITED_TOKENS, 0), layout.block_tokens), EDITED_END)


def _size_tokens(layout: Layout) -> int:
    """The pages of one checkpoint, as the tokens of attention that they would hold."""
    sparse = (group for group in layout.groups if group.kind in ("mamba", "window"))
    size = sum(len(group.engine_groups) * max(group.span_tokens, group.block_tokens) for group in sparse)
    return size // max(sum(len(group.engine_groups) for group in layout.groups if group.kind == "full"), 1)


class SupersededCheckpoints:
    """A checkpoint is shared if it was placed, or if two prompts have resumed from it. Any other serves one turn."""

    def __init__(self) -> None:
        self._resumed = Recent(MAX_KEYS)
        self._shared = Recent(MAX_KEYS)

    def find(
        self, layout: Layout, keys: Sequence[int], hit_tokens: int, kept: Collection[int], held_among: HeldAmong
    ) -> list[int]:
        """The last few below the hit. The hit's own stays, for a prompt whose last message is edited."""
        unit = layout.scheme.unit_tokens
        match = layout.match_tokens
        if not 0 < hit_tokens <= len(keys) * unit or keys[hit_tokens // unit - 1] in self._shared:
            return []
        below = range(hit_tokens - match, 0, -match)[:SEARCHED_UNITS]
        if not below:
            return []
        keys_below = list(keys[below[0] // unit - 1 :: -(match // unit)][: len(below)])
        held = sorted(below[keys_below.index(key)] for key in held_among(keys_below) if key not in self._shared)
        return [position for position in reversed(held) if position not in kept][:MAX_SUPERSEDED]

    def note(self, layout: Layout, keys: Sequence[int], hit_tokens: int, kept: Collection[int]) -> None:
        unit = layout.scheme.unit_tokens
        self._shared.add(keys[at // unit - 1] for at in kept if at != hit_tokens and at <= len(keys) * unit)
        if 0 < hit_tokens <= len(keys) * unit:
            key = keys[hit_tokens // unit - 1]
            (self._shared if key in self._resumed else self._resumed).add([key])
