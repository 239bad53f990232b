"""The simulator's engine against vLLM's real scheduler, whose rules it has from 0.32."""

import random
from math import inf

import pytest

from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.routing.order import Prefill
from cluster.sim.model.device_cache import Run
from cluster.sim.model.pods import SimulatedFleet
from cluster.sim.setup import Setup
from tests.support.prompts import mixed_prompts
from tests.support.scheduler import IS_035, Engine, Index

B = 64


@pytest.mark.skipif(IS_035, reason="0.35 lists an answer's state only at its end")
@pytest.mark.parametrize(
    ("mamba_groups", "unit", "placing"), [(3, 16, False), (3, 16, True), (3, B, False), (3, B, True), (0, B, False)]
)
@pytest.mark.parametrize("pages", [40, pytest.param(90, marks=pytest.mark.long)])
def test_the_models_hits_equal_the_real_schedulers(pages, mamba_groups, unit, placing):
    rng = random.Random(pages + unit)
    setup = Setup(pods=1, pages=pages, page_tokens=B, mamba_groups=mamba_groups, step_tokens=256)
    real = Engine([("mamba", B)] * mamba_groups + [("full", B)], unit, blocks=pages + 1)
    model, index, pairs = SimulatedFleet(setup, setup.layout(unit), "device").engines["0"], Index(real), []
    for turn, (tokens, salt) in enumerate(mixed_prompts(pages, 400, B, longest_blocks=9)):
        prompt, answer_tokens = Prompt(tokens, salt), rng.choice([1, 1, 2, 5, 70, 200])
        places = range(unit, (len(tokens) - 1) // unit * unit, unit) if placing else []
        kept, superseded = (sorted(rng.sample(places, min(rng.randint(0, 2), len(places)))) for _ in range(2))
        keys, with_answer = index.keys(prompt), index.keys(Prompt([*tokens, *[7] * answer_tokens], salt))
        run = Run(
            Prefill(keys, len(tokens), turn * 100, 0, list(kept), placing),
            with_answer,
            answer_tokens,
            superseded=superseded,
        )
        model.run_until(turn * 100)
        model.add(run)
        model.run_until(inf)
        pairs.append(
            (
                run.hit_tokens,
                real.run(prompt, answer_tokens, scheduler_hints=SchedulerHints(0, placing, True, kept, superseded)),
            )
        )
    assert [(turn, *pair) for turn, pair in enumerate(pairs) if pair[0] != pair[1]] == []
    assert sum(hit > 0 for hit, _ in pairs) > 30
