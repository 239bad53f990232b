"""Pod-to-pod restores under vLLM's real scheduler, over the real transport, with the router's own choice of sources."""

import asyncio
import random
import socket
import threading
import time

import pytest

from cluster.engine.connector import lookup, mover
from cluster.pool import peer_reader, peers, table
from cluster.pool.store.backends import FolderBackend
from cluster.pool.transport import Read, TransportFault
from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import PoolSettings
from tests.scheduler.test_pool import FULL, HYBRID, LAYOUTS, PROMPT, B
from tests.support.client import wait_for
from tests.support.prompts import mixed_prompts, tokens
from tests.support.scheduler import IS_030, Engine, Index

SLOT_BYTES = B * 8  # of the stand-in workers


@pytest.fixture
def pod(monkeypatch):
    for module, name in [(lookup, "DEADLINE_S"), (peers, "ANSWER_S"), (peer_reader, "READ_GRACE_S")]:
        monkeypatch.setattr(module, name, 600)  # a pause of this process is no fault of a peer
    monkeypatch.setattr(mover, "BATCH_BYTES", 4 * SLOT_BYTES)  # so that a restore takes several batches
    engines = []

    def start(groups=HYBRID, slots=1000, store=None, secret="secret", node="127.0.0.1", partial_hits=None, **settings):
        pool = PoolSettings(
            **settings.pop("disk", {}),
            host_bytes=slots * SLOT_BYTES * settings.get("ranks", 1),
            store=store and str(store),
            partial_hits=partial_hits,
            peer_host=node,
            peer_key=peers.peer_key(secret),
        )
        engines.append(Engine(groups, pool=pool, **{"blocks": 200} | settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def from_pods(*sources):
    return SchedulerHints(sources=[source.hello.pool.peer_address for source in sources])


def hits_alone(engine, *prompts):
    """What its own host memory holds of each."""
    assert engine.scheduler.reset_prefix_cache()
    engine.index = getattr(engine, "index", None) or Index(engine)
    return [engine.index.predict(prompt)[0] for prompt in prompts]


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("layout", ["fine unit", "window and full", "speculation", "attention"])
def test_requests_that_count_on_an_earlier_ones_restore_wait_for_it(pod, layout, overlap):
    """The router names no peer to them, since it expects their prefix on this pod's device."""
    source, engine = (pod(**LAYOUTS.get(layout, {"groups": HYBRID[:1]}), overlap=overlap) for _ in range(2))
    shared = tokens(10 * B + 1, "shared")
    source.run(Prompt(shared))
    prompts = [Prompt(shared + tokens(40, number)) for number in range(4)]
    hit_tokens, hints = Index(source, engine).route(prompts[0], 1)
    hints.hit_tokens = hit_tokens
    first = engine.add(prompts[0], 1, scheduler_hints=hints)
    later = [engine.add(each, 1, scheduler_hints=SchedulerHints(hit_tokens=hit_tokens)) for each in prompts[1:]]
    engine.finish()
    assert hit_tokens >= 8 * B and [engine.hits[each] for each in (first, *later)] == [hit_tokens] * 4


def test_what_batch_work_restores_from_a_peer_is_evicted_before_a_chats_entries(pod):
    source, engine = pod(), pod(slots=60)
    chat = Prompt(tokens(5 * B + 1, "chat"))
    engine.run(chat)
    for seed in range(12):
        prompt = Prompt(tokens(8 * B + 1, seed))
        source.run(prompt)
        hints = from_pods(source)
        hints.request_class = "batch"
        assert engine.run(prompt, scheduler_hints=hints) == 8 * B
    assert hits_alone(engine, chat) == [5 * B]


def run_routed(index, place, prompt, answer_tokens=1):
    """Returns the predicted hit and the real one, once the other pods have heard what is spare."""
    predicted, scheduler_hints = index.route(prompt, place)
    hit = index.engines[place].run(prompt, answer_tokens, scheduler_hints=scheduler_hints)
    peers.in_background(all_told()).result()
    return predicted, hit


async def all_told():
    while any("tell_spare" in repr(task) for task in asyncio.all_tasks()):
        await asyncio.sleep(0.001)


@pytest.mark.parametrize(
    "layout",
    [
        name if "two ranks" in name or "window and" in name else pytest.param(name, marks=pytest.mark.long)
        for name in LAYOUTS
    ],
)
def test_every_restore_from_peers_is_predicted_and_holds_the_right_pages(pod, layout):
    if IS_030 and "inside the pass" in layout:
        pytest.skip("0.30 still exports some checkpoints inside the pass, which the stand-in workers do not")
    rng, blocks = random.Random(layout), sum(20 * B // group[1] for group in LAYOUTS[layout]["groups"])
    engines = [pod(**LAYOUTS[layout], blocks=blocks, slots=70, overlap=True) for _ in range(3)]
    index = Index(*engines)
    for prompt_tokens, salt in mixed_prompts(layout, 150, B, longest_blocks=8):
        prompt, place = Prompt(prompt_tokens, salt), rng.randrange(3)
        if rng.random() < 0.15:  # company, some of it abandoned while it is being restored
            engine = engines[rng.randrange(3)]
            scheduler_hints = from_pods(*(each for each in engines if each is not engine))
            company = [
                engine.add(Prompt(prompt_tokens + tokens(n * 20, n), salt), 20, scheduler_hints=scheduler_hints)
                for n in range(3)
            ]
            for _ in range(rng.randint(1, 12)):
                engine.step()
            engine.abort(rng.choice(company))
            engine.finish()
        predicted, hit = run_routed(index, place, prompt, rng.choice([1, 1, 70]))
        assert predicted == hit, engines[place].faults
    for engine in engines:
        assert not engine.faults and engine.counts["peer_restores"] >= 3
        assert engine.scheduler.reset_prefix_cache(), "blocks are still pinned"


def test_one_restore_draws_on_its_own_memory_two_peers_and_the_store(pod, tmp_path):
    a, b, reader, writer = (pod([FULL], store=tmp_path) for _ in range(4))
    prompt = tokens(8 * B + 1, "spread")

    def stored():
        return set(tmp_path.glob("warmpod-store/*/*"))

    for engine, blocks in [(reader, 2), (a, 4), (b, 6)]:
        engine.run(Prompt(prompt[: blocks * B + 1]))
    in_pods = stored()
    writer.run(Prompt(prompt))
    for piece in in_pods:
        piece.unlink()
    reader.scheduler.reset_prefix_cache()
    assert reader.run(Prompt(prompt), scheduler_hints=from_pods(a, b)) == 8 * B
    assert reader.counts["peer_restored_bytes"] == 4 * SLOT_BYTES and not reader.faults


def test_a_pod_keeps_what_it_restores_with_its_checkpoint(pod):
    a, b = pod(unit=16), pod(unit=16)
    a.run(PROMPT)
    assert b.run(PROMPT, scheduler_hints=from_pods(a)) == 288
    assert hits_alone(b, PROMPT) == [b.run(PROMPT)] == [288]


@pytest.mark.parametrize("slots", [0, 5])
@pytest.mark.parametrize("tier", ["peer", "store"])
def test_a_restore_may_be_larger_than_host_memory(pod, tmp_path, tier, slots):
    store, prompt = tmp_path if tier == "store" else None, Prompt(tokens(20 * B + 20, "large"))
    a, b = pod(unit=16, store=store), pod(unit=16, store=store, slots=slots)
    a.run(prompt)
    assert b.run(prompt, scheduler_hints=from_pods(a) if tier == "peer" else None) == 20 * B + 16


@pytest.mark.parametrize("slots", [1000, 20], ids=["room for all", "room for few"])
def test_64_restores_at_once_all_succeed(pod, slots):
    a, b = pod([FULL]), pod([FULL], blocks=500, slots=slots)
    prompts = [Prompt(tokens(300, seed)) for seed in range(64)]
    for prompt in prompts:
        a.run(prompt)
    requests = [b.add(prompt, scheduler_hints=from_pods(a)) for prompt in prompts]
    b.finish()
    assert [b.hits[request] for request in requests] == [256] * 64 and not b.faults


def test_64_look_ups_at_once_all_succeed_on_a_healthy_store(pod, tmp_path, monkeypatch):
    """Together they take several times a look-up's deadline."""
    a, b = pod([FULL], store=tmp_path), pod([FULL], store=tmp_path, blocks=500)
    prompts = [Prompt(tokens(300, seed)) for seed in range(64)]
    for prompt in prompts:
        a.run(prompt)
    has = FolderBackend.has
    monkeypatch.setattr(FolderBackend, "has", lambda *args: time.sleep(0.04) or has(*args))
    monkeypatch.setattr(lookup, "DEADLINE_S", 0.5)
    monkeypatch.setattr("cluster.pool.guard.MAX_QUEUE_S", 0.5)
    requests = [b.add(prompt) for prompt in prompts]
    b.finish()
    assert [b.hits[request] for request in requests] == [256] * 64 and not b.faults


@pytest.fixture
def held_read(monkeypatch):
    """Stops a restore after its source has named its slots. `let_go` lets it read them."""
    waiting, let_go, read = threading.Event(), threading.Event(), peer_reader.PeerReader.read

    def read_when_let(*args):
        waiting.set()
        let_go.wait()
        return read(*args)

    def begin(reader, source):
        monkeypatch.setattr(peer_reader.PeerReader, "read", read_when_let)
        request = reader.add(PROMPT, 3, scheduler_hints=from_pods(source))
        wait_for(lambda: reader.step() or waiting.is_set(), pause_s=0)
        return request

    begin.let_go = let_go.set
    yield begin
    let_go.set()


@pytest.mark.parametrize("checked", [True, False])
def test_slots_reused_in_mid_read_are_noticed_and_the_prompt_is_computed(pod, held_read, monkeypatch, checked):
    a, b = pod([FULL], slots=8), pod([FULL])
    a.run(PROMPT)
    request = held_read(b, a)
    for seed in range(4):
        a.run(Prompt(tokens(300, seed)))
    if not checked:
        monkeypatch.setattr(table.TierTable, "unchanged", lambda *args: True)
    held_read.let_go()
    if not checked:
        with pytest.raises(AssertionError, match="wrong full page"):
            b.finish()
        return
    b.finish()
    assert (b.hits[request], b.faults) == (0, {"reused_slots": 1, "failed_restores": 1})
    assert hits_alone(b, PROMPT) == [b.run(PROMPT)] == [256]


def test_entries_that_a_peer_is_about_to_read_are_not_the_next_to_leave(pod, held_read):
    a, b = pod([FULL], slots=8), pod([FULL])
    a.run(PROMPT)
    a.run(Prompt(tokens(300, "newer")))
    request = held_read(b, a)
    a.run(Prompt(tokens(300, "newest")))
    held_read.let_go()
    b.finish()
    assert b.hits[request] == 256


def test_a_source_that_goes_in_mid_read_means_a_recompute(pod, held_read):
    a, b = pod(), pod()
    a.run(PROMPT)
    request = held_read(b, a)
    a.scheduler.connector.shutdown()
    held_read.let_go()
    b.finish()
    assert (b.hits[request], b.faults) == (0, {"peer_errors": 1, "failed_restores": 1})


def test_the_slots_of_a_read_that_is_late_stay_unused_until_it_ends(pod, monkeypatch):
    class Stuck(Read):
        ended = False

    a, b = pod([FULL]), pod([FULL], slots=4)
    a.run(PROMPT)
    monkeypatch.setattr(peer_reader, "READ_GRACE_S", 0.05)
    monkeypatch.setattr(peer_reader.PeerReader, "_begin", lambda *args: Stuck())
    assert b.run(PROMPT, scheduler_hints=from_pods(a)) == 0
    assert b.faults == {"peer_errors": 1, "failed_restores": 1} and hits_alone(b, PROMPT) == [0]
    Stuck.ended = True
    b.run(Prompt([1]))
    b.run(PROMPT)
    assert hits_alone(b, PROMPT) == [256]


def test_a_silent_source_delays_no_other_request_and_the_other_sources_are_used(pod, monkeypatch):
    a, b, other = pod([FULL]), pod([FULL]), Prompt(tokens(300, "other"))
    a.run(PROMPT)
    a.run(other)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        scheduler_hints = from_pods(a)
        scheduler_hints.sources.insert(0, "{}:{}".format(*silent.getsockname()))
        waiting, going = b.add(PROMPT, scheduler_hints=scheduler_hints), b.add(other, scheduler_hints=from_pods(a))
        wait_for(lambda: b.step() or going in b.hits, pause_s=0)
        assert b.hits == {going: 256}
    b.finish()
    assert (b.hits[waiting], b.faults) == (256, {"peer_errors": 1})


def test_a_source_that_never_answers_is_given_up(pod, monkeypatch):
    monkeypatch.setattr(peers, "ANSWER_S", 0.05)
    engine = pod()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert engine.run(PROMPT, scheduler_hints=SchedulerHints(sources=["{}:{}".format(*silent.getsockname())])) == 0
    assert engine.faults == {"peer_errors": 1}


def test_a_source_with_an_unreadable_address_is_left_out(pod):
    engine = pod()
    assert (engine.run(PROMPT, scheduler_hints=SchedulerHints(sources=["127.0.0.1:none"])), engine.faults) == (
        0,
        {"peer_errors": 1},
    )


def test_a_pod_of_another_cluster_is_told_nothing(pod):
    a, stranger = pod(), pod(secret="another")
    a.run(PROMPT)
    assert (stranger.run(PROMPT, scheduler_hints=from_pods(a)), stranger.faults) == (0, {"peer_errors": 1})
    assert pod().run(PROMPT, scheduler_hints=from_pods(a)) == 256


@pytest.mark.parametrize("other", [{"unit": 32}, {"unit": 16, "ranks": 2}])
def test_pods_whose_pages_differ_are_no_peers_and_give_nothing_if_asked(pod, other):
    a, b = pod(unit=16), pod(**other)
    a.run(PROMPT)
    assert a.hello.pool.peer_space != b.hello.pool.peer_space
    assert b.run(PROMPT, scheduler_hints=from_pods(a)) == 0


def test_pods_whose_transfer_engines_differ_are_no_peers_but_share_the_store(pod, monkeypatch, tmp_path):
    a, same, open_transport = pod(store=tmp_path), pod(store=tmp_path), mover.open_transport

    def open_another(*args):
        transport = open_transport(*args)
        transport.engine = "another"
        return transport

    monkeypatch.setattr(mover, "open_transport", open_another)
    other = pod(store=tmp_path)
    assert same.hello.pool.peer_space == a.hello.pool.peer_space != other.hello.pool.peer_space
    a.run(PROMPT)
    assert (other.run(PROMPT), other.faults) == (256, {})


def test_with_peer_restore_off_a_pod_neither_offers_nor_reads(pod):
    a, off = pod(), pod(node="")
    a.run(PROMPT)
    assert (off.hello.pool.peer_space, off.hello.pool.peer_address, off.hello.problems) == (None, "", [])
    assert off.run(PROMPT, scheduler_hints=from_pods(a)) == 0


def test_a_pod_whose_transport_cannot_start_says_so_and_keeps_its_own_memory(pod, monkeypatch):
    def refuse(*args):
        raise TransportFault("no engine")

    monkeypatch.setattr(mover, "open_transport", refuse)
    engine = pod()
    assert engine.hello.pool.peer_space is None
    assert engine.hello.problems == [
        "shares no host memory with other pods, since its transport did not start: no engine"
    ]
    engine.run(PROMPT)
    assert hits_alone(engine, PROMPT) == [engine.run(PROMPT)] == [256]


@pytest.mark.parametrize(("hot_tokens", "left"), [(0, [256, 0]), (128, [128, 128])])
def test_a_copy_that_a_peer_has_taken_leaves_first_unless_it_is_hot(pod, hot_tokens, left):
    a, b, older = pod([FULL], slots=8), pod([FULL]), Prompt(tokens(300, "older"))
    a.run(older)
    a.run(PROMPT)
    b.run(PROMPT, scheduler_hints=SchedulerHints(holders=[a.hello.pool.peer_address], hot_tokens=hot_tokens))
    peers.in_background(all_told()).result()
    a.run(Prompt(tokens(300, "newer")))
    assert hits_alone(a, older, PROMPT) == left


@pytest.mark.parametrize("telling", [True, False])
def test_two_pods_hold_a_working_set_of_1_6_times_one_pods_memory(pod, monkeypatch, telling):
    if not telling:
        monkeypatch.setattr(table.TierTable, "spare", lambda *args: None)
    engines, rng = [pod([FULL], slots=100, blocks=8) for _ in range(2)], random.Random(0)
    index, prompts = Index(*engines), [Prompt(tokens(300, seed)) for seed in range(40)]
    order = [prompt for _ in range(5) for prompt in rng.sample(prompts, len(prompts))]
    hits = [run_routed(index, rng.randrange(2), prompt)[1] for prompt in order]
    assert (sum(hits) / (256 * 160) >= 0.9) == telling
