"""Loading, reloading and removing, counted in keys touched and in turns of the event loop."""

import asyncio
from random import Random

import pytest

from cluster.index import leases
from cluster.index.mirror import Mirror
from cluster.index.publisher import Publisher
from cluster.index.schema import Update, encode_update
from cluster.prefix import holders as holders_module
from cluster.prefix import key_log, tables
from cluster.prefix.holders import Holders
from cluster.prefix.holdings import DEVICE, TIERS, Change
from cluster.prefix.key_log import STEP_KEYS
from cluster.prefix.tables import MAX_WHOLE_KEYS, ShardedTable, SplittingTable, WholeTable
from tests.support.fake import LAYOUT, NAMES, eventually, info, running
from tests.support.steps import finish

MANY = 12 * STEP_KEYS


class CountedMasks(WholeTable):
    """Counts the keys that are looked at or changed."""

    touched = 0

    def __contains__(self, key):
        self.touched += 1
        return super().__contains__(key)

    def setdefault(self, key, default):
        self.touched += 1
        return super().setdefault(key, default)

    def pop(self, key, default):
        self.touched += 1
        return super().pop(key, default)

    def update(self, pairs):
        pairs = dict(pairs)
        self.touched += len(pairs)
        super().update(pairs)

    def items(self):
        self.touched += len(self)
        return super().items()

    def __iter__(self):
        self.touched += len(self)
        return super().__iter__()


def counted_holders():
    holders = Holders(LAYOUT)
    holders.masks[DEVICE][0] = CountedMasks()
    return holders, holders.masks[DEVICE][0]


def random_keys(count, seed=0):
    rng = Random(seed)
    return [rng.getrandbits(64) for _ in range(count)]


async def publish(redis, pod, number, keys):
    pipe = redis.pipeline().set(NAMES.snapshot(pod), encode_update(Update(number, [Change(0, keys, [])])))
    await leases.renew(pipe, NAMES, "pods", pod, info(pod), 600).execute()


async def send(redis, pod, number, added=(), removed=()):
    record = encode_update(Update(number, [Change(0, list(added), list(removed))]))
    await redis.xadd(NAMES.updates(pod), {"update": record}, id=f"{number}-0")


@pytest.fixture
async def index(redis_server):
    redis = leases.connect(redis_server.url)
    mirror = Mirror(redis, NAMES, print)
    mirror.holders[LAYOUT], _ = counted_holders()
    await publish(redis, "small", 1, [1])
    async with running(mirror.run()):
        await eventually(lambda: "small" in mirror.holders[LAYOUT].bit_of)
        yield redis, mirror, mirror.holders[LAYOUT]


async def watch_turns(holders, done, keys):
    """The most keys touched in a turn of the loop, and each set of `keys` that a request could have seen."""
    masks, max_touched, seen = holders.masks[DEVICE][0], 0, set()
    async with asyncio.timeout(60):
        while not done():
            masks.touched = 0
            await asyncio.sleep(0)
            max_touched = max(max_touched, masks.touched)
            held = frozenset(key for key in keys if key in holders.held_keys(DEVICE, 0))
            if "big" in holders.bit_of:
                assert held == {key for key in keys if holders.hits([key], 5)["big"]}
            seen.add(held)
    return max_touched, seen


@pytest.mark.parametrize("others", [1, 100])
def test_reloading_or_removing_a_pod_costs_what_it_holds_however_large_the_fleet(others):
    holders, masks = counted_holders()
    for pod in range(others + 1):
        finish(holders.load(str(pod), [Change(0, random_keys(100, pod), [])]))
    masks.touched = 0
    finish(holders.load("0", [Change(0, random_keys(110), [])]))
    assert masks.touched == 10
    finish(holders.remove_pod("0"))
    assert masks.touched == 10 + 110 and len(masks) == 100 * others


async def test_a_huge_pod_is_loaded_changed_and_removed_in_short_steps_and_never_seen_half_done(index):
    redis, mirror, holders = index
    first, second, third = (random_keys(MANY, seed) for seed in range(3))
    samples = [frozenset(keys[:: MANY // 8]) for keys in (first, second, third)]
    nothing, sampled = frozenset(), frozenset().union(*samples)

    async def check(done, before, after):
        max_touched, seen = await watch_turns(holders, done, sampled)
        assert 0 < max_touched <= 5 * STEP_KEYS
        assert after in seen and seen <= {before, nothing, after}

    def applied(number):
        return lambda: "big" in mirror.pods and mirror.pods["big"].latest.number == number

    await publish(redis, "big", 1, first)
    await check(applied(1), nothing, samples[0])
    await publish(redis, "big", 3, second)
    await send(redis, "big", 3)  # after a gap
    await check(applied(3), samples[0], samples[1])
    await send(redis, "big", 4, third, second)
    await check(applied(4), samples[1], samples[2])
    await redis.delete(NAMES.key("pods", "big"))
    mirror.drop("big")
    await check(lambda: len(holders.masks[DEVICE][0]) == 1, nothing, nothing)


async def test_a_publishers_huge_snapshot_is_applied_in_short_steps(index):
    redis, mirror, holders = index
    pod = Publisher(redis, NAMES, info("big"))
    pod.holdings[DEVICE].store(0, random_keys(MANY))
    async with running(pod.run()):
        max_touched, _ = await watch_turns(holders, lambda: "big" in mirror.pods and mirror.pods["big"].synced, [])
    assert max_touched <= 5 * STEP_KEYS and len(holders.masks[DEVICE][0]) == MANY + 1


async def test_a_backlog_of_small_updates_is_applied_in_short_steps(index):
    redis, mirror, holders = index
    pipe, keys = redis.pipeline(), random_keys(MANY)
    for number in range(96):
        await send(pipe, "small", 2 + number, keys[number::96])
    await pipe.execute()
    max_touched, _ = await watch_turns(holders, lambda: mirror.pods["small"].latest.number == 97, [])
    assert max_touched <= 5 * STEP_KEYS and len(holders.masks[DEVICE][0]) == MANY + 1


async def test_a_pod_that_dies_while_it_is_loaded_leaves_nothing_behind(index):
    redis, mirror, holders = index
    await publish(redis, "big", 1, random_keys(MANY))
    await watch_turns(holders, lambda: len(holders.masks[DEVICE][0]) > STEP_KEYS, [])
    mirror.drop("big")
    await redis.delete(NAMES.key("pods", "big"), NAMES.snapshot("big"))
    await eventually(lambda: len(holders.masks[DEVICE][0]) == 1)
    assert list(holders.bit_of) == list(holders.members) == ["small"]


@pytest.mark.parametrize("bad", [-1, "text", None, [1], {1: 2}])
async def test_a_huge_snapshot_with_one_bad_key_is_refused_whole(index, bad):
    redis, mirror, holders = index
    await publish(redis, "big", 1, [*random_keys(2 * STEP_KEYS), bad])
    await eventually(lambda: mirror.unreadable_updates)
    assert len(holders.masks[DEVICE][0]) == 1 and not mirror.pods["big"].synced


async def test_a_pod_that_has_run_for_long_costs_no_more_to_remove_than_it_holds(index):
    redis, mirror, holders = index
    keys, masks = random_keys(2000), holders.masks[DEVICE][0]
    for number in range(2, 102):  # the same keys leave and come back, 100,000 times in all
        await send(redis, "small", number, keys[number % 2 :: 2], keys[1 - number % 2 :: 2])
        await eventually(lambda number=number: mirror.pods["small"].latest.number == number)
    masks.touched = 0
    finish(holders.remove_pod("small"))
    assert not masks and masks.touched < 3 * STEP_KEYS


@pytest.mark.parametrize("seed", range(10))
def test_the_masks_equal_plain_sets_however_the_steps_interleave(seed, monkeypatch):
    for module in (key_log, holders_module):
        monkeypatch.setattr(module, "STEP_KEYS", 4)
    rng, holders, truth, chores = Random(seed), Holders(LAYOUT), {}, []

    def do_a_chore_step():
        if chores and next(chores[0], "end") == "end":
            chores.pop(0)

    for _ in range(600):
        pod, tier, keys = rng.choice("abc"), rng.choice(TIERS), rng.sample(range(60), rng.randrange(20))
        if pod not in truth or rng.random() < 0.05:
            steps = holders.load(pod, [Change(0, keys, [], tier)])
            truth[pod] = {(tier, key) for key in keys}
        elif rng.random() < 0.03:
            chores.append(holders.remove_pod(pod))
            del truth[pod]
            continue
        else:
            steps = holders.apply_in_steps(pod, [Change(0, keys[::2], keys[1::2], tier)])
            truth[pod] |= {(tier, key) for key in keys[::2]}
            truth[pod] -= {(tier, key) for key in keys[1::2]}
        for _ in steps:
            do_a_chore_step()
        chores += holders.compactions(pod)
        do_a_chore_step()
        for name, bit in holders.bit_of.items():
            held = {(tier, key) for tier in TIERS for key, mask in holders.masks[tier][0].items() if mask & bit}
            assert held == truth[name]
        assert holders.bit_of.keys() == truth.keys()
    for steps in [*chores, *map(holders.remove_pod, truth)]:
        finish(steps)
    assert holders.masks == [[{}], [{}]]


def test_no_dict_of_a_large_fleet_is_slow_to_rebuild():
    holders, keys = Holders(LAYOUT), random_keys(MAX_WHOLE_KEYS * 8 // 5)
    for pod in range(4):
        finish(holders.load(str(pod), [Change(0, step, []) for step in key_log.in_steps(keys[pod::4])]))
    shards = holders.masks[DEVICE][0].shards
    assert sum(map(len, shards)) == len(keys) and max(map(len, shards)) < len(keys) / 100
    finish(holders.remove_pod("0"))  # it was loaded before the table was split
    assert [key in holders.held_keys(DEVICE, 0) for key in keys[:8]] == [False, True, True, True] * 2


@pytest.mark.parametrize("seed", range(10))
def test_a_table_that_is_split_in_the_middle_of_any_work_holds_what_plain_sets_do(seed, monkeypatch):
    for module in (key_log, holders_module):
        monkeypatch.setattr(module, "STEP_KEYS", 4)
    monkeypatch.setattr(tables, "MAX_WHOLE_KEYS", 30 + 10 * seed)
    rng, holders, truth, chores = Random(seed), Holders(LAYOUT), {}, []
    known, kinds = random_keys(300, seed), set()
    for _ in range(200):
        pod, keys = rng.choice("abcd"), rng.sample(known, rng.randrange(40))
        if pod not in truth or rng.random() < 0.05:
            finish(holders.load(pod, [Change(0, keys, [])]))
            truth[pod] = set(keys)
        elif rng.random() < 0.1:
            chores.append(holders.remove_pod(pod))
            del truth[pod]
        else:
            holders.apply(pod, [Change(0, keys[::2], keys[1::2])])
            truth[pod] = (truth[pod] | set(keys[::2])) - set(keys[1::2])
            chores += holders.compactions(pod)
        for _ in range(3):
            if chores and next(chores[0], "end") == "end":
                chores.pop(0)
        table = holders.masks[DEVICE][0]
        kinds.add(type(table))
        assert table.present(known) == {key for key in known if key in table} >= set().union(*truth.values())
        assert len(table) == len(table.present(known))
        for key in keys:
            assert {pod for pod, hit in holders.hits([key], 5).items() if hit} == {p for p in truth if key in truth[p]}
    for steps in chores:
        finish(steps)
    assert kinds >= {SplittingTable, ShardedTable}
    assert holders.held_among(known, 0, (), ()) == set().union(*truth.values())
    for pod in truth:
        finish(holders.remove_pod(pod))
    assert len(holders.masks[DEVICE][0]) == 0


@pytest.mark.parametrize("seed", range(10))
def test_a_log_is_compacted_while_it_changes_and_while_it_is_compared(seed, monkeypatch):
    monkeypatch.setattr(key_log, "STEP_KEYS", 2)
    rng, log, truth = Random(seed), key_log.KeyLog(), set()

    def change():
        keys = rng.sample(range(100), 10)
        log.add(keys[:5])
        log.remove(keys[5:])
        truth.update(keys[:5])
        truth.difference_update(keys[5:])

    for _ in range(20):
        change()
    for _ in log.compact():
        change()
    wanted = key_log.KeyLog()
    wanted.add(list(range(50, 150)))
    comparing = log.compare(wanted)
    next(comparing)
    finish(log.compact())
    parts = finish(comparing)
    assert sorted(key for added, _ in parts for key in added) == sorted(set(range(50, 150)) - truth)
    assert sorted(key for _, removed in parts for key in removed) == sorted(truth - set(range(50, 150)))
    assert sorted(finish(log.held())) == sorted(truth)


def test_a_table_is_split_a_few_keys_at_a_time(monkeypatch):
    monkeypatch.setattr(tables, "MAX_WHOLE_KEYS", 100)
    table = whole = WholeTable.fromkeys(range(100), 1)
    left = []
    while not isinstance(table, ShardedTable):
        table = table.with_room(10)
        left.append(len(whole))
    assert left == [100, 80, 60, 40, 20, 0] and table.present(range(200)) == set(range(100))
