"""The few pods of a large fleet that are worth costing for a request, found without a look at each."""

from collections.abc import Iterator
from random import Random

from cluster.prefix.hit import longest_hits
from cluster.prefix.holders import Holders, draw_pod
from cluster.prefix.holdings import TIERS
from cluster.protocol.pod_info import PodInfo
from cluster.routing.fleet_view import FleetView, ReadyPods
from cluster.routing.request import HashedPrompt, RoutedRequest

WHOLE_FLEET_PODS = 16  # up to this many, all are costed
LONGEST_HITS = 2
PODS_FOR_A_HIT = 2
IDLE_PODS = 3


def shortlist(request: RoutedRequest, ready: ReadyPods, fleet: FleetView, rng: Random) -> list[PodInfo]:
    """Those with the longest hits, and some idle ones. Among equals it draws, so that routers do not herd."""
    if len(ready.infos) <= WHOLE_FLEET_PODS or request.media_hash is not None:
        return ready.infos
    pods = rng.sample(ready.idlest, IDLE_PODS)
    first_prompts = [rendering.prompts[0] for rendering in request.renderings.values() if rendering.prompts]
    for prompt in first_prompts:
        if pod := fleet.unannounced.nearest_pod(prompt):
            pods.append(pod)
        for holders in fleet.holders.values():
            pods += _with_longest_hits(holders, ready.mask(holders), prompt, rng)
    return [ready.by_id[pod] for pod in dict.fromkeys(pods) if pod in ready.by_id]


def _with_longest_hits(holders: Holders, among: int, prompt: HashedPrompt, rng: Random) -> Iterator[str]:
    if not among:
        return
    keys = prompt.keys.get(holders.layout.scheme, [])
    for tier in TIERS:
        hits = longest_hits(holders.layout, holders.masks[tier], keys, prompt.tokens, among)
        for hit_tokens, pods in sorted(hits, reverse=True)[:LONGEST_HITS]:
            if hit_tokens == 0:
                continue
            for _ in range(min(PODS_FOR_A_HIT, pods.bit_count())):
                bit = draw_pod(pods, rng)
                pods ^= bit
                yield holders.pod_of[bit]
