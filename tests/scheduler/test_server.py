import signal

import pytest

from cluster.engine.speed import Speedometer
from cluster.index.publisher import Publisher
from cluster.pod.supervisor.cause import find_cause
from cluster.pod.tracker import RequestTracker
from cluster.protocol.hints import Hints
from cluster.protocol.pod_info import EngineLoad
from cluster.protocol.reports import EndedPrefill, Report
from tests.support.fake import NAMES, info

CORE = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] "
DEATH = f"""\
(Worker pid=8) WARNING 01-02 03:04:05 [x.py:1] ImportError: an optional library is missing
{CORE}Traceback (most recent call last):
{CORE}  File "core.py", line 1, in run
{CORE}torch.OutOfMemoryError: CUDA out of memory.
{CORE}  Tried to allocate 2 GiB.
(MainProcess pid=6) Traceback (most recent call last):
(MainProcess pid=6)   File "utils.py", line 1, in wait
(MainProcess pid=6) RuntimeError: Engine core initialization failed. See root cause above.
"""
OTHER_RANK = "(Worker_DP0 pid=9) RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:1"


@pytest.mark.parametrize(
    ("log", "exit_code", "cause"),
    [
        (DEATH, 1, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB."),
        (DEATH + OTHER_RANK, 1, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB."),
        (
            "usage: x\nmain.py serve: error: unrecognized arguments: --x\n",
            2,
            "main.py serve: error: unrecognized arguments: --x",
        ),
        (DEATH, -signal.SIGKILL, "killed by SIGKILL, as happens when memory runs out"),
    ],
)
def test_the_engines_own_error_is_found_among_its_echoes(log, exit_code, cause):
    assert find_cause(log, exit_code) == cause


def test_one_slow_step_does_not_change_the_measured_speed():
    speed, now = Speedometer(), 0
    for tokens, step_s in [(1000, 40), (1000, 0.5), (1000, 0.5), (1, 0.25), (1, 9), (1, 0.25)]:
        speed.begin_step(now := now + 100)
        speed.end_step(now + step_s, tokens, requests=1, count_work=lambda: 1000)
    assert speed.read() == (2000, 0.25)


@pytest.mark.parametrize("reports_in_time", range(3))
def test_a_hit_counts_once_although_its_answer_overtakes_the_engines_report(reports_in_time):
    tracker = RequestTracker(publisher := Publisher(None, NAMES, info("pod")))
    tracked = tracker.open(Hints("router", "ticket", predicted_tokens=64, exact=True, compute_tokens=16))
    reports = [Report([], [EndedPrefill(name, 40, 32, 0)], EngineLoad()) for name in "ab"]
    for name in "ab":
        tracker.submit(tracked, name, name, reads_cache=True)
    for report in reports[:reports_in_time]:
        tracker.apply(report)
    tracker.close(tracked)
    assert publisher.shares == {}
    for report in reports:
        tracker.apply(report)
    tracker.end(tracked)
    counters = publisher.served
    assert (counters.hbm_hit_tokens, counters.hbm_query_tokens) == (64, 80)
    assert (counters.requests, counters.exact_predictions, publisher.announced) == (1, 1, ["ticket"])
    assert tracker.gauges()["stalled_s"] == 0
