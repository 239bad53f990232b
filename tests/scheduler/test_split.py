"""The two legs of a split request under vLLM's real scheduler, over the real transport."""

import pytest
from msgspec import msgpack

from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import Report
from tests.scheduler import test_peers
from tests.scheduler.test_pool import LAYOUTS, B
from tests.support.prompts import tokens

LONG = Prompt(tokens(1500, "split"))
pod = test_peers.pod


def take_progress(engine):
    messages, engine.messages = engine.messages, []
    return [leg for message in messages if isinstance(message, Report) for leg in message.legs]


def prefill_for(prefill, decode):
    """Does the two pods' servers' part. Returns the bytes that had moved when the prompt's first token came."""
    request_id = prefill.add(LONG, scheduler_hints=SchedulerHints(for_decode_pod=True))
    moved_bytes = 0
    while True:
        assert prefill.scheduler.has_requests(), "the engine went idle without saying that the prompt is saved"
        prefill.step()
        for progress in take_progress(prefill):
            if progress.saved:
                return moved_bytes
            taken = decode.scheduler.warmpod.take_over(progress.offer)
            decode.finish()
            assert taken.result(0) == len(msgpack.decode(progress.offer)["entries"])
        if not prefill.answers[request_id]:
            moved_bytes = decode.counts["read_ahead_bytes"]


def from_prefill(prefill, cached_tokens):
    return SchedulerHints(sources=[prefill.hello.pool.peer_address], max_cached_tokens=cached_tokens)


@pytest.mark.parametrize("layout", ["attention", "hybrid, fine unit, inside the pass, two ranks", "window and full"])
def test_the_decode_pod_restores_up_to_the_last_unit_as_soon_as_the_prompt_is_said_to_be_saved(pod, layout):
    prefill, decode = (pod(**LAYOUTS[layout], overlap=True, step_tokens=2 * B) for _ in range(2))
    prefill_for(prefill, decode)
    assert decode.run(LONG, scheduler_hints=from_prefill(prefill, 0)) == 0
    unit = decode.hello.layout.match_tokens
    assert decode.external["0"] == 1499 // unit * unit and not decode.faults
    assert not decode.counts["taken_over_bytes"]


def test_pages_move_before_the_prompt_ends_and_are_not_read_again(pod):
    prefill, decode, other = (pod(unit=16, step_tokens=2 * B) for _ in range(3))
    submit = prefill._workers.execute

    def execute_and_save(scheduler, step):
        """A real step outlasts the copy of the one before it."""
        transfers = submit(scheduler, step)
        for worker, _ in prefill._workers._ranks:
            worker._mover._saving.submit(int).result()
        return transfers

    prefill._workers.execute = execute_and_save
    moved_bytes = prefill_for(prefill, decode)
    for engine in (decode, other):
        engine.run(LONG, scheduler_hints=from_prefill(prefill, 0))
    whole_bytes = other.counts["peer_restored_bytes"]
    assert moved_bytes > 0.7 * whole_bytes
    assert decode.counts["read_ahead_bytes"] + decode.counts["peer_restored_bytes"] == whole_bytes


def test_cached_tokens_are_what_was_cached_before_and_never_more_than_was_restored(pod):
    prefill, decode, cut_off = (pod(unit=16) for _ in range(3))
    prefill_for(prefill, decode)
    assert decode.run(LONG, scheduler_hints=from_prefill(prefill, 640)) == 640
    assert decode.run(LONG) == 1488
    assert cut_off.run(LONG, scheduler_hints=SchedulerHints(max_cached_tokens=640)) == 0


def test_an_abandoned_leg_leaves_nothing_behind(pod):
    engine = pod(step_tokens=2 * B)
    hints = SchedulerHints(for_decode_pod=True, max_cached_tokens=0)
    request_id = engine.add(LONG, scheduler_hints=hints)
    for _ in range(5):
        engine.step()
    engine.abort(request_id)
    engine.finish()
    tiers = engine.scheduler.warmpod._tiers
    assert not (tiers.saver._ahead or tiers._cached_limits.by_request) and engine.scheduler.reset_prefix_cache()
