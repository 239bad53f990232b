"""Keeps the engine from running far ahead of its server.

The server turns each step's tokens and logprobs into text, in Python, and can be the slower of the two. vLLM queues
their difference without bound, and every other request's tokens would wait behind it.
"""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from cluster.protocol.heartbeat import Heartbeat

# The engine waits when the server is behind by more than both of these.
AHEAD_STEPS = 4
AHEAD_S = 0.25
MAX_WAIT_S = 1.0  # for one step: the engine takes aborts and signals only between steps
POLL_S = 0.002


class Pace:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._unread: deque[float] = deque()  # when each step's outputs were made

    def note(self, batches: Iterable[Any]) -> None:
        self._unread.extend(batch.timestamp for batch in batches if batch.outputs)

    def wait(self) -> None:
        deadline = time.monotonic() + MAX_WAIT_S
        while self._is_ahead() and time.monotonic() < deadline:
            time.sleep(POLL_S)

    def _is_ahead(self) -> bool:
        while self._unread and self._unread[0] <= self._heartbeat.read_output_at:
            self._unread.popleft()
        return len(self._unread) > AHEAD_STEPS and time.monotonic() - self._unread[0] > AHEAD_S
