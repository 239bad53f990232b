import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.pool import connections
from cluster.pool import guard as guard_module
from cluster.pool.guard import Guard, StoreFault


@pytest.fixture
def hang():
    released = threading.Event()
    yield lambda: released.wait(30)
    released.set()


def answer_slowly():
    time.sleep(0.04)
    return True


def test_a_burst_on_a_healthy_store_all_succeeds():
    guard, deadline = Guard(2), time.monotonic() + 0.5
    with ThreadPoolExecutor(64) as threads:
        assert all(threads.map(lambda _: guard.call(deadline, answer_slowly), range(64)))


def test_time_in_the_callers_own_queue_is_not_held_against_the_store():
    guard = Guard(1)
    assert guard.call(time.monotonic() - 1, answer_slowly)
    with pytest.raises(StoreFault):
        guard.call(time.monotonic() - 60, answer_slowly)
    assert not guard.paused


def test_a_hung_store_fails_a_whole_burst_and_is_then_left_alone(hang):
    guard, begun = Guard(2), []

    def ask(_):
        with pytest.raises(StoreFault):
            guard.call(time.monotonic() + 0.1, lambda: begun.append(1) or hang())

    with ThreadPoolExecutor(64) as threads:
        list(threads.map(ask, range(64)))
    assert len(begun) == 2
    with pytest.raises(StoreFault):
        guard.start(answer_slowly)


def test_threads_held_by_calls_that_nobody_awaits_trip_the_breaker(hang):
    guard = Guard(1)
    guard.start(hang)
    with pytest.raises(StoreFault):
        guard.call(time.monotonic() + 0.1, answer_slowly)
    assert guard.paused


def test_a_queue_that_is_too_long_is_dropped_without_blaming_the_store(monkeypatch):
    monkeypatch.setattr(guard_module, "MAX_QUEUE_S", 0.1)
    guard = Guard(1)
    futures = [guard.start(answer_slowly) for _ in range(20)]
    with pytest.raises(StoreFault):
        guard.finish(futures[-1], time.monotonic())
    assert futures[-1].cancelled() and not guard.paused


def test_the_store_is_tried_again_after_the_pause(monkeypatch):
    monkeypatch.setattr(connections, "PAUSE_S", 0.05)
    guard = Guard(1)
    with pytest.raises(StoreFault):
        guard.call(time.monotonic() + 1, open, "/")
    time.sleep(0.1)
    assert guard.call(time.monotonic() + 1, answer_slowly)
