"""Each private name is renamed in turn, in this process. tests/e2e/test_switches.py renames many in real pods."""

import re
import sys

import pytest

from cluster.compat.features import FEATURES
from cluster.compat.presence import expected_names, require
from cluster.errors import WarmpodError
from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.fallback import choose_features
from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import PoolSettings
from cluster.router.tokenize.dry_run import DryRun
from tests.support.fake import info
from tests.support.prompts import tokens
from tests.support.renaming import renamed
from tests.support.scheduler import Engine

POOL = PoolSettings(host_bytes=60_000)
SPEC = PodSpec(info=info("pod", ranks=2), cluster="", flags=[], redis_url="", secret="", pool=POOL, stored_responses=1)
SPEC.info.nodes = ("first", "further")
IN_THE_SCHEDULER = ("hook", "guards", "load", "prediction", "steering", "owners", "pool")


def each_name(*features):
    names = [name for feature in features for name in expected_names(feature)]
    return pytest.mark.parametrize("name", names, ids=lambda name: f"{name.feature}-{name.label}")


def choose_without(name):
    """For a pod that takes no images or adapters, unless the name is theirs: some names also serve their isolation."""
    return choose_features(SPEC, needs_cpu_fixes=False, takes_media=name.feature == "images", has_adapters=False)


def test_with_no_name_renamed_a_pod_has_every_feature():
    assert choose_features(SPEC, needs_cpu_fixes=True, needs_cpu_experts=True) == ({"dry_run"}, [])


@each_name(*(feature for feature in FEATURES if FEATURES[feature].required))
def test_a_pod_refuses_to_start_without_a_required_name(name):
    with renamed(name), pytest.raises(WarmpodError, match=f"^warmpod cannot .* lacks .*{re.escape(name.label)}"):
        choose_features(SPEC, needs_cpu_fixes=True, needs_cpu_experts=True)


@each_name(*(feature for feature in FEATURES if not FEATURES[feature].required and feature != "dry_run"))
def test_a_pod_names_the_feature_that_it_runs_without(name):
    with renamed(name):
        off, problems = choose_without(name)
    assert name.feature in off
    assert any(name.label in problem and f"`{name.feature}` is off" in problem for problem in problems)


@each_name(*IN_THE_SCHEDULER)
def test_the_scheduler_serves_with_the_features_that_are_left(name, monkeypatch):
    for module in ("events", "inspect", "steering"):  # so that they import vLLM's names again
        monkeypatch.delitem(sys.modules, f"cluster.engine.{module}", raising=False)
    with renamed(name):
        off, _ = choose_without(name)
        pool = None if "pool" in off else POOL
        engine = Engine([("mamba", 64), ("full", 64)], unit=16, blocks=60, pool=pool, hook="hook" not in off, off=off)
        scheduler_hints = SchedulerHints(placing=True, short_first=True, checkpoints=[32])
        for _ in range(2):
            ids = [
                engine.add(Prompt(tokens(length, 0)), answer_tokens=3, scheduler_hints=scheduler_hints)
                for length in (300, 100)
            ]
            engine.finish()
        if pool:
            engine.close()
    assert [engine.answers[each] for each in ids] == [[7, 7, 7]] * 2
    assert engine.hits[ids[0]] == 288
    if "hook" not in off:
        hello = engine.hello
        assert (hello.problems, bool(hello.layout), bool(hello.pool)) == ([], "prediction" not in off, bool(pool))


@each_name("dry_run")
async def test_a_router_says_which_name_keeps_it_from_rendering(name):
    require("dry_run")
    with renamed(name), pytest.raises(WarmpodError, match=f"cannot render requests: .*{re.escape(name.label)}"):
        await DryRun.load("model", [], ("generate",), 1000)
