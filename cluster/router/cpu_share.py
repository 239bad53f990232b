"""How much of a core this router has used lately. One interpreter can use no more than about one."""

import time
from collections import deque

WINDOW_S = 10


class CpuShare:
    def __init__(self) -> None:
        self.share = 0.0
        self._samples: deque[tuple[float, float]] = deque()  # the time, and the process's CPU time

    def sample(self, is_loading: bool) -> None:
        """Loading a tokenizer takes a whole core too, but more routers would not help with it."""
        now = time.monotonic()
        used_s = time.process_time()
        if is_loading:
            self._samples.clear()
        self._samples.append((now, used_s))
        while now - self._samples[0][0] > WINDOW_S:
            self._samples.popleft()
        self.share = round(min((used_s - self._samples[0][1]) / WINDOW_S, 1), 2)
