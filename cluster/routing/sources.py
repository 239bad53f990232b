"""Which peers a pod reads a restore from, and which of their copies the fleet can then spare.

The pod that serves a prompt saves it to its host memory, and then tells the other holders that their copies are spare.
They evict those first, so N pods hold nearly N times one pod's prefixes. Only the hot start of a prompt, such as a
system prompt, is kept by every pod that uses it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, repeat
from random import Random
from typing import NamedTuple

from cluster.prefix.hit import ALL_PODS, Masks, longest_hits
from cluster.prefix.holders import Holders, draw_pod
from cluster.prefix.holdings import DEVICE, HOST
from cluster.prefix.layout import Layout, floor_to, whole_blocks_only
from cluster.routing.cost import Match
from cluster.routing.expect import Keyed
from cluster.routing.matching import LayoutView

MAX_SOURCES = 8
# A prefix is hot when recent prompts have left it on this many devices. So all routers agree on what is hot, and it
# takes no more of a pod's host memory than its device holds. A count of prompts would call any long conversation hot.
HOT_DEVICES = 4
MAX_HOLDERS = 4


def choose_sources(view: LayoutView, pod: str, prompts: Iterable[tuple[Keyed, Match]], rng: Random) -> list[str]:
    """Few peers that together hold what these matches need, the one with most of it first. Among equals it draws.

    If that takes more than `MAX_SOURCES`, the end of the prompt is left out, so match again with those named.
    """
    needed: Counter[int] = Counter()
    for prompt, match in prompts:
        if match.peer_tokens:
            needed.update(_peers_by_entry(view, pod, prompt, match))
    shares: list[_Portion] = []
    for peers, entries in needed.items():
        share = next((each for each in shares if each.peers & peers), None)
        if share:
            share.peers &= peers
            share.entries += entries
        elif len(shares) < MAX_SOURCES:
            shares.append(_Portion(peers, entries))
    shares.sort(key=lambda share: -share.entries)
    return [view.holders.pod_of[draw_pod(share.peers, rng)] for share in shares]


@dataclass(slots=True)
class _Portion:
    """Some of a restore's entries, and the peers that hold all of them."""

    peers: int
    entries: int


def _peers_by_entry(view: LayoutView, pod: str, prompt: Keyed, match: Match) -> list[int]:
    """For each entry that the pod would read from a peer, from the prompt's start, the peers that hold it.

    The hit rule says which entries those are, by asking for them.
    """
    holders = view.holders
    tiers = view.tiers[pod]
    keys, tokens = prompt
    layout = holders.layout if tiers.partial_hits else whole_blocks_only(holders.layout)
    bit = holders.bit_of[pod]
    unit = layout.scheme.unit_tokens
    groups = zip(holders.masks[HOST], holders.behind(view.store, tiers.namespaces), strict=True)
    asked = [_Asked(keys, host, own_and_store, bit, tiers.peers) for host, own_and_store in groups]
    places = range(min(_last_needed(layout, match.hit_tokens) // unit, len(keys)))  # they stand in for keys
    longest_hits(layout, asked, places, tokens, bit, floor_to(match.local_tokens, layout.block_tokens))
    return [peers for _, peers in sorted(entry for group in asked for entry in group.from_peers.items())]


def _last_needed(layout: Layout, hit_tokens: int) -> int:
    """A hit inside a block may use a page that runs on to the block's end, and a draft group matches further still."""
    end = floor_to(hit_tokens + layout.block_tokens - 1, layout.block_tokens)
    if any(group.draft for group in layout.groups):
        return end + 2 * layout.block_tokens
    return end


@dataclass(slots=True)
class _Asked:
    """One group's entries along a prompt, by their places. It notes those that come from a peer."""

    keys: Sequence[int]
    host: Masks
    own_and_store: Masks
    bit: int
    peers: int
    from_peers: dict[int, int] = field(default_factory=dict)

    def get(self, place: int, default: int, /) -> int:
        key = self.keys[place]
        holding = self.host.get(key, 0)
        if holding & self.peers and not holding & self.bit:
            self.from_peers[place] = holding & self.peers
            return ALL_PODS
        return self.own_and_store.get(key, default)


class Copies(NamedTuple):
    hot_tokens: int
    holders: list[str]  # other pods with a copy of some of the rest, the longest first


def find_copies(holders: Holders, keys: Sequence[int], hit_tokens: int, pod: str, peers: int) -> Copies:
    on_devices = _holding(holders, DEVICE, keys, hit_tokens)
    hot_tokens = max((end for end, pods in on_devices if (pods & peers).bit_count() >= HOT_DEVICES), default=0)
    named: list[str] = []
    others = peers & ~holders.bit_of[pod]
    for end, pods in sorted(_holding(holders, HOST, keys, hit_tokens), reverse=True):
        if end <= hot_tokens or len(named) >= MAX_HOLDERS:
            break
        named += holders.pods_in(pods & others)
        others &= ~pods
    return Copies(hot_tokens, named[:MAX_HOLDERS])


def _holding(holders: Holders, tier: int, keys: Sequence[int], hit_tokens: int) -> list[tuple[int, int]]:
    """Each set of pods that holds an entry at a block edge or at the hit, with the last position at which it does."""
    unit = holders.layout.scheme.unit_tokens
    found: list[tuple[int, int]] = []
    for group, masks in zip(holders.layout.groups, holders.masks[tier], strict=True):
        block = group.block_tokens
        step = group.block_tokens // unit
        # A long prompt has thousands of blocks and few sets of holders, so this loop is left to C.
        last_ends = dict(zip(map(masks.get, keys[step - 1 :: step], repeat(0)), count(block, block), strict=False))
        found += zip(last_ends.values(), last_ends, strict=True)
        if 0 < hit_tokens <= len(keys) * unit:
            found.append((hit_tokens, masks.get(keys[hit_tokens // unit - 1], 0)))
    return found
