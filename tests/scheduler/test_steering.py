"""Placement and order on vLLM's real scheduler, with workers that check every page and state that a step reads."""

import random

import pytest

from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import PoolSettings
from cluster.routing import cost, order
from cluster.routing.placement import checkpoint_for
from tests.support.prompts import mixed_prompts, tokens
from tests.support.scheduler import Engine, Index

B = 64
FULL, MAMBA, WINDOW = ("full", B), ("mamba", B), ("window", B, 128)
HYBRID = [MAMBA, MAMBA, FULL, MAMBA]
LAYOUTS = {
    "hybrid": {"groups": HYBRID},
    "fine unit": {"groups": HYBRID, "unit": 16},
    "inside the pass": {"groups": HYBRID, "inside_pass": True},
    "fine unit, inside the pass": {"groups": HYBRID, "unit": 16, "inside_pass": True},
    "mamba alone": {"groups": [MAMBA]},
    "window alone": {"groups": [WINDOW]},
    "window and full": {"groups": [WINDOW, WINDOW, FULL]},
    "windows and mamba": {"groups": [FULL, WINDOW, ("window", B, 40), MAMBA]},
    "speculation": {"groups": HYBRID, "draft": 1},
    "speculation, fine unit": {"groups": HYBRID, "unit": 16, "draft": 1},
    "speculation, windows": {"groups": [WINDOW, FULL], "draft": 1},
}
STEERED = {"placing": True, "short_first": True}


def placing(engine, *shared):
    return SchedulerHints(**STEERED, checkpoints=[checkpoint_for(engine.hello.layout, each) for each in shared])


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_branch_after_each_placed_checkpoint_hits_there(layout, overlap):
    engine, prompt, branches = Engine(**LAYOUTS[layout], overlap=overlap), tokens(1500, 0), (300, 710, 760, 1100)
    scheduler_hints = placing(engine, *branches)
    engine.run(Prompt(prompt), answer_tokens=70, scheduler_hints=scheduler_hints)
    assert engine.hello.problems == []
    for shared, position in zip(branches, scheduler_hints.checkpoints, strict=True):
        branch = Prompt(prompt[:shared] + tokens(30, shared))
        assert Index(engine).predict(branch)[0] == engine.run(branch) == position > 0
        engine.scheduler.reset_prefix_cache()
        engine.holdings[0].take_changes()
        engine.run(Prompt(prompt), answer_tokens=70, scheduler_hints=scheduler_hints)


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("layout", ["hybrid", "fine unit", "window and full"])
def test_any_scheduler_hints_leave_every_page_right_and_every_prediction_exact(layout, overlap):
    rng, pool = random.Random(layout), PoolSettings(host_bytes=60_000)
    engine = Engine(**LAYOUTS[layout], blocks=110, overlap=overlap, pool=pool)
    index = Index(engine)

    def scheduler_hints(length):
        positions = [[rng.randrange(length + 1) // 16 * 16 for _ in range(rng.randint(0, 3))] for _ in range(2)]
        return SchedulerHints(rng.choice([0, 0, 64]), True, True, *positions)

    for prompt_tokens, salt in mixed_prompts(layout, 150, B, longest_blocks=9):
        if rng.random() < 0.3:
            ends = [rng.randrange(len(prompt_tokens) + 1) for _ in range(4)]
            company = []
            for end in ends:
                company.append(
                    engine.add(
                        Prompt(prompt_tokens[:end] + tokens(90, end), salt), 9, scheduler_hints=scheduler_hints(end)
                    )
                )
                for _ in range(rng.choice([0, 0, 2])):
                    engine.step()
            engine.abort(rng.choice(company))
            engine.finish()
        prompt = Prompt(prompt_tokens, salt)
        assert index.predict(prompt) == [
            engine.run(prompt, rng.choice([1, 70]), scheduler_hints=scheduler_hints(len(prompt_tokens)))
        ]
    assert sum(map(bool, engine.external.values())) > 3


def test_a_placed_checkpoint_inside_a_block_is_restored_on_another_pod(tmp_path):
    a, b = (Engine(HYBRID, unit=16, pool=PoolSettings(host_bytes=1 << 20, store=str(tmp_path))) for _ in range(2))
    a.run(Prompt(tokens(700, 0)), scheduler_hints=placing(a, 300))
    assert b.run(Prompt(tokens(300, 0) + tokens(200, 1))) == 288


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("layout", ["fine unit", "window and full"])
def test_a_kept_checkpoint_outlasts_a_long_loop_under_eviction(layout, kept):
    engine, loop = Engine(**LAYOUTS[layout], blocks=70), tokens(1500, 0)
    engine.run(Prompt(loop[:330]), scheduler_hints=placing(engine))
    for turn in range(20):
        engine.run(Prompt(loop[: 400 + 50 * turn]), scheduler_hints=placing(engine, *[329] * kept))
        engine.run(Prompt(tokens(200, turn + 1)))
    assert engine.run(Prompt(loop[:330] + tokens(99, "the user"))) == 320 * kept


@pytest.mark.parametrize(("superseded", "hits"), [([], [0, 128]), ([128], [128, 0])])
def test_a_superseded_checkpoint_is_evicted_before_an_older_one(superseded, hits):
    engine, old, chat = Engine(HYBRID, blocks=24), tokens(130, 1), tokens(200, 2)
    engine.run(Prompt(old)), engine.run(Prompt(chat[:130]))
    engine.run(Prompt(chat), scheduler_hints=SchedulerHints(**STEERED, superseded=superseded))
    engine.run(Prompt(tokens(200, 3)))
    index = Index(engine)
    assert [index.predict(Prompt(each))[0] for each in (old, chat[:130])] == hits


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "attention"])
def test_prompts_that_arrive_together_compute_their_cold_prefix_once(layout, overlap):
    engine = Engine(**LAYOUTS.get(layout, {"groups": [FULL]}), overlap=overlap)
    prompts = [Prompt(tokens(1064, 0) + tokens(200, seed + 1)) for seed in range(4)]
    requests = [engine.add(prompt, scheduler_hints=placing(engine)) for prompt in prompts]
    engine.finish()
    assert [engine.hits[each] for each in requests] == [0, *[checkpoint_for(engine.hello.layout, 1064)] * 3]


def test_followers_go_on_when_their_leader_is_abandoned():
    engine = Engine(HYBRID, unit=16)
    leader, follower = (
        engine.add(Prompt(tokens(1064, 0) + [n] * 99), scheduler_hints=placing(engine)) for n in range(2)
    )
    engine.step()
    engine.abort(leader)
    engine.finish()
    assert engine.answers[follower] == [7]


@pytest.mark.parametrize(("short_first", "bound_s", "first"), [(True, 10, 1), (False, 10, 0), (True, 0, 0)])
def test_a_short_prefill_overtakes_a_long_one_that_is_not_yet_due(monkeypatch, short_first, bound_s, first):
    monkeypatch.setattr(order, "MAX_OVERTAKEN_S", bound_s)
    monkeypatch.setattr(order, "PATIENCE", 1000)
    engine, scheduler_hints = Engine(HYBRID, unit=16), SchedulerHints(short_first=short_first)
    requests = [engine.add(Prompt(tokens(5000, 0)), scheduler_hints=scheduler_hints)]
    engine.step()
    requests.append(engine.add(Prompt(tokens(300, 1)), scheduler_hints=scheduler_hints))
    engine.finish()
    assert next(iter(engine.hits)) == requests[first]


@pytest.mark.parametrize("known_to_be_cold", [True, False], ids=["by the router", "evicted while it waited"])
@pytest.mark.parametrize(("turn_s", "first"), [(30, "warm"), (0, "cold")])
def test_a_cold_session_gives_way_to_a_warm_one_until_its_turn_is_due(monkeypatch, known_to_be_cold, turn_s, first):
    monkeypatch.setattr(cost, "COLD_TOKENS", 1000)
    monkeypatch.setattr(order, "MAX_OVERTAKEN_S", 0)
    monkeypatch.setattr(order, "COLD_TURN_S", turn_s)
    engine = Engine(HYBRID, unit=16)
    cold_hints = SchedulerHints(0 if known_to_be_cold else 1984, short_first=True, cold=known_to_be_cold)
    requests = {"cold": engine.add(Prompt(tokens(2000, 0)), scheduler_hints=cold_hints)}
    requests["warm"] = engine.add(Prompt(tokens(900, 1)), scheduler_hints=SchedulerHints(short_first=True))
    engine.finish()
    assert next(iter(engine.hits)) == requests[first] and len(engine.hits) == 2


def test_a_long_prefill_goes_on_when_the_short_one_has_no_room():
    engine, scheduler_hints = Engine(HYBRID, blocks=40), SchedulerHints(short_first=True)
    engine.add(Prompt(tokens(1900, 0)), scheduler_hints=scheduler_hints)
    for _ in range(5):
        engine.step()
    engine.add(Prompt(tokens(600, 1)), scheduler_hints=scheduler_hints)
    engine.finish()
    assert list(engine.hits) == ["0", "1"]


def test_a_tenant_with_one_prompt_does_not_wait_behind_anothers_flood():
    engine = Engine(HYBRID)
    for seed in range(30):
        engine.add(Prompt(tokens(300, seed)), scheduler_hints=SchedulerHints(short_first=True, tenant="flood"))
    engine.step()
    quiet = engine.add(Prompt(tokens(700, "quiet")), scheduler_hints=SchedulerHints(short_first=True, tenant="quiet"))
    engine.finish()
    assert list(engine.hits).index(quiet) <= 3
