"""Reads from slab to slab, over real connections on loopback."""

import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import psutil
import pytest

from cluster.pool import peers
from cluster.pool.slab import Slab
from cluster.pool.table import TierTable
from cluster.pool.transport import TransportFault, WrongChecksum, link, open_transport, rdma, reader
from cluster.pool.transport.server import SlabServer
from cluster.protocol.reports import PoolSettings
from tests.support.client import wait_for

SLAB_BYTES = 16 << 20
NODE = "127.0.0.1"
OTHER_NODE = "127.0.0.2"  # it stands for a fleet's address, where RDMA is looked for


def soon(seconds=20):
    return time.monotonic() + seconds


def listening_ports():
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


@pytest.fixture
def pod(monkeypatch):
    """Each has its own random bytes. A pod that is not on its scheduler's node is one rank with a port of its own."""
    monkeypatch.setattr(peers, "ANSWER_S", 20)
    seeds = iter(range(100))

    def start(secret="secret", node=NODE, on_scheduler_node=True):
        slab, key = Slab(SLAB_BYTES, "cpu"), peers.peer_key(secret)
        memory = slab.view(0, SLAB_BYTES)
        memory[:] = random.Random(next(seeds)).randbytes(SLAB_BYTES)
        folder = stack.enter_context(TemporaryDirectory())
        settings = PoolSettings(host_bytes=SLAB_BYTES, folder=folder, peer_host=node, peer_key=key)
        transport = stack.enter_context(closing(open_transport(slab, settings, 0, on_scheduler_node)))
        address = transport.address
        if on_scheduler_node:
            server = peers.PeerServer(node, key, "space", 1, TierTable(1), folder, [""])
            address = stack.enter_context(closing(server)).address
        return SimpleNamespace(memory=memory, transport=transport, read=transport.read, address=address)

    with ExitStack() as stack:
        yield start


@pytest.fixture
def stall(monkeypatch):
    """The next answer stops before its bytes, until `go_on` is set."""
    answer, stall = SlabServer._answer, SimpleNamespace(reached=threading.Event(), go_on=threading.Event())

    def answer_late(*args):
        if not stall.reached.is_set():
            stall.reached.set()
            stall.go_on.wait()
        answer(*args)

    monkeypatch.setattr(SlabServer, "_answer", answer_late)
    yield stall
    stall.go_on.set()


def reads_whole(reading, source):
    reading.read(source.address, [(0, 0, SLAB_BYTES)]).wait(soon())
    return bytes(reading.memory) == bytes(source.memory)


def test_many_threads_read_from_two_sources_at_once(pod):
    ours, sources = pod(), [pod(), pod(on_scheduler_node=False)]
    expected = bytearray(ours.memory)

    def read(number):
        source = sources[number % 2]
        spans = [(number * 7919 + part * 13, number * 200_000 + part * 5000, 4900 + part) for part in range(40)]
        for remote, local, size_bytes in spans:
            expected[local : local + size_bytes] = source.memory[remote : remote + size_bytes]
        read = ours.read(source.address, spans)
        read.wait(soon())
        assert read.ended

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(read, range(64)))
    assert bytes(ours.memory) == expected


def test_a_pod_opens_one_port_and_leaves_none_behind(tmp_path):
    before, key = listening_ports(), peers.peer_key("secret")
    settings = PoolSettings(host_bytes=4096, folder=str(tmp_path), peer_host=NODE, peer_key=key)
    ranks = [open_transport(Slab(4096, "cpu"), settings, rank, True) for rank in range(8)]
    server = peers.PeerServer(NODE, key, "space", 1, TierTable(1), str(tmp_path), [""] * 8)
    assert len(listening_ports() - before) == 1
    for each in (server, *ranks):
        each.close()
    assert not listening_ports() - before


@pytest.mark.parametrize("on_scheduler_node", [True, False])
def test_a_pod_of_another_cluster_reads_nothing(pod, on_scheduler_node):
    source = pod(on_scheduler_node=on_scheduler_node)
    with pytest.raises(TransportFault, match="Cannot reach"):
        pod(secret="another").read(source.address, [(0, 0, 8)])
    assert reads_whole(pod(), source)


def test_a_connection_serves_the_next_read_unless_it_has_been_idle_for_long(pod, monkeypatch):
    ours, source, connections = pod(), pod(), []
    monkeypatch.setattr(reader, "attach", lambda *args: connections.append(args) or peers.attach(*args))
    assert [reads_whole(ours, source) and len(connections) for _ in range(2)] == [1, 1]
    monkeypatch.setattr(reader, "MAX_IDLE_S", -1)
    assert [reads_whole(ours, source) and len(connections) for _ in range(2)] == [1, 2]


def test_a_late_read_delays_no_other_and_writes_nothing_once_it_is_cancelled(pod, stall):
    ours, source = pod(), pod()
    late = ours.read(source.address, [(0, 4096, 1 << 20)])
    stall.reached.wait()
    with pytest.raises(TransportFault, match="in time"):
        late.wait(soon(0.01))
    ours.read(source.address, [(9, 0, 100)]).wait(soon())
    assert ours.memory[:100] == source.memory[9:109] and not late.ended
    before = bytes(ours.memory)
    late.cancel()
    assert late.ended
    stall.go_on.set()
    ours.read(source.address, [(9, 0, 100)]).wait(soon())
    assert bytes(ours.memory) == before


def test_a_source_that_goes_in_mid_read_fails_that_read_and_no_other(pod, stall):
    ours, gone = pod(), pod()
    read = ours.read(gone.address, [(0, 0, 1 << 20)])
    stall.reached.wait()
    gone.transport.close()
    with pytest.raises(TransportFault, match="hung up"):
        read.wait(soon())
    assert read.ended and reads_whole(ours, pod())


def test_a_source_lets_go_of_a_reader_that_takes_no_bytes(pod, monkeypatch):
    monkeypatch.setattr(link, "MAX_SILENCE_S", 1)
    source, threads = pod(), set(threading.enumerate())
    with closing(link.Link(peers.attach(peers.peer_key("secret"), source.address, peers.Attach(0)))) as frozen:
        frozen._connection.settimeout(20)
        frozen.receive(link.Welcome)
        frozen.send(link.Fetch([(0, SLAB_BYTES)] * 8, with_bytes=True))
        wait_for(lambda: set(threading.enumerate()) <= threads)


def flip_a_bit(piece):
    piece[len(piece) // 2] ^= 1


def swap_two_words(piece):
    """TCP's own checksum misses this."""
    piece[:16] = bytes(piece[8:16]) + bytes(piece[:8])


@pytest.mark.parametrize("damage", [flip_a_bit, swap_two_words])
def test_damaged_bytes_are_noticed(pod, monkeypatch, damage):
    ours, source, receive_into = pod(), pod(), link.Link.receive_into

    def receive_damaged(self, room):
        receive_into(self, room)
        if len(room) == 5000:
            damage(room)

    monkeypatch.setattr(link.Link, "receive_into", receive_damaged)
    with pytest.raises(WrongChecksum):
        ours.read(source.address, [(0, 0, 4096), (8192, 8192, 5000), (0, 1 << 20, 4096)]).wait(soon())
    assert reads_whole(ours, source)


def test_a_read_outside_either_slab_is_refused(pod):
    ours, source = pod(), pod()
    before = bytes(ours.memory)
    for offset in (-8, SLAB_BYTES - 4):
        with pytest.raises(TransportFault, match="hung up"):
            ours.read(source.address, [(offset, 0, 8)]).wait(soon())
        with pytest.raises(ValueError, match="outside a slab"):
            ours.read(source.address, [(0, offset, 8)])
    assert bytes(ours.memory) == before


def test_a_folder_that_cannot_hold_the_socket_is_named(tmp_path):
    settings = PoolSettings(host_bytes=4096, folder=str(tmp_path / "missing"), peer_host=NODE)
    with pytest.raises(TransportFault, match="missing"):
        open_transport(Slab(4096, "cpu"), settings, 0, True)


@pytest.fixture
def adapters(tmp_path, monkeypatch):
    """The node seems to have RDMA ports, which UCX cannot find."""
    for name, state in {"a": "4: ACTIVE", "b": "4: ACTIVE", "c": "1: DOWN"}.items():
        (tmp_path / name / "ports/1").mkdir(parents=True)
        (tmp_path / name / "ports/1/state").write_text(state)
    monkeypatch.setattr(rdma, "RDMA_DEVICES", tmp_path)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("chosen", "ports"), [("all", ["a:1", "b:1"]), ("b:1,eth0", ["b:1"]), ("^b:1", ["a:1"]), ("none", [])]
)
def test_nixl_gets_only_the_active_rdma_ports_that_the_operator_allows(adapters, monkeypatch, chosen, ports):
    monkeypatch.setenv("UCX_NET_DEVICES", chosen)
    assert rdma.rdma_ports() == ports


@pytest.mark.parametrize("cause", ["NIXL_ERR_BACKEND", "ModuleNotFoundError"])
def test_where_rdma_cannot_be_set_up_the_connection_is_used_and_nixl_opens_no_port(pod, adapters, monkeypatch, cause):
    if cause == "ModuleNotFoundError":
        monkeypatch.setitem(sys.modules, "nixl", None)
    before, variables = listening_ports(), dict(os.environ)
    ours = pod(node=OTHER_NODE)
    assert cause in ours.transport.rdma_fault and len(listening_ports() - before) == 1 and os.environ == variables
    on_loopback = pod()
    assert not on_loopback.transport.rdma_fault and reads_whole(ours, on_loopback)


class TestThroughNixl:
    """UCX's own TCP, on loopback, stands in for an adapter."""

    @pytest.fixture
    def sent(self, monkeypatch):
        """Whether each answer had its bytes on the connection."""
        answer, sent = SlabServer._answer, []
        monkeypatch.setattr(rdma, "rdma_ports", lambda: ["lo"])
        monkeypatch.setattr(SlabServer, "_answer", lambda *args: sent.append(args[2].with_bytes) or answer(*args))
        return sent

    def test_it_carries_the_bytes_only_if_both_ends_have_it(self, sent, pod):
        ours, source, plain = pod(node=OTHER_NODE), pod(node=OTHER_NODE), pod()
        ours.read(source.address, [(5, 100, 4000), (1 << 20, 8192, 1 << 20)]).wait(soon())
        assert ours.memory[100:4100] == source.memory[5:4005]
        assert reads_whole(ours, plain) and reads_whole(plain, source)
        assert sent == [False, True, True]

    def test_its_bytes_are_checked_too(self, sent, pod, monkeypatch):
        ours, source, finish = pod(node=OTHER_NODE), pod(node=OTHER_NODE), rdma.Rdma._finish
        monkeypatch.setattr(rdma.Rdma, "_finish", lambda *args: finish(*args) or flip_a_bit(ours.memory[:4096]))
        with pytest.raises(WrongChecksum):
            ours.read(source.address, [(0, 0, 4096)]).wait(soon())

    def test_a_source_that_it_cannot_reach_is_read_over_the_connection_from_then_on(self, sent, pod, monkeypatch):
        ours, source, tries = pod(node=OTHER_NODE), pod(node=OTHER_NODE), []
        monkeypatch.setattr(rdma.Rdma, "_connect", lambda *args: tries.append(args) or b"no such agent")
        assert reads_whole(ours, source) and reads_whole(ours, source)
        assert (sent, len(tries)) == ([True, True], 1)

    def test_a_source_that_was_let_go_is_read_again(self, sent, pod, monkeypatch):
        ours, source = pod(node=OTHER_NODE), pod(node=OTHER_NODE)
        monkeypatch.setattr(rdma, "FORGET_S", -1)
        assert reads_whole(ours, source) and reads_whole(ours, source) and sent == [False, False]

    def test_a_cancelled_read_has_not_ended_while_its_bytes_can_land(self, sent, pod, monkeypatch):
        ours, source, finish = pod(node=OTHER_NODE), pod(node=OTHER_NODE), rdma.Rdma._finish
        begun = threading.Barrier(2, timeout=20)
        monkeypatch.setattr(rdma.Rdma, "_finish", lambda *args: (begun.wait(), begun.wait(), finish(*args)))
        read = ours.read(source.address, [(0, 0, 4096)])
        begun.wait()
        read.cancel()
        assert not read.ended
        begun.wait()
        wait_for(lambda: read.ended)
