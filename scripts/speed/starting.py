"""The demo's start and a killed router's return, against the time that importing vLLM takes."""

import compileall
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import httpx

from cluster.launch.processes import free_port
from cluster.launch.ray_cluster import NO_REPORTS
from scripts.speed.common import show
from tests.support.client import wait_for
from tests.support.passing import cmdline_of
from tests.support.real import ROOT, START_S, Command

CHAT = {"model": "demo", "messages": [{"role": "user", "content": "cache prefix " * 100}], "max_tokens": 1}


def time_demo(folder):
    """Returns the seconds to its first answer, and from a router's death to the next answer and the next prediction."""
    port = free_port()
    started = time.perf_counter()
    demo = Command(folder, "demo", "--keep", "--port", port)

    def ask():
        with suppress(httpx.HTTPError):
            url = f"http://127.0.0.1:{port}/v1/chat/completions"
            return httpx.post(url, json=CHAT, timeout=START_S, trust_env=False).raise_for_status().headers

    try:
        wait_for(lambda: "Sending" in demo.output, START_S, 0.2)
        wait_for(ask, START_S, 0.2)
        start_s = time.perf_counter() - started
        used_s = {process: sum(process.cpu_times()[:2]) for process in demo.processes()}
        wait_for(lambda: "Ready:" in demo.output, START_S, 0.2)
        [router] = [process for process in demo.processes() if ":router" in cmdline_of(process)[0]]
        print(f"  {sum(used_s.values()):.0f} s of CPU: {cpu_by_part(used_s)}.")
        print(f"  The router holds {router.memory_info().rss >> 20} MiB.")
        router.kill()
        killed_at = time.perf_counter()
        wait_for(ask, START_S, 0.2)
        answer_s = time.perf_counter() - killed_at
        wait_for(lambda: int((ask() or {}).get("x-warmpod-predicted-tokens", 0)), START_S, 0.5)
        return start_s, answer_s, time.perf_counter() - killed_at
    finally:
        demo.finish(signal.SIGTERM)


def cpu_by_part(used_s):
    words = {"the command": " demo ", "pods' servers": " serve ", "engines": "VLLM::", "the router": ":router"}
    parts = dict.fromkeys([*words, "Ray and Redis"], 0)
    for process, seconds in used_s.items():
        command = " ".join(cmdline_of(process)) if process.is_running() else ""
        parts[next((part for part, word in words.items() if word in command), "Ray and Redis")] += seconds
    return ", ".join(f"{part} {seconds:.0f}" for part, seconds in parts.items())


def time_program(*command):
    started = time.perf_counter()
    run = subprocess.run(command, env=os.environ | NO_REPORTS, capture_output=True, text=True)
    assert run.returncode == 0, f"{command}: {run.stdout}{run.stderr}"
    return time.perf_counter() - started


def time_import():
    return time_program(sys.executable, "-c", "import vllm.entrypoints.cli.serve")


def compile_sources():
    """As an install does."""
    for source in (ROOT / "cluster", ROOT / "actors"):
        compileall.compile_dir(source, quiet=1)


async def start(folder):
    compile_sources()
    import_s = min(time_import(), time_import())
    names = ("The demo's first answer", "A killed router's next answer", "A killed router's next prediction")
    for name, seconds in zip(names, time_demo(folder), strict=True):
        show(f"{name}, against one import of vLLM", seconds, import_s, "s")
