"""A draining pod's hand-over to its peers, under vLLM's real scheduler."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from cluster.pod.hand_over import spread, take_over
from cluster.pool import peers
from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.pod_info import PoolInfo
from tests.scheduler import test_peers
from tests.scheduler.test_peers import all_told, hits_alone
from tests.scheduler.test_pool import FULL, PROMPT
from tests.support.fake import info
from tests.support.prompts import tokens

pod = test_peers.pod


def hand_over(draining, *takers, part_entries=3):
    def taker(engine):
        async def take(offer):
            taken = engine.scheduler.warmpod.take_over(msgpack.encode(offer))
            engine.finish()
            return taken.result(0)

        return take

    offer = msgpack.decode(draining.scheduler.warmpod.last_copies(), type=peers.Offer)
    return asyncio.run(spread(offer, part_entries, [taker(engine) for engine in takers]))


def test_a_draining_pods_memory_goes_to_a_peer(pod):
    a, b = pod(unit=16, ranks=2), pod(unit=16, ranks=2)
    a.run(PROMPT)
    assert hand_over(a, b) == 7  # five pages and two states
    assert b.counts["taken_over_bytes"] == a.messages[-1].load.host_bytes and not b.messages[-1].load.storing
    assert hits_alone(b, PROMPT) == [b.run(PROMPT)] == [288]


def test_a_hand_over_fills_free_room_first_and_then_evicts_only_what_is_older(pod):
    draining, full, roomy = pod([FULL]), pod([FULL], slots=8), pod([FULL], slots=4)
    prompts = oldest, old, middle, newer, newest = [Prompt(tokens(300, seed)) for seed in range(5)]
    for engine, prompt in [(draining, oldest), (full, old), (draining, middle), (full, newer), (draining, newest)]:
        engine.run(prompt)
    assert hand_over(draining, full, roomy) == 8
    assert hits_alone(roomy, *prompts) == [0, 0, 0, 0, 256]
    assert hits_alone(full, *prompts) == [0, 0, 256, 256, 0]


def test_a_spare_copy_is_not_handed_over_and_becomes_the_last_when_its_holder_drains(pod):
    a, b, older = pod([FULL], slots=8), pod([FULL]), Prompt(tokens(300, "older"))
    a.run(older)
    a.run(PROMPT)
    b.run(PROMPT, scheduler_hints=SchedulerHints(holders=[a.hello.pool.peer_address]))
    peers.in_background(all_told()).result()
    assert hand_over(a, pod([FULL])) == 4
    assert hand_over(b, a) == 4 and a.counts == Counter()
    a.run(Prompt(tokens(300, "newer")))
    assert hits_alone(a, older, PROMPT) == [0, 256]


def test_a_peers_offer_reaches_the_engine(pod):
    a, b = pod(), pod()
    a.run(PROMPT)

    async def count_entries(name, body):
        return len(msgpack.decode(body, type=peers.Offer).entries)

    core = SimpleNamespace(call=count_entries)
    publisher = SimpleNamespace(info=info("b", state="ready", pool=b.hello.pool))
    assert asyncio.run(take_over(core, publisher, a.scheduler.warmpod.last_copies())).body == b"5"


def offer_of(entry):
    return msgpack.encode(peers.Offer(peers.Source("", [], 0), [peers.Offered(entry, (0,), 0)]))


@pytest.mark.parametrize(
    ("state", "body", "status", "said"),
    [
        ("draining", offer_of("ours-0-00"), 200, b"0"),
        ("ready", offer_of("theirs-0-00"), 400, b"These entries are of another space."),
        ("ready", b"", 400, b"This is no offer"),
    ],
    ids=["draining itself", "another space", "unreadable"],
)
def test_offers_that_never_reach_the_engine(state, body, status, said):
    publisher = SimpleNamespace(info=info("a", state=state, pool=PoolInfo(None, False, 1, peer_space="ours")))
    answer = asyncio.run(take_over(None, publisher, body))
    assert answer.status_code == status and answer.body.startswith(said)
