"""Prompts that were sent to a pod, but that it has not yet announced, and the hit that they will give."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

from cluster.prefix.layout import Layout, floor_to
from cluster.routing.placement import checkpoint_for, own_checkpoints, resumes_anywhere
from cluster.routing.request import HashedPrompt

MAX_LEADERS = 32  # the last prompts on a pod that a new one is compared with
Keyed = tuple[Sequence[int], int]  # a prompt's keys and its length in tokens


class UnannouncedPrompts:
    def __init__(self) -> None:
        self._by_pod: defaultdict[str, dict[str, list[HashedPrompt]]] = defaultdict(dict)  # and then by ticket
        self._by_mark: dict[int, tuple[str, str]] = {}  # the pod and the ticket of the last prompt with that mark

    def add(self, pod: str, ticket: str, prompts: list[HashedPrompt]) -> None:
        self._by_pod[pod][ticket] = prompts
        if prompts:
            self._by_mark |= dict.fromkeys(_landmarks(prompts[0]), (pod, ticket))

    def remove(self, pod: str, ticket: str) -> None:
        prompts = self._by_pod[pod].pop(ticket)
        if not self._by_pod[pod]:
            del self._by_pod[pod]
        if not prompts:
            return
        for mark in _landmarks(prompts[0]):
            if self._by_mark.get(mark) == (pod, ticket):
                del self._by_mark[mark]

    def on_pod(self, pod: str) -> list[HashedPrompt]:
        """The last few."""
        if pod not in self._by_pod:
            return []
        requests = islice(reversed(self._by_pod[pod].values()), MAX_LEADERS)
        return [prompt for prompts in requests for prompt in prompts[:MAX_LEADERS]]

    def nearest_pod(self, prompt: HashedPrompt) -> str | None:
        """Where the prompt that shares most with this one went, roughly."""
        for mark in reversed(_landmarks(prompt)):
            if mark in self._by_mark:
                return self._by_mark[mark][0]
        return None


def _landmarks(prompt: HashedPrompt) -> list[int]:
    """Its marks at each power of two."""
    return [prompt.marks[(1 << power) - 1] for power in range(len(prompt.marks).bit_length())]


def expected_hit(layout: Layout, prompt: Keyed, earlier: Iterable[Keyed], placing: bool = False) -> int:
    """When `placing`, the pod has an earlier prompt leave a checkpoint at the branch, unless it is past it already."""
    keys, prompt_tokens = prompt
    hits = [0]
    branches = []
    for earlier_keys, earlier_tokens in earlier:
        if not (keys and earlier_keys and keys[0] == earlier_keys[0]):
            continue
        shared = min(shared_units(keys, earlier_keys) * layout.scheme.unit_tokens, prompt_tokens - 1)
        branch = checkpoint_for(layout, shared + layout.scheme.lookahead_tokens)
        own = own_checkpoints(layout, earlier_tokens)
        hits += [min(branch, own[1])] if placing else [position for position in own if position <= branch]
        branches.append(floor_to(branch, layout.block_tokens))
    # The second prompt through a branch leaves a state there (`shared_prefix_boundary` in vLLM's scheduler).
    if branches and not resumes_anywhere(layout):
        branches.remove(max(branches))
    return max(hits + branches)


def shared_units(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> int:
    # Keys are chained: once two prompts differ, they differ from there on.
    return bisect_left(range(min(len(ours), len(theirs))), True, key=lambda unit: ours[unit] != theirs[unit])
