"""An engine's speed, from the times of its steps."""

import time
from collections import deque
from collections.abc import Callable
from statistics import median

PREFILL_STEP_TOKENS = 128  # a smaller step mostly measures overhead
DECODE_STEP_TOKENS = 8  # for each request, speculation included
# Medians, since a step that compiles a kernel takes a thousand times as long as the others.
MIN_SAMPLES = 3
MAX_SAMPLES = 31
RESTORES_KEPT_S = 60  # a tier that routers avoid for being slow is measured again after this


class RecentSpeed:
    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._added_at = 0.0

    def add(self, tokens_per_s: float) -> None:
        self._samples.append(tokens_per_s)
        self._added_at = time.monotonic()

    def read(self) -> float | None:
        if time.monotonic() - self._added_at > RESTORES_KEPT_S:
            self._samples.clear()
        return _typical(self._samples)


class Speedometer:
    def __init__(self) -> None:
        self._starts: deque[float] = deque(maxlen=16)
        self._ended_at = 0.0
        self._prefill_tokens_per_s: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._decode_step_s: deque[float] = deque(maxlen=MAX_SAMPLES)

    def begin_step(self, now: float) -> None:
        self._starts.append(now)

    def end_step(self, now: float, tokens: int, requests: int, count_work: Callable[[], float]) -> bool:
        """Says whether the step computed prompt tokens. `count_work` gives them as tokens at a prompt's start."""
        # With two steps in flight, this one had the device only once the one before had ended.
        step_s = now - max(self._starts.popleft() if self._starts else now, self._ended_at)
        self._ended_at = now
        prefilled = tokens > DECODE_STEP_TOKENS * requests
        if requests and not prefilled:
            self._decode_step_s.append(step_s)
        elif tokens >= PREFILL_STEP_TOKENS and step_s > 0:
            self._prefill_tokens_per_s.append(count_work() / step_s)
        return prefilled

    def read(self) -> tuple[float | None, float | None]:
        """Prefill tokens a second, and seconds a decode step."""
        return _typical(self._prefill_tokens_per_s), _typical(self._decode_step_s)


def _typical(samples: deque[float]) -> float | None:
    return median(samples) if len(samples) >= MIN_SAMPLES else None
