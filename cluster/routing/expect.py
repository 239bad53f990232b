"""The hit that a prompt will get from prompts that were sent to a pod, but that the pod has not yet announced."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence

from cluster.prefix.layout import Layout, floor_to
from cluster.routing.placement import checkpoint_for, own_checkpoints, resumes_anywhere

Keyed = tuple[Sequence[int], int]  # a prompt's keys and its length in tokens


def expected_hit(layout: Layout, prompt: Keyed, earlier: Iterable[Keyed], placing: bool = False) -> int:
    """When `placing`, the pod has an earlier prompt leave a checkpoint at the branch, unless it is past it already."""
    keys, prompt_tokens = prompt
    hits, branches = [0], []
    for earlier_keys, earlier_tokens in earlier:
        shared = min(shared_units(keys, earlier_keys) * layout.scheme.unit_tokens, prompt_tokens - 1)
        branch = checkpoint_for(layout, shared + layout.scheme.lookahead_tokens)
        own = own_checkpoints(layout, earlier_tokens)
        hits += [min(branch, own[1])] if placing else [position for position in own if position <= branch]
        branches.append(floor_to(branch, layout.block_tokens))
    # The second prompt through a branch leaves a state there (`shared_prefix_boundary` in vLLM's scheduler).
    return max(hits + sorted(branches, reverse=True)[0 if resumes_anywhere(layout) else 1 :])


def shared_units(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> int:
    # Keys are chained: once two prompts differ, they differ from there on.
    return bisect_left(range(min(len(ours), len(theirs))), True, key=lambda unit: ours[unit] != theirs[unit])
