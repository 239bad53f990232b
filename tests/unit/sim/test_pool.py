"""The simulator's links, store and copies."""

from math import inf
from random import Random

import pytest

from cluster.prefix.holdings import HOST
from cluster.routing.cost import RESTORE_STEPS
from cluster.routing.order import Prefill
from cluster.routing.placement import chunk_stops
from cluster.sim.model.device_cache import Run
from cluster.sim.model.pods import SimulatedFleet
from cluster.sim.model.shared_store import NAMESPACES
from cluster.sim.policies import NAMED, SimulatedRouter
from cluster.sim.setup import ATTENTION, MAMBA, Setup
from cluster.sim.traces import Request

PAGE_S = 12 * 2**20 * 8 / 25e9  # on a default link
PATH = [((MAMBA, 99), True), *(((ATTENTION, key), True) for key in range(97))]  # 100 pages
ENTRIES = [entry for entry, _ in PATH]


def fleet_of(store_share=0, **changes):
    setup = Setup(**{"pods": 4} | changes)
    return SimulatedFleet(setup, setup.layout(512), "host", store_share)


def request(at_s, conversation, blocks):
    return Request(at_s, 512 * blocks + 100, 1, [1000 * conversation + block for block in range(blocks)])


def test_restores_share_the_links_of_their_source_and_of_their_reader():
    pools = fleet_of().pools
    for pod in "01":
        pools[pod].save(PATH, 0)
    assert pools["2"].restore(ENTRIES, ["0"], 0) == pytest.approx(100 * PAGE_S)
    assert pools["3"].restore(ENTRIES, ["0"], 0) == pytest.approx(200 * PAGE_S)
    assert pools["2"].restore(ENTRIES, ["1"], 0) == pytest.approx(200 * PAGE_S)
    assert pools["0"].restore(ENTRIES, ["1"], 0) == pytest.approx(100 * PAGE_S / 8)  # its own copy, over the bus


def test_a_disk_holds_what_has_left_host_memory_and_is_read_at_its_own_speed():
    setup = Setup(pods=2, pages=100, host_ratio=1, disk_gbit_per_s=12.5)
    pools = SimulatedFleet(setup, setup.layout(512), "disk").pools
    pools["0"].save(PATH, 0)
    pools["0"].save([((ATTENTION, key), True) for key in range(1000, 1100)], 0)
    assert not any(entry in pools["0"].host for entry in ENTRIES)
    assert pools["0"].restore(ENTRIES, [], 10) == pytest.approx(10 + 200 * PAGE_S)
    assert pools["1"].restore(ENTRIES, ["0"], 10) == pytest.approx(10 + 400 * PAGE_S)


def test_a_write_takes_the_stores_bandwidth_and_is_found_only_once_it_has_ended():
    fleet = fleet_of(store_share=1, store_gbit_per_s=12.5)
    fleet.pools["0"].save(PATH, 0)
    fleet.run_until(199 * PAGE_S)
    assert 99 ^ NAMESPACES[MAMBA] not in fleet.store_keys
    fleet.run_until(201 * PAGE_S)
    assert 99 ^ NAMESPACES[MAMBA] in fleet.store_keys
    fleet.pools["1"].save([*PATH, ((ATTENTION, 500), True)], 10)  # one page is new
    assert fleet.pools["2"].restore(ENTRIES, [], 10) == pytest.approx(10 + 202 * PAGE_S)


def test_the_restore_speedup_sets_the_speed_of_every_path():
    pools = fleet_of(restore_speedup=10).pools
    pools["0"].save(PATH, 0)
    times = [pools[pod].restore(ENTRIES, ["0"], 0) for pod in "01"]
    assert times == pytest.approx([100 * 512 / 200_000] * 2)


@pytest.mark.parametrize(("used_again", "kept"), [(False, {1, 3}), (True, {2, 3})])
def test_a_spare_copy_leaves_before_an_older_last_copy_unless_it_is_used_again(used_again, kept):
    fleet = fleet_of(pages=2, host_ratio=1)
    old, new = fleet.pools["0"], fleet.pools["1"]
    for pool, key in ((old, 1), (old, 2), (new, 2)):
        pool.save([((ATTENTION, key), True)], 0)
    new.tell_holders(["0"], [(ATTENTION, 1), (ATTENTION, 2)], [])
    for key in (2, 3) if used_again else (3,):
        old.save([((ATTENTION, key), True)], 0)
    assert {key for key, pods in fleet.holders.masks[HOST][ATTENTION].items() if pods & 1} == kept


@pytest.mark.parametrize(("restored_blocks", "busy"), [(0, True), (2, True), (4, True), (4, False)])
def test_a_prefill_takes_the_steps_that_the_router_counts(restored_blocks, busy):
    """Tokens and copies take next to no time here, and a step takes a second."""
    fleet = fleet_of(step_s=1, request_step_s=0, prefill_tokens_per_s=1e9, restore_speedup=1)
    engine, keys, hit_tokens = fleet.engines["0"], [1, 2, 3, 4], 512 * restored_blocks
    held = [*((ATTENTION, key) for key in keys[:restored_blocks]), (MAMBA, restored_blocks)]
    fleet.pools["0"].save([(entry, True) for entry in held], 0)
    if busy:
        engine.add(Run(Prefill([], 100, 0, 0), [], answer_tokens=400))
    engine.run_until(9.5)
    run = Run(Prefill(keys, 2100, 10, hit_tokens), keys, answer_tokens=1)
    engine.add(run)
    engine.run_until(inf)
    checkpoint_steps = sum(position > hit_tokens for position in chunk_stops(fleet.holders.layout, 2100))
    restore_steps = RESTORE_STEPS if restored_blocks and busy else 0
    assert run.restored_tokens == hit_tokens
    assert run.first_token_s - 10 == pytest.approx(1 + checkpoint_steps + restore_steps, abs=0.01)


def play_at_random(policy, requests, setup, seed):
    """Each request goes to a pod at random, since the router is told that all others have a long queue."""
    router, rng, runs = SimulatedRouter(policy, setup, 512), Random(seed), []
    fleet = router.fleet
    for each in requests:
        fleet.run_until(each.at_s)
        wanted = rng.choice(list(fleet.engines))
        for pod, engine in fleet.engines.items():
            engine._uncached_tokens = 0 if pod == wanted else 10**7
        runs.append(router.send(each).first_leg)
    fleet.run_until(inf)
    return runs


@pytest.mark.parametrize("name", ["warmpod", "warmpod+disk", "warmpod-no-placement", "hybrid-index+store"])
@pytest.mark.parametrize("seed", range(3))
def test_an_idle_fleet_that_evicts_hits_what_its_router_predicted(name, seed):
    rng, blocks, requests = Random(seed), [4] * 12, []
    for turn in range(150):
        conversation = rng.randrange(len(blocks))
        blocks[conversation] += rng.randrange(3)
        requests.append(request(100 * turn, conversation, blocks[conversation]))
    runs = play_at_random(NAMED[name], requests, Setup(pods=3, pages=50, host_ratio=1.2, disk_ratio=1.6), seed)
    assert [run.hit_tokens for run in runs] == [run.prefill.hit_tokens for run in runs]
    assert sum(run.restored_tokens > 0 for run in runs) > 30
    assert any(run.hit_tokens == 0 for run in runs[100:])


def test_peers_hold_a_working_set_that_is_larger_than_any_pods_memory():
    requests = [request(100 * turn, turn % 16, 27) for turn in range(160)]  # 480 pages, and 200 on each pod
    setup = Setup(pods=4, pages=50)
    hit_shares = []
    for policy in (NAMED["warmpod"], NAMED["warmpod-host"]):
        later_runs = play_at_random(policy, requests, setup, 0)[16:]
        hit_shares.append(sum(run.hit_tokens for run in later_runs) / (len(later_runs) * 27 * 512))
    assert hit_shares[0] > 0.9 > 0.5 > hit_shares[1]
