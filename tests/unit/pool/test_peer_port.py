"""The port on which pods prove to each other that they hold the cluster's secret."""

import asyncio
import socket
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from cluster.pool import peer_port, peers
from cluster.pool.peer_port import CHALLENGE_BYTES, PROOF_BYTES, PeerPort, connect, in_background, receive, send

NODE = "127.0.0.1"
KEY = b"the cluster's key"


@pytest.fixture
def port():
    async def echo(connection):
        heard.append(await receive(connection, str))
        await send(connection, heard[-1])

    heard = []
    port = PeerPort(NODE, KEY, echo)
    port.heard = heard
    yield port
    port.close()


async def ask(address, key=KEY):
    with await connect(key, address) as connection:
        await send(connection, "question")
        return await receive(connection, str)


def dial(port):
    return socket.create_connection((NODE, int(port.address.rpartition(":")[2])), timeout=20)


def all_from(connection):
    received = b""
    with suppress(ConnectionResetError):
        while part := connection.recv(4096):
            received += part
    return received


def test_a_caller_with_another_key_is_not_heard(port):
    with pytest.raises(ConnectionError):
        in_background(ask(port.address, b"another key")).result()
    assert port.heard == []
    assert in_background(ask(port.address)).result() == "question"


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\n\r\n" * 9, bytes(48) + peer_port.encode("question")])
def test_a_stranger_gets_only_a_random_challenge(port, sent):
    answers = set()
    for _ in range(2):
        with dial(port) as connection:
            challenge = connection.recv(CHALLENGE_BYTES)
            connection.sendall(sent)
            with suppress(OSError):  # it has hung up already
                connection.shutdown(socket.SHUT_WR)
            answers.add(challenge + all_from(connection))
    assert [len(answer) for answer in answers] == [CHALLENGE_BYTES] * 2 and port.heard == []


def test_what_a_caller_sent_holds_no_key_and_does_not_work_again(port, monkeypatch):
    loop, sent = peer_port._loop(), []
    send_all = loop.sock_sendall
    with monkeypatch.context() as patch:
        patch.setattr(loop, "sock_sendall", lambda to, content: sent.append(content) or send_all(to, content))
        in_background(ask(port.address)).result()
    _, proof, _, question, _ = sent
    assert KEY not in b"".join(sent)
    with dial(port) as connection:
        connection.recv(CHALLENGE_BYTES)
        connection.sendall(proof + question)
        assert all_from(connection) == b""
    assert port.heard == ["question"]


def test_a_listener_at_a_dead_pods_address_is_asked_nothing_and_cannot_use_the_callers_proof(port):
    with socket.create_server((NODE, 0)) as listening, dial(port) as to_live_pod:
        asking = in_background(ask("{}:{}".format(*listening.getsockname())))
        with listening.accept()[0] as caller:
            caller.sendall(to_live_pod.recv(CHALLENGE_BYTES))
            answer = caller.recv(CHALLENGE_BYTES + PROOF_BYTES, socket.MSG_WAITALL)
            to_live_pod.sendall(answer + peer_port.encode("question"))
            assert all_from(to_live_pod) == b""
            caller.sendall(answer[CHALLENGE_BYTES:])  # the only proof that it has
            assert all_from(caller) == b""
    with pytest.raises(PermissionError):
        asking.result()
    assert port.heard == []


def test_a_damaged_message_is_not_heard(port):
    with in_background(connect(KEY, port.address)).result() as connection:
        connection.settimeout(20)
        connection.sendall(peer_port.encode("question").replace(b"q", b"Q"))
        assert all_from(connection) == b""
    assert port.heard == []


def test_silent_and_slow_strangers_hold_few_connections_and_keep_no_peer_out(port, monkeypatch):
    monkeypatch.setattr(peer_port, "MAX_CALL_S", 600)
    monkeypatch.setattr(peer_port, "MAX_UNPROVED", 20)
    with ExitStack() as stack:
        strangers = [stack.enter_context(dial(port)) for _ in range(100)]
        for slow in strangers[::2]:
            with suppress(OSError):
                slow.sendall(b"x")
        assert all(len(all_from(dropped)) <= CHALLENGE_BYTES for dropped in strangers[:80])
        assert in_background(ask(port.address)).result(20) == "question"


def test_a_burst_of_peers_past_the_limit_on_strangers_is_answered_in_full(port, monkeypatch):
    monkeypatch.setattr(peer_port, "MAX_UNPROVED", 2)
    monkeypatch.setattr(peer_port, "MIN_PROOF_S", 600)

    async def ask_together():
        return await asyncio.gather(*(ask(port.address) for _ in range(100)))

    assert in_background(ask_together()).result(60) == ["question"] * 100


def test_questions_share_a_connection_until_its_listener_might_hang_up(monkeypatch, tmp_path):
    async def count_connection(key, address):
        connected.append(address)
        return await connect(key, address)

    connected, host = [], SimpleNamespace(clock=0, unchanged=lambda slots, clock: slots == [1])
    monkeypatch.setattr(peers, "connect", count_connection)
    server, client = peers.PeerServer(NODE, KEY, "space", 1, host, str(tmp_path), [""]), peers.PeerClient(KEY)
    answers = [in_background(client.unchanged(server.source(), [slot])).result() for slot in (1, 2, 1)]
    assert (answers, len(connected)) == ([True, False, True], 1)
    monkeypatch.setattr(peers, "REUSE_S", 0)
    for connections in (1, 2):  # the first question leaves its connection past its time
        assert in_background(client.unchanged(server.source(), [1])).result()
        assert len(connected) == connections
    server.close()
