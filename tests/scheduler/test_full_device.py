"""Sessions that come back together, to a device that has just too little room for them all."""

import pytest

from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import PoolSettings
from tests.support.prompts import tokens
from tests.support.scheduler import Engine

HYBRID = [("mamba", 64)] * 3 + [("full", 64)]
SESSIONS = [tokens(565, session) for session in range(4)]
MAX_STEPS = 2000


@pytest.mark.parametrize("inside_pass", [False, True])
@pytest.mark.parametrize("new_tokens", [0, 30, 150])
def test_restores_leave_the_blocks_that_a_restored_request_needs_to_go_on(new_tokens, inside_pass):
    for blocks in range(25, 33):  # one such request alone takes up to 25
        engine = Engine(HYBRID, unit=16, blocks=blocks, inside_pass=inside_pass, pool=PoolSettings(host_bytes=8 << 20))
        for session in SESSIONS:
            engine.run(Prompt(session))
        assert engine.scheduler.reset_prefix_cache()
        hints = SchedulerHints(hit_tokens=560, placing=True, checkpoints=[560])
        turns = [Prompt(session + tokens(new_tokens, "more")) for session in SESSIONS]
        ids = [engine.add(turn, 3, scheduler_hints=hints) for turn in turns]
        for _ in range(MAX_STEPS):
            if engine.scheduler.has_requests():
                engine.step()
        engine.close()
        assert [len(engine.answers[each]) for each in ids] == [3] * len(ids), f"with {blocks} blocks"
        assert [engine.external[each] for each in ids] == [560] * len(ids)
