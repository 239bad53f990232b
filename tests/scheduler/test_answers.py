"""A next turn holds the answer before it, and hits up to that answer's last block edge."""

import pytest

from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from tests.scheduler.test_peers import pod, run_routed
from tests.scheduler.test_pool import FULL, HYBRID, B
from tests.support.prompts import tokens
from tests.support.scheduler import Index

__all__ = ["pod"]

ASKED = tokens(100, "asked")
ANSWER_TOKEN = 7  # all that the stand-in workers say
PLACING = SchedulerHints(placing=True, short_first=True)


def next_turn(answer_tokens):
    return Prompt([*ASKED, *[ANSWER_TOKEN] * answer_tokens, *tokens(20, "next")])


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("groups", [[FULL], HYBRID], ids=["attention", "hybrid"])
@pytest.mark.parametrize("answer_tokens", [200, 4 * B - 100, 4 * B - 99, 4 * B - 98, 5 * B - 101])
def test_the_next_turn_hits_through_the_answer_on_either_pod_as_predicted(pod, groups, overlap, answer_tokens):
    """The stand-in workers fail on any wrong page or state that they read."""
    unit = 16 if groups == HYBRID else None
    index = Index(*(pod(groups, unit=unit, overlap=overlap) for _ in range(2)))
    index.engines[0].run(Prompt(ASKED), answer_tokens, scheduler_hints=PLACING)
    edge = (len(ASKED) + answer_tokens - 1) // B * B  # an answer's last token is never computed
    assert run_routed(index, 1, next_turn(answer_tokens)) == (edge, edge)
    assert index.engines[0].run(next_turn(answer_tokens)) == edge and index.engines[0].external["1"] == 0
    assert index.engines[1].external["0"] == edge


def test_a_long_answer_saves_one_state(pod):
    short, long = pod(unit=16), pod(unit=16)
    short.run(Prompt(ASKED), B, scheduler_hints=PLACING)
    long.run(Prompt(ASKED), 20 * B, scheduler_hints=PLACING)
    assert long.holdings[1].entries()[1] == short.holdings[1].entries()[1] == 3


def test_a_long_answers_states_do_not_push_other_prompts_from_the_device(pod):
    engine, other = pod(unit=16, blocks=50), Prompt(tokens(200, "other"))
    engine.run(other, scheduler_hints=PLACING)
    engine.run(Prompt(ASKED), 15 * B, scheduler_hints=PLACING)
    assert engine.run(other) == 192 and engine.external["2"] == 0
