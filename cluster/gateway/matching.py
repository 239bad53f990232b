"""Each pod's hit for a request, in every tier."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.engine.render.renderer import Rendered
from cluster.gateway.fleet import Fleet
from cluster.index.mirror import Pod
from cluster.prefix.holders import Holders
from cluster.prefix.layout import floor_to
from cluster.routing.cost import Match
from cluster.routing.expect import Keyed, expected_hit
from cluster.store.names import shelves


@dataclass
class _Peers:
    """Pods of one layout."""

    holders: Holders
    sent: defaultdict[str, list[Keyed]]  # the prompts that each has yet to announce
    by_pool: defaultdict[tuple[str | None, bool], list[str]]  # by their space and whether they restore inside a block


def find_matches(fleet: Fleet, pods: list[Pod], prompts: list[Rendered]) -> defaultdict[str, Match]:
    matches: defaultdict[str, Match] = defaultdict(Match)
    predicted = {pod.card.id: pod.card for pod in pods if fleet.predicts(pod.card)}
    for layout, holders in fleet.mirror.holders.items():
        peers = _Peers(holders, defaultdict(list), defaultdict(list))
        for claim in fleet.claims.unannounced.values():
            if claim.pod in holders.bit_of:
                peers.sent[claim.pod] += [(each.keys.get(layout.scheme, []), each.tokens) for each in claim.prompts]
        for pod_id in holders.bit_of.keys() & predicted.keys():
            if pool := predicted[pod_id].pool:
                peers.by_pool[pool.space, pool.partial_hits].append(pod_id)
        for prompt in prompts:
            for pod_id, match in _match(fleet, peers, prompt.keys.get(layout.scheme, []), prompt.tokens).items():
                if pod_id in predicted:
                    matches[pod_id] += match
    return matches


def _match(fleet: Fleet, peers: _Peers, keys: Sequence[int], tokens: int) -> dict[str, Match]:
    holders, layout = peers.holders, peers.holders.layout
    local = holders.hits(keys, tokens)
    for pod, earlier in peers.sent.items():
        local[pod] = max(local[pod], expected_hit(layout, (keys, tokens), earlier))
    matches = {pod: Match(hit, hit) for pod, hit in local.items()}
    for (space, partial_hits), members in peers.by_pool.items():
        starts = {pod: local[pod] for pod in members}
        from_host = from_any = holders.restored_hits(keys, tokens, starts, partial_hits)
        if space:
            places = shelves(space, len(layout.groups))
            from_any = holders.restored_hits(keys, tokens, starts, partial_hits, fleet.stored_keys(), places)
        for pod, hit in from_any.items():
            if hit > local[pod]:
                start = floor_to(local[pod], layout.block_tokens)
                host_tokens = from_host[pod] - start if from_host[pod] > local[pod] else 0
                matches[pod] = Match(local[pod], hit, host_tokens, hit - start - host_tokens)
    return matches
