"""Each pod's hit for a request, from the mirror and from this router's own claims."""

from collections import defaultdict

from cluster.engine.render.renderer import Rendered
from cluster.gateway.fleet import Fleet
from cluster.index.mirror import Pod
from cluster.routing.cost import Match
from cluster.routing.matching import Peers, match_prompt
from cluster.store.names import shelves


def find_matches(fleet: Fleet, pods: list[Pod], prompts: list[Rendered]) -> defaultdict[str, Match]:
    matches: defaultdict[str, Match] = defaultdict(Match)
    for layout, holders in fleet.mirror.holders.items():
        cards = [pod.card for pod in pods if pod.card.id in holders.bit_of and fleet.predicts(pod.card)]
        peers = Peers(holders, [card.id for card in cards], fleet.stored_keys(), fleet.config.placement)
        for card in cards:
            sent = fleet.claims.sent(card.id)
            peers.sent[card.id] = [(each.keys.get(layout.scheme, []), each.tokens) for each in sent]
            if card.pool:
                peers.by_pool[shelves(card.space, len(layout.groups)), card.pool.partial_hits].append(card.id)
        for prompt in prompts if cards else ():
            for pod_id, match in match_prompt(peers, prompt.keys.get(layout.scheme, []), prompt.tokens).items():
                matches[pod_id] += match
    return matches
