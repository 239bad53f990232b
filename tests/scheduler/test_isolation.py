"""The parts of a pod that keep one request from harming the others."""

import asyncio
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import uvicorn
import uvloop

from cluster.engine import pace
from cluster.pod.flow import Flow
from cluster.pod.supervisor.activity import Activity
from cluster.protocol import accepting
from cluster.protocol.heartbeat import Heartbeat, open_heartbeat
from tests.support.fake import eventually, running

SERVERS = {
    "holding the interpreter": "sum(range(1 << 60))",
    "with a thread that holds it": "import threading; threading.Thread(target=sum, args=[range(1 << 60)]).start()",
    "stuck": "import threading; threading.Event().wait()",
}


@pytest.mark.parametrize("doing", SERVERS)
async def test_the_actor_tells_a_busy_server_from_a_frozen_one_and_keeps_its_lease(doing):
    server = subprocess.Popen([sys.executable, "-c", SERVERS[doing]])
    heartbeat, renewed = Heartbeat(), asyncio.Event()
    activity = Activity(server.pid, heartbeat)

    async def renew():
        renewed.set()

    try:
        async with running(activity.run(renew)):
            if doing != "stuck":
                await asyncio.sleep(2)  # past the work of its start
                await eventually(lambda: activity.state == "busy")
                renewed.clear()
                await eventually(renewed.is_set)
                server.send_signal(signal.SIGSTOP)
            await eventually(lambda: activity.state == "frozen")
            heartbeat.turned_at = time.monotonic() + 60
            assert activity.state == "serving"
    finally:
        server.kill()
        server.wait()


def test_the_engine_waits_for_a_server_that_is_both_steps_and_time_behind(tmp_path, monkeypatch):
    servers, engines, waits = open_heartbeat(tmp_path / "pulse"), pace.Pace(open_heartbeat(tmp_path / "pulse")), []

    def read_one_more(seconds):
        waits.append(seconds)
        servers.read_output_at += 1

    def waits_after(*times):
        waits.clear()
        engines.note(SimpleNamespace(timestamp=each, outputs=["token"]) for each in times)
        engines.wait()
        return len(waits)

    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: 100, sleep=read_one_more))
    assert [waits_after(1, 2, 3, 4), waits_after(5, 6, 7)] == [0, 3]
    servers.read_output_at = 7
    assert waits_after(*[99.9] * 50) == 0


class FakeEngine:
    def __init__(self):
        self.sent, self.unfinished, self.rank = [], {}, 0
        self.engine_core = SimpleNamespace(add_request_async=self._add, get_output_async=self._get)
        self.output_processor = SimpleNamespace(request_states=self.unfinished)

    async def _add(self, request):
        self.sent.append(request.request_id)

    async def _get(self):
        return SimpleNamespace(timestamp=7.0, engine_index=self.rank)

    def request(self, name, max_tokens=100):
        self.unfinished[name] = None
        return SimpleNamespace(request_id=name, sampling_params=SimpleNamespace(max_tokens=max_tokens))


async def test_other_tasks_run_between_outputs_however_many_are_queued():
    engine, heartbeat, ran = FakeEngine(), Heartbeat(), []
    Flow(engine, 4, heartbeat)
    asyncio.get_running_loop().call_soon(ran.append, "other")
    await engine.engine_core.get_output_async()
    assert (ran, heartbeat.read_output_at) == (["other"], 7.0)


@pytest.mark.parametrize(("rank", "read_output_at"), [(1, 7.0), (2, 0.0)])
async def test_only_ranks_on_the_servers_node_share_its_clock(rank, read_output_at):
    engine, heartbeat = FakeEngine(), Heartbeat()
    engine.rank = rank
    Flow(engine, 4, heartbeat, local_ranks=2)
    await engine.engine_core.get_output_async()
    assert heartbeat.read_output_at == read_output_at


@pytest.mark.parametrize(("max_tokens", "most"), [(100, 3), (1, 8)])
async def test_a_request_gets_a_share_of_the_slots_and_its_other_sequences_follow(max_tokens, most):
    flow = Flow(engine := FakeEngine(), 4, Heartbeat())
    for number in range(20):
        await flow.add("heavy", engine.request(number, max_tokens))
    await flow.add("plain", engine.request("plain"))
    assert engine.sent == [*range(most), "plain"]
    for ended_or_aborted in (0, 1, most):
        del engine.unfinished[ended_or_aborted]
    await engine.engine_core.get_output_async()
    assert engine.sent[most:] == ["plain", most + 1, most + 2]


@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_burst_is_accepted_in_a_few_turns_of_the_loop(in_bulk, monkeypatch):
    monkeypatch.setattr(uvicorn.Server, "startup", uvicorn.Server.startup)  # to undo the change
    if in_bulk:
        accepting.accept_in_bulk.__wrapped__()

    async def turns_to_accept(connections):
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(lambda scope, receive, send: None, lifespan="off", log_level="critical"))
        serving = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        clients, turns = [socket.create_connection(listener.getsockname()) for _ in range(connections)], 0
        while len(server.server_state.connections) < connections:
            turns += 1
            await asyncio.sleep(0)
        server.should_exit = True
        await serving
        assert listener.fileno() == -1
        for client in clients:
            client.close()
        return turns

    turns = uvloop.run(turns_to_accept(400))
    assert turns < 20 if in_bulk else turns >= 400
