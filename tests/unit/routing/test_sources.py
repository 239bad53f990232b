from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from cluster.prefix.hit import longest_hits
from cluster.prefix.holders import Holders
from cluster.prefix.holdings import DEVICE, HOST, Change
from cluster.prefix.layout import CacheGroup, Layout, Scheme, floor_to, whole_blocks_only
from cluster.routing.cost import Match
from cluster.routing.matching import LayoutView, RestoreOptions, match_prompt, match_restores
from cluster.routing.sources import HOT_DEVICES, MAX_HOLDERS, MAX_SOURCES, choose_sources, find_copies

FULL, MAMBA = CacheGroup("full", 64, (0,)), CacheGroup("mamba", 64, (1,))
WINDOW = CacheGroup("window", 64, (2,), span_tokens=128)


def layout_of(*groups, unit=64):
    return Layout(Scheme(unit, b""), groups, 64, unit)


def drafting(group, margin_tokens):
    return replace(group, draft=True, draft_margin_tokens=margin_tokens)


LAYOUTS = {
    "attention": layout_of(FULL),
    "hybrid": layout_of(FULL, MAMBA),
    "hybrid, fine unit": layout_of(FULL, MAMBA, unit=16),
    "mamba alone": layout_of(MAMBA, unit=16),
    "window alone": layout_of(WINDOW),
    "window and mamba": layout_of(FULL, WINDOW, MAMBA),
    "small blocks in the window": Layout(Scheme(32, b""), (FULL, replace(WINDOW, block_tokens=32)), 64, 64),
    "chunked": layout_of(FULL, CacheGroup("chunked", 64, (1,), span_tokens=192)),
    "draft window": layout_of(FULL, CacheGroup("draft_window", 64, (1,), span_tokens=128)),
    "speculation": layout_of(drafting(FULL, 64), MAMBA),
    "speculation, fine unit": layout_of(drafting(FULL, 16), MAMBA, unit=16),
    "speculation, windows": layout_of(drafting(FULL, 64), drafting(WINDOW, 64)),
}


def fleet_of(layout, host, device=None):
    """Each pod gives the positions that it holds in each group. A position stands for its own key."""
    holders = Holders(layout)
    for pod in {"reader": ()} | host:
        holders.add_pod(pod)
    for tier, pods in ((HOST, host), (DEVICE, device or {})):
        for pod, held in pods.items():
            holders.apply(pod, [Change(group, list(each), [], tier) for group, each in enumerate(held)])
    return LayoutView(holders, ["reader"], tiers={"reader": RestoreOptions(True, (), holders.everyone)})


def prompt_of(layout, tokens):
    return range(layout.scheme.unit_tokens, tokens + 1, layout.scheme.unit_tokens), tokens


def route(view, tokens, rng):
    """The match with all peers, the sources, and the match with those."""
    prompt = prompt_of(view.holders.layout, tokens)
    match = match_prompt(view, *prompt)["reader"].with_peers
    sources = choose_sources(view, "reader", [(prompt, match)], rng)
    tiers = view.tiers["reader"]._replace(peers=view.holders.mask_of(sources))
    return match, sources, match_restores(view, tiers, prompt, {"reader": match.local_tokens})["reader"].with_peers


def up_to(end):
    return range(64, end + 1, 64)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_named_sources_give_exactly_the_predicted_hit(name):
    layout, rng, counts = LAYOUTS[name], Random(name), Counter()
    namespaces = tuple(1 << 20 + group for group in range(len(layout.groups)))

    def some(share):
        start = rng.choice([0, 0, 200])
        places = [at for at in prompt_of(layout, rng.randint(100, 1000))[0] if at > start]
        return [{at for at in places if rng.random() < share / (8 if at % 64 else 1)} for _ in layout.groups]

    for _ in range(300):
        host = {pod: some(rng.choice([0.3, 0.6, 1])) for pod in ["reader", "stranger", *"abcde"]}
        view = fleet_of(layout, host, {pod: some(rng.choice([0, 0.8])) for pod in host})
        stored, partial_hits, tokens = some(rng.choice([0, 0.5])), rng.random() < 0.7, rng.randint(1, 1000)
        view.store = {at ^ namespace for namespace, places in zip(namespaces, stored, strict=True) for at in places}
        peers = view.holders.mask_of(host.keys() - {"stranger"})
        view.tiers["reader"] = RestoreOptions(partial_hits, namespaces if view.store else (), peers)
        match, sources, named = route(view, tokens, rng)

        # As the pod finds it, in one cache that holds all that it may read.
        tiers = zip(stored, host["reader"], *(host[pod] for pod in sources), strict=True)
        union = [dict.fromkeys(set().union(*group), 1) for group in tiers]
        rule = layout if partial_hits else whole_blocks_only(layout)
        [(hit, _)] = longest_hits(rule, union, *prompt_of(layout, tokens), 1, floor_to(match.local_tokens, 64))
        assert max(hit, match.local_tokens) == named.hit_tokens == match.hit_tokens
        assert len(set(sources)) == len(sources) and set(sources) <= set("abcde")
        assert min(named.host_tokens, named.peer_tokens, named.store_tokens) >= 0
        counts[len(sources)] += 1
    assert counts[0] > 10 and counts[1] > 10


def test_one_restore_draws_on_the_pods_own_memory_and_on_several_peers():
    host = {"reader": (up_to(128), [128]), "a": ([192], []), "b": ([256, 320, 384], []), "c": ([], [320])}
    host["beyond the checkpoint"] = ([448, 512], [])
    view = fleet_of(LAYOUTS["hybrid"], host, device={"a": (up_to(512), [512])})
    _, sources, named = route(view, 600, Random(0))
    assert sources == ["b", "a", "c"] and named == Match(0, 320, host_tokens=128, peer_tokens=192)


def test_a_prompt_in_too_many_pieces_is_restored_as_far_as_the_named_ones_go():
    view = fleet_of(LAYOUTS["attention"], {f"pod{at}": [[at]] for at in up_to(64 * 12)})
    match, sources, named = route(view, 1000, Random(0))
    assert (match.hit_tokens, len(sources), named.hit_tokens) == (64 * 12, MAX_SOURCES, 64 * MAX_SOURCES)


def test_reads_spread_over_the_peers_that_hold_it_all():
    host = {pod: [up_to(512)] for pod in "abc"} | {f"short{number}": [up_to(256)] for number in range(20)}
    view, rng = fleet_of(LAYOUTS["attention"], host), Random(0)
    counts = Counter(tuple(route(view, 600, rng)[1]) for _ in range(300))
    assert counts.keys() == {("a",), ("b",), ("c",)} and min(counts.values()) > 70


@pytest.mark.parametrize(
    ("devices", "hot_tokens", "told"),
    [(HOT_DEVICES, 128, ["long", "short"]), (HOT_DEVICES - 1, 0, ["long", "short", "system"])],
)
def test_copies_above_the_hot_start_are_spare(devices, hot_tokens, told):
    ends = {"reader": 512, "stranger": 512, "short": 192, "long": 448, "system": 128}
    host = {pod: [up_to(end)] for pod, end in ends.items()} | {f"user{number}": [] for number in range(devices)}
    device = {pod: [up_to(128)] for pod in host if pod.startswith("user")} | {"stranger": [up_to(512)]}
    holders = fleet_of(LAYOUTS["attention"], host, device).holders
    peers = holders.mask_of(host.keys() - {"stranger"})
    assert find_copies(holders, up_to(600), 512, "reader", peers) == (hot_tokens, told)


def test_only_the_few_longest_copies_are_named_and_one_inside_a_block_counts():
    host = {f"pod{end}": (up_to(end), []) for end in up_to(384)} | {"state": ([], [400])}
    holders = fleet_of(LAYOUTS["hybrid, fine unit"], host).holders
    copies = find_copies(holders, range(16, 500, 16), 400, "reader", holders.everyone)
    assert copies.holders == ["state", "pod384", "pod320", "pod256", "pod192"][:MAX_HOLDERS]
