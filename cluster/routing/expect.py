"""The hit that a prompt will get from prompts that were sent to a pod, but that the pod has not yet announced."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from cluster.prefix.layout import Layout, floor_to

Keyed = tuple[Sequence[int], int]  # a prompt's keys and its length in tokens


def expected_hit(layout: Layout, prompt: Keyed, earlier: Iterable[Keyed]) -> int:
    keys, prompt_tokens = prompt
    block, match = layout.block_tokens, layout.match_tokens
    resumes_anywhere = all(group.kind == "full" for group in layout.groups)
    hits, branches = [0], []
    for earlier_keys, earlier_tokens in earlier:
        shared = min(_shared_units(keys, earlier_keys) * layout.scheme.unit_tokens, prompt_tokens - 1)
        branches.append(floor_to(shared, block))
        # A prompt leaves its state at its last block edge and at its last match unit.
        hits += [end for unit in (block, match) if (end := floor_to(earlier_tokens - 1, unit)) <= shared]
    # The second prompt through a branch leaves a state there (`shared_prefix_boundary` in vLLM's scheduler).
    hits += sorted(branches, reverse=True)[0 if resumes_anywhere else 1 :]
    dropped = match if any(group.draft for group in layout.groups) else 0
    return max(max(hits) - dropped, 0)


def _shared_units(ours: Sequence[int], theirs: Sequence[int]) -> int:
    # Keys are chained: once two prompts differ, they differ from there on.
    return bisect_left(range(min(len(ours), len(theirs))), True, key=lambda unit: ours[unit] != theirs[unit])
