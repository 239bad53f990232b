"""Each pod's hit for one prompt, in every tier."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.prefix.holders import Holders
from cluster.prefix.layout import floor_to
from cluster.routing.cost import Match, Matches
from cluster.routing.expect import Keyed, expected_hit


class RestoreOptions(NamedTuple):
    """What a pod restores from, besides its own host memory."""

    partial_hits: bool  # whether it restores inside a block
    namespaces: tuple[int, ...] = ()  # its part of the store
    peers: int = 0  # a mask of the pods whose host memory it may read


@dataclass
class LayoutView:
    """What a router knows of some pods of one layout."""

    holders: Holders
    pods: list[str]
    store: Container[int] = ()
    placing: bool = False
    sent: dict[str, list[Keyed]] = field(default_factory=dict)  # the prompts that each has yet to announce
    tiers: dict[str, RestoreOptions] = field(default_factory=dict)  # of those that restore


def match_prompt(view: LayoutView, keys: Sequence[int], tokens: int) -> dict[str, Matches]:
    local = view.holders.hits(keys, tokens, view.pods)
    for pod, earlier in view.sent.items():
        local[pod] = max(local[pod], expected_hit(view.holders.layout, (keys, tokens), earlier, view.placing))
    matches = {}
    alike: defaultdict[RestoreOptions, dict[str, int]] = defaultdict(dict)
    for pod, hit in local.items():
        if pod in view.tiers:
            alike[view.tiers[pod]][pod] = hit
        else:
            matches[pod] = _device_only(hit)
    for tiers, local_hits in alike.items():
        matches |= match_restores(view, tiers, (keys, tokens), local_hits)
    return matches


def match_restores(
    view: LayoutView, tiers: RestoreOptions, prompt: Keyed, local_hits: Mapping[str, int]
) -> dict[str, Matches]:
    """A pod reads each entry from its own host memory, or else from a peer's, or else from the store."""

    def hits(pods: Mapping[str, int], namespaces: tuple[int, ...], peers: int) -> dict[str, int]:
        return view.holders.restored_hits(*prompt, pods, tiers.partial_hits, view.store, namespaces, peers)

    with_all = hits(local_hits, tiers.namespaces, tiers.peers)
    matches = {pod: _device_only(local) for pod, local in local_hits.items() if with_all[pod] <= local}
    gaining = {pod: local for pod, local in local_hits.items() if pod not in matches}
    own = hits(gaining, (), 0) if tiers.namespaces or tiers.peers else with_all
    if tiers.namespaces and tiers.peers:
        with_store = hits(gaining, tiers.namespaces, 0)
        with_peers = hits(gaining, (), tiers.peers)
    elif tiers.namespaces:
        with_store = with_all
        with_peers = own
    else:
        with_store = own
        with_peers = with_all

    for pod, local in gaining.items():
        start = floor_to(local, view.holders.layout.block_tokens)
        own_end = own[pod] if own[pod] > local else start
        alone = Match(local, local)
        if with_store[pod] > local:
            alone = Match(local, with_store[pod], own_end - start, store_tokens=with_store[pod] - own_end)
        hit = with_all[pod]
        peer_tokens = hit - with_store[pod]  # at least, as when a peer fills a gap in the store
        if with_peers[pod] > own[pod]:
            peer_tokens = with_peers[pod] - own_end
        shared = alone
        if peer_tokens > 0:
            shared = Match(local, hit, own_end - start, hit - own_end - peer_tokens, peer_tokens)
        matches[pod] = Matches(alone, shared)
    return matches


def _device_only(hit_tokens: int) -> Matches:
    match = Match(hit_tokens, hit_tokens)
    return Matches(match, match)
