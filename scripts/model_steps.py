"""Stand-ins for a model's steps, and how much copies on another thread slow them."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import torch

Work = Callable[[], object]

STEP_WINDOW_S = 0.1
GRAPH_WIDTH = 8192  # with these layers, a step reads 12 GiB of weights
GRAPH_LAYERS = 96
GRAPH_REQUESTS = 32
INPUT_LENGTHS = (32, 32, 64, 256, 1024, 32768)  # such as tokens, positions and block tables


def eager_step(device: torch.device) -> Work:
    """The worst case: kernels so short that the step is all Python, and needs the GIL all the time."""
    weights = torch.randn(256, 256, device=device)
    state = torch.randn(8, 256, device=device)

    def step() -> None:
        hidden = state
        for _ in range(16):
            hidden = torch.tanh(hidden @ weights)
        hidden.sum().item()

    return step


class GraphStep:
    """A decode step as vLLM runs it on a GPU: it uploads its inputs, replays a graph and reads a result back."""

    def __init__(self, device: torch.device) -> None:
        self._weights = torch.randn(8, GRAPH_WIDTH, GRAPH_WIDTH, dtype=torch.bfloat16, device=device) / 100
        self._state = torch.randn(GRAPH_REQUESTS, GRAPH_WIDTH, dtype=torch.bfloat16, device=device)
        self._on_host = [torch.zeros(length, dtype=torch.int32, pin_memory=True) for length in INPUT_LENGTHS]
        self._on_device = [each.to(device) for each in self._on_host]
        self._forward()  # a capture cannot load kernels
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._result = self._forward()

    def _forward(self) -> torch.Tensor:
        hidden = self._state
        for layer in range(GRAPH_LAYERS):
            hidden = torch.tanh(hidden @ self._weights[layer % len(self._weights)])
        return hidden.sum()

    def __call__(self) -> None:
        for target, source in zip(self._on_device, self._on_host, strict=True):
            target.copy_(source, non_blocking=True)
        self._graph.replay()
        self._result.item()


@contextmanager
def repeating(work: Work, cores: list[int]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        os.sched_setaffinity(0, cores)
        while not stop.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def waited_for_a_core_s() -> float:
    with suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0


def slowdown(step: Work, work: Work, rounds: int) -> float:
    """How much longer a step takes while `work` never rests.

    The steps have a core that `work` does not use, so their waits for it are other programs' doing, and are left out.
    """
    own_core, *other_cores = cores = sorted(os.sched_getaffinity(0))

    def clock() -> float:
        return time.perf_counter() - (waited_for_a_core_s() if other_cores else 0)

    def step_s() -> float:
        started = clock()
        window_started = time.perf_counter()
        steps = 0
        while time.perf_counter() - window_started < STEP_WINDOW_S:
            step()
            steps += 1
        return (clock() - started) / steps

    ratios = []
    os.sched_setaffinity(0, [own_core])
    for _ in range(rounds):
        alone_s = step_s()
        with repeating(work, other_cores or cores):
            ratios.append(step_s() / alone_s)
    os.sched_setaffinity(0, cores)
    return round(median(ratios) - 1, 3)
