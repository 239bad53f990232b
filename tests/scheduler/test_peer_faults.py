"""What goes wrong between the slabs of two pods, under vLLM's real scheduler."""

import threading

import pytest

from cluster.pool import peer_reader
from cluster.pool.transport import link, rdma
from cluster.pool.transport.server import SlabServer
from cluster.prefix.keys import Prompt
from tests.scheduler.test_peers import SLOT_BYTES, from_pods, hits_alone, pod
from tests.scheduler.test_pool import FULL, PROMPT
from tests.support.client import wait_for
from tests.support.prompts import tokens

__all__ = ["pod"]


def test_a_damaged_transfer_is_noticed_and_the_prompt_is_computed(pod, monkeypatch):
    """The stand-in workers fail on any wrong page that they read."""
    a, b, receive_into = pod([FULL]), pod([FULL]), link.Link.receive_into

    def receive_damaged(self, room):
        receive_into(self, room)
        if len(room) >= SLOT_BYTES:
            room[0] ^= 1

    a.run(PROMPT)
    monkeypatch.setattr(link.Link, "receive_into", receive_damaged)
    assert (b.run(PROMPT, scheduler_hints=from_pods(a)), b.faults) == (0, {"peer_errors": 1, "failed_restores": 1})
    assert hits_alone(b, PROMPT) == [b.run(PROMPT)] == [256]


def test_slots_that_are_reused_between_their_checksum_and_their_sending_are_no_fault_of_the_source(pod, monkeypatch):
    a, b, send_bytes = pod([FULL], slots=8), pod([FULL]), link.Link.send_bytes
    summed, reused = threading.Event(), threading.Event()

    def send_late(self, content):
        if isinstance(content, memoryview):
            summed.set()
            reused.wait(60)
        send_bytes(self, content)

    a.run(PROMPT)
    monkeypatch.setattr(link.Link, "send_bytes", send_late)
    request = b.add(PROMPT, scheduler_hints=from_pods(a))
    wait_for(lambda: b.step() or summed.is_set(), pause_s=0)
    for seed in range(4):
        a.run(Prompt(tokens(300, seed)))
    reused.set()
    b.finish()
    assert (b.hits[request], b.faults) == (0, {"reused_slots": 1, "failed_restores": 1})


def test_a_frozen_source_holds_none_of_its_readers_slots(pod, monkeypatch):
    a, b, thawed = pod([FULL]), pod([FULL], slots=4), threading.Event()
    a.run(PROMPT)
    monkeypatch.setattr(peer_reader, "READ_GRACE_S", 0.05)
    monkeypatch.setattr(SlabServer, "_answer", lambda *args: thawed.wait(60))
    assert (b.run(PROMPT, scheduler_hints=from_pods(a)), b.faults) == (0, {"peer_errors": 1, "failed_restores": 1})
    assert hits_alone(b, PROMPT) == [256]
    thawed.set()


def test_a_pod_whose_rdma_cannot_be_set_up_says_so_and_stays_a_peer(pod, monkeypatch):
    def refuse(*args):
        raise MemoryError("cannot lock the slab")

    a = pod()
    monkeypatch.setattr(rdma, "rdma_ports", lambda: ["mlx5_0:1"])
    monkeypatch.setattr(rdma, "Rdma", refuse)
    b = pod(node="127.0.0.2")
    [problem] = b.hello.problems
    assert problem.startswith("reaches other pods over TCP, since RDMA could not be set up: MemoryError: cannot lock")
    a.run(PROMPT)
    assert a.hello.pool.peer_space == b.hello.pool.peer_space
    assert b.run(PROMPT, scheduler_hints=from_pods(a)) == 256


@pytest.mark.parametrize(("is_reachable", "faults"), [(False, {"peer_errors": 1, "failed_restores": 1}), (True, {})])
def test_a_look_up_that_finds_less_than_expected_is_a_failed_restore_only_after_a_fault(pod, is_reachable, faults):
    empty, reader = pod([FULL]), pod([FULL])
    scheduler_hints = from_pods(empty)
    scheduler_hints.hit_tokens = 256
    if not is_reachable:
        scheduler_hints.sources = ["127.0.0.1:none"]
    request = reader.add(PROMPT, scheduler_hints=scheduler_hints)
    reader.finish()
    assert (reader.hits[request], reader.faults) == (0, faults)
    reported = [name for message in reader.messages for name in getattr(message, "failed_restores", ())]
    assert reported == ([] if is_reachable else [request])
