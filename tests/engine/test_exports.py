"""Back ends that write a checkpoint inside a pass, on vLLM's real scheduler and the workers' own block tables."""

import random
from statistics import fmean

import pytest

from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import PoolSettings
from tests.support.prompts import tokens
from tests.support.scheduler import Engine, Index

B = 192
HYBRID = [("mamba", B), ("full", B)]
ALIGNMENTS = {"mamba2": 1, "gated deltanet": 64}


def exporting(kind, groups=HYBRID, **options):
    return Engine(groups, inside_pass=True, export_alignment=ALIGNMENTS[kind], **options)


def chat_turns(rng, count, shortest, longest):
    """Yields each prompt, with the length of the one before it in its chat."""
    for turn in range(count):
        if turn % 5 == 0:
            prompt = []
        before = len(prompt)
        prompt = prompt + tokens(rng.randint(shortest, longest), rng.random())
        yield Prompt(prompt), before


@pytest.mark.parametrize("turns", [50, pytest.param(1000, marks=pytest.mark.long)])
@pytest.mark.parametrize("draft", [1, 2])
@pytest.mark.parametrize("kind", ALIGNMENTS)
def test_no_checkpoint_is_written_to_a_live_block(kind, draft, turns):
    """The workers check that, and every state that a step starts from."""
    rng, pool = random.Random(draft), PoolSettings(host_bytes=200_000)
    engine = exporting(kind, unit=16, draft=draft, overlap=True, pool=pool, blocks=70, step_tokens=5 * B)
    index, hits = Index(engine), []
    for prompt, before in chat_turns(rng, turns, 60, 1000):
        placed = [rng.randrange(before, len(prompt.tokens)) // 16 * 16 for _ in range(rng.randint(0, 2))]
        scheduler_hints = SchedulerHints(placing=True, checkpoints=placed)
        [predicted] = index.predict(prompt)
        hits.append(engine.run(prompt, rng.choice([1, 3]), scheduler_hints=scheduler_hints))
        assert hits[-1] == predicted
        if placed:  # a branch reads the state that was left there
            engine.run(Prompt(prompt.tokens[: placed[0] + 20] + tokens(9, "branch")))
    assert engine.hello.problems == []
    assert sum(map(bool, hits)) > turns // 2
    engine.close()
