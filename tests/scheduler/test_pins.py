"""Pins and purges under vLLM's real scheduler. test_other_release.py runs this on the other releases."""

import pytest

from cluster.prefix.keys import Prompt, tenants_salt
from cluster.protocol.hints import PinHint, SchedulerHints
from cluster.protocol.reports import PoolSettings, Report
from tests.support.prompts import tokens
from tests.support.scheduler import Engine, Index

FULL, MAMBA = ("full", 64), ("mamba", 64)
LAYOUTS = {
    "attention": {"groups": [FULL]},
    "hybrid": {"groups": [MAMBA, MAMBA, FULL], "unit": 16},
    "window": {"groups": [("window", 64, 128), FULL]},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def prompt_of(tenant, seed="shared", length=300):
    return Prompt(tokens(length, seed), tenants_salt(tenant, None))


def run(engine, tenant, seed="shared", length=300, pin=None):
    return engine.run(prompt_of(tenant, seed, length), scheduler_hints=SchedulerHints(tenant=tenant, pin=pin))


def pins(engine):
    return next(each.pins for each in reversed(engine.messages) if isinstance(each, Report) and each.pins is not None)


@each_layout
@pytest.mark.parametrize("pinned", [True, False])
def test_a_pinned_prompt_outlasts_a_flood_of_others(layout, pinned):
    engine = Engine(**layout, blocks=60)
    run(engine, "one", pin=PinHint("pin", 0.3) if pinned else None)
    whole = run(engine, "one")
    for seed in range(20):
        run(engine, "two", seed)
    assert Index(engine).predict(prompt_of("one")) == [run(engine, "one")] == [whole * pinned] and whole >= 256


def test_pins_keep_to_their_budget_and_one_that_is_removed_makes_room():
    engine = Engine([FULL], blocks=40)
    for name in ("first", "second", "third"):
        run(engine, "one", name, pin=PinHint(name, 0.25))
    assert {name: (each.held, each.share) for name, each in pins(engine).items()} == {
        "first": (True, 0.1),
        "second": (True, 0.1),
        "third": (False, 0.1),
    }
    engine.scheduler.warmpod.apply_control({}, ["second", "third"])
    assert list(pins(engine)) == ["second"]  # so that routers send the third again
    engine.scheduler.reset_prefix_cache()
    assert pins(engine) == {}


def test_a_request_that_needs_the_whole_cache_takes_a_pins_blocks_and_the_pod_says_so():
    engine = Engine([FULL], blocks=21)
    run(engine, "one", pin=PinHint("pin", 0.5))
    run(engine, "two", "long", length=19 * 64)
    assert pins(engine) == {}


@each_layout
@pytest.mark.parametrize("running", [False, True], ids=["idle", "in mid-prompt"])
def test_a_purge_frees_one_tenants_blocks_and_host_memory_and_no_others(layout, running):
    engine = Engine(**layout, blocks=200, pool=PoolSettings(host_bytes=1 << 24))
    run(engine, "two")
    others = [tier.entries() for tier in engine.holdings]
    run(engine, "one")
    if running:
        engine.add(prompt_of("one", "long", 900), answer_tokens=70, scheduler_hints=SchedulerHints(tenant="one"))
        engine.step(), engine.step()
    engine.scheduler.warmpod.apply_control({"one": 5}, [])
    engine.finish()
    assert [tier.entries() for tier in engine.holdings] == others and all(map(sum, others))
    assert run(engine, "two") >= 256 and run(engine, "one") == 0  # not even under its old salt

    run(engine, "one#5")
    engine.scheduler.warmpod.apply_control({"one": 5, "three": 9}, [])
    engine.scheduler.reset_prefix_cache()
    assert run(engine, "one#5") >= 256
    engine.close()
