"""The engine cores that a data-parallel pod runs on its further nodes, where it has no server."""

from argparse import Namespace
from itertools import count
from types import SimpleNamespace

from cluster.engine import pace
from cluster.pod import configure
from cluster.pod.spec import PodSpec
from cluster.protocol.heartbeat import HEARTBEAT_VARIABLE
from tests.scheduler.test_pool import FULL, PROMPT
from tests.support.fake import info
from tests.support.scheduler import Engine


def test_a_rank_waits_for_a_server_that_reads_nothing_only_on_the_servers_node(tmp_path, monkeypatch):
    sleeps, waits = [], []

    def answer_and_count_waits():
        sleeps.clear()
        Engine([FULL]).run(PROMPT, answer_tokens=30)
        waits.append(len(sleeps))

    clock = count(1e9, 0.6)  # long after any output; each step that waits then sleeps once
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: next(clock), sleep=sleeps.append))
    monkeypatch.setattr(pace, "MAX_WAIT_S", 1.5)
    monkeypatch.setattr(configure, "_configure_engine", lambda args, spec: None)
    monkeypatch.setenv(HEARTBEAT_VARIABLE, str(tmp_path / "pulse"))
    answer_and_count_waits()
    spec = PodSpec(info=info("a"), cluster="c", flags=[], redis_url="", secret="", pool=None, node_rank=1)
    configure.configure(Namespace(), spec)
    answer_and_count_waits()
    on_first_node, on_further_node = waits
    assert on_first_node > 20 and on_further_node == 0
