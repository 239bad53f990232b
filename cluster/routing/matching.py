"""Each pod's hit for one prompt, in every tier."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from cluster.prefix.holders import Holders
from cluster.prefix.layout import floor_to
from cluster.routing.cost import Match
from cluster.routing.expect import Keyed, expected_hit


@dataclass
class Peers:
    """Pods of one layout."""

    holders: Holders
    pods: list[str]
    store: Container[int] = ()
    placing: bool = False
    sent: dict[str, list[Keyed]] = field(default_factory=dict)  # the prompts that each has yet to announce
    # Those that restore, by their shelves in the store and by whether they do so inside a block.
    by_pool: defaultdict[tuple[tuple[int, ...], bool], list[str]] = field(default_factory=lambda: defaultdict(list))


def match_prompt(peers: Peers, keys: Sequence[int], tokens: int) -> dict[str, Match]:
    holders, layout = peers.holders, peers.holders.layout
    local = holders.hits(keys, tokens, peers.pods)
    for pod, earlier in peers.sent.items():
        if earlier:
            local[pod] = max(local[pod], expected_hit(layout, (keys, tokens), earlier, peers.placing))
    matches = {pod: Match(hit, hit) for pod, hit in local.items()}
    for (shelves, partial_hits), members in peers.by_pool.items():
        starts = {pod: local[pod] for pod in members}
        from_host = from_any = holders.restored_hits(keys, tokens, starts, partial_hits)
        if shelves:
            from_any = holders.restored_hits(keys, tokens, starts, partial_hits, peers.store, shelves)
        for pod, hit in from_any.items():
            if hit > local[pod]:
                start = floor_to(local[pod], layout.block_tokens)
                host_tokens = from_host[pod] - start if from_host[pod] > local[pod] else 0
                matches[pod] = Match(local[pod], hit, host_tokens, hit - start - host_tokens)
    return matches
