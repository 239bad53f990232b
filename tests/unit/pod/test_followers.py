"""The supervisors of a pod on two nodes, with no Ray between them. A script stands in for vLLM on each node."""

import asyncio
import json
import os
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.index.history import decode_all
from cluster.index.schema import Failure, Names
from cluster.pod.spec import PodSpec
from cluster.pod.supervisor import log_files, process
from cluster.pod.supervisor import node_agent as follower
from cluster.pod.supervisor.child import PYTHON_VARIABLE
from cluster.pod.supervisor.node_agent import Follower
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.reports import PoolSettings
from tests.support.disks import fill, small_disk
from tests.support.fake import eventually

FIRST, FURTHER = "127.0.0.1", "127.0.0.2"
STAND_IN = f"""#!{sys.executable} -S
import json, os, pathlib, signal, socket, sys, time
spec = json.loads(pathlib.Path(os.environ["WARMPOD_SPEC"]).read_text())
folder = pathlib.Path(os.environ["VLLM_RPC_BASE_PATH"])
seen = {{"spec": spec, "pid": os.getpid(), "folder": str(folder)}}
pathlib.Path(os.environ["SEEN"], str(spec["node_rank"])).write_text(json.dumps(seen))
if spec["node_rank"]:
    print("A worker starts.", flush=True)
    exec(os.environ.get("FURTHER", ""))
    (folder / "partial").write_text(str(os.getpid()))
    (folder / "partial").rename(folder / "rank-1")
    signal.pause()
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
while not (folder / "rank-1").exists():
    time.sleep(0.01)
exec(os.environ.get("FIRST", ""))
listener = socket.create_server((spec["info"]["node"], int(sys.argv[sys.argv.index("--port") + 1])))
while connection := listener.accept()[0]:
    connection.recv(9999)
    connection.sendall(b'HTTP/1.0 200 OK\\r\\nContent-Type: application/json\\r\\n\\r\\n{{"stalled_s": 0}}')
    connection.close()
"""
REFUSAL = "ValueError: Invalid prefix_match_unit=16"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1"


class TwoNodes:
    def __init__(self, folder, redis_url):
        self._folder, self._redis_url = folder, redis_url

    async def start(self, first="", further=""):
        """Each argument is Python for that node's stand-in."""
        environment = {"SEEN": str(self._folder), "FIRST": first, "FURTHER": further}
        self.link = Follower(environment, self._folder / "further")
        info = PodInfo(id="pod-1", model="m", group="pod", device="cuda", node=FIRST, nodes=(FIRST, FURTHER), url="")
        pool = PoolSettings(host_bytes=1, peer_host=FIRST)
        spec = PodSpec(info=info, cluster="c", flags=["-n", "2"], redis_url=self._redis_url, secret="s", pool=pool)
        self.pod = process.PodProcess(spec, environment, self._folder / "first", [self.link])
        await self.pod.start()

    def seen(self, node_rank):
        return json.loads((self._folder / str(node_rank)).read_text())

    def runs(self, node_rank):
        pid = self.seen(node_rank)["pid"]
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    async def end(self):
        """Returns why, once neither node has a process."""
        await until(lambda: self.pod.ended and not self.runs(0) and not self.runs(1))
        return self.pod.ended


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
async def nodes(tmp_path, monkeypatch, redis_server):
    (tmp_path / "python").write_text(STAND_IN)
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setenv(PYTHON_VARIABLE, str(tmp_path / "python"))
    monkeypatch.setattr(follower, "QUIET_S", follower.POLL_S)
    monkeypatch.setattr(process, "POLL_S", 0.01)
    nodes = TwoNodes(tmp_path, redis_server.url)
    yield nodes
    if not nodes.pod.ended:
        await nodes.pod.stop(drain_s=0)


async def test_both_nodes_meet_at_the_first_and_each_pool_listens_on_its_own(nodes):
    await nodes.start()
    first, further = nodes.seen(0)["spec"], nodes.seen(1)["spec"]
    assert first["flags"][:-1] == ["-n", "2", "--master-addr", FIRST, "--master-port"]
    assert further["flags"] == [*first["flags"], "--node-rank", "1"]
    assert (first["pool"]["peer_host"], further["pool"]["peer_host"], further["secret"]) == (FIRST, FURTHER, "")
    socket.create_server((FIRST, int(first["flags"][-1]))).close()  # as torch will
    assert f"(Node1 pid={nodes.seen(1)['pid']}) A worker starts.\n" in nodes.pod.log_path.read_text()


async def test_a_further_ranks_later_failure_to_pin_reaches_the_schedulers_folder(nodes):
    await nodes.start()
    first, further = (Path(nodes.seen(rank)["folder"], "pool0") for rank in (0, 1))
    further.mkdir()
    (further / "pin-problem").write_text("Only 0 bytes")
    await until((first / "pin-problem").exists)
    assert (first / "pin-problem").read_text() == "Only 0 bytes"


@pytest.mark.parametrize("node_rank", [0, 1])
async def test_killing_either_half_ends_both_and_names_the_node(nodes, node_rank):
    await nodes.start()
    os.kill(nodes.seen(node_rank)["pid"], signal.SIGKILL)
    ended = await nodes.end()
    assert "died: killed by SIGKILL" in ended and (FURTHER in ended) == bool(node_rank)
    assert not Path(nodes.seen(1)["folder"]).exists()


async def test_a_lost_node_ends_the_pod(nodes):
    async def gone(*arguments):
        raise ConnectionError("The actor died.")

    await nodes.start()
    nodes.link.news = gone
    assert f"died: it lost its node {FURTHER}" in await nodes.end()
    assert f"Lost the node {FURTHER}: The actor died." in nodes.pod.log_path.read_text()


async def test_a_stopped_process_on_the_further_node_ends_the_pod(nodes):
    await nodes.start()
    os.kill(nodes.seen(1)["pid"], signal.SIGSTOP)
    assert f"froze: one of its processes on {FURTHER} was stopped" in await nodes.end()


async def test_the_pod_drains_when_its_further_node_is_about_to_go(nodes):
    await nodes.start()
    nodes.link.leaving = True
    assert "was drained" in await nodes.end()


async def test_an_error_on_the_further_node_is_the_cause_and_not_its_echo(nodes):
    with pytest.raises(WarmpodError, match=rf"did not start: OSError: No weights \(its part on {FURTHER} ended\)"):
        await nodes.start(further=f"print('OSError: No weights'); sys.exit({LOST_PEER!r})")
    await nodes.end()


async def test_a_second_try_starts_both_nodes_anew_and_reads_no_file_of_the_first(nodes):
    refuse = f"if spec['fine_unit']: sys.exit({REFUSAL!r})"
    await nodes.start(first=refuse + "\nprint('Rank 1 is', (folder / 'rank-1').read_text(), flush=True)")
    assert nodes.seen(1)["spec"]["fine_unit"] is False
    log = nodes.pod.log_path.read_text()
    assert log.count("A worker starts.") == 2 and f"Rank 1 is {nodes.seen(1)['pid']}\n" in log


FLOOD = "print(('x' * 99 + chr(10)) * 3000, flush=True)"


@pytest.fixture
def small_disks(tmp_path):
    """One of 1 MiB for each node's logs."""
    folders = [tmp_path / "first", tmp_path / "further"]
    with ExitStack() as stack:
        for folder in folders:
            folder.symlink_to(stack.enter_context(small_disk()))
        yield folders


async def log_problems(redis):
    failures = decode_all(await leases.read(redis, Names("c"), "failures"), Failure)
    return sorted(each.message for each in failures.values() if "log_dir" in each.message)


async def test_with_full_disks_a_pod_serves_and_names_them_until_they_have_room(
    small_disks, nodes, redis_server, monkeypatch
):
    monkeypatch.setattr(process, "LOG_POLL_S", 0.05)
    monkeypatch.setattr(process, "LEASE_S", 2)
    redis = leases.connect(redis_server.url)
    for folder in small_disks:
        fill(folder)
    await nodes.start(first=FLOOD, further=FLOOD)

    async def are_named(count):
        return len(await log_problems(redis)) == count

    await eventually(lambda: are_named(2))
    for problem, node, folder in zip(await log_problems(redis), (FIRST, FURTHER), small_disks, strict=True):
        assert node in problem and f"{folder}: No space left on device" in problem
        (folder / "filler").unlink()
    await eventually(lambda: are_named(0))
    assert not nodes.pod.ended and "could not write this log for a while" in nodes.pod.log_path.read_text()


@pytest.mark.parametrize("node", ["first", "further"])
async def test_with_no_folder_for_logs_the_cause_is_still_found(nodes, tmp_path, node):
    (tmp_path / "first").touch()
    (tmp_path / "further").touch()
    with pytest.raises(WarmpodError, match="did not start: OSError: No weights"):
        await nodes.start(**{node: f"{FLOOD}; sys.exit('OSError: No weights')"})


async def test_a_further_nodes_lines_arrive_whole_while_both_logs_rotate(nodes, tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_FOLDER_BYTES", 32 * 1000)
    await nodes.start(further="[(print(f'{n:0200}', flush=True), time.sleep(0.01)) for n in range(50)]")
    await until(lambda: b"049\n" in nodes.pod._log.recent().data)
    lines = nodes.pod._log.recent().data.splitlines()[1:]
    assert [int(line.split()[-1]) for line in lines] == list(range(50))
    assert (tmp_path / "further/pod-1.node1.log.1").exists()
