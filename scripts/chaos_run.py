"""Seeded traffic on a fleet of two hosts in namespaces, while its parts are killed, frozen and cut off, one at a time.

First come the heavy loads of `chaos_loads`, with no fault. Then every answer is compared with a cold run. It exits
with 1 after a load that harms others, a wrong answer, a hang, a failure that the fault does not excuse, a fault that
status does not name, an endpoint that stays closed, or predictions that are not exact within 10 s of a recovery.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import httpx
import psutil

from cluster.cli.tiny_model import write_tiny_model
from cluster.index.schema import LEASE_S
from cluster.launch.processes import find_marked
from cluster.launch.ray_cluster import NO_REPORTS
from scripts.chaos_endpoint import hold_silent_connections, kill_haproxy
from scripts.chaos_index import ADDRESS_PORT, managed_index, url_of
from scripts.chaos_loads import run_loads
from tests.support.client import compared_tokens, wait_for
from tests.support.fleet import fleet_on_hosts
from tests.support.hosts import HEAD, WORKER
from tests.support.prompts import tokens
from tests.support.real import START_S

CLIENTS = 6
PROMPTS = 30
HANG_S = 120
EXACT_WITHIN_S = 10
FAULTS = [
    *("kill pod", "kill engine", "kill router", "kill index", "kill store", "cut host"),
    *("freeze pod", "freeze engine", "freeze router", "freeze index", "freeze store"),
    *("kill router", "kill index", "cut host", "freeze pod", "freeze pod", "freeze router", "freeze index"),
    *("freeze engine", "kill store"),
    *("kill haproxy", "silent connections", "demote index", "fill index", "move index"),
]
WORDS = {"pod": "PodMiddleware", "engine": "VLLM::EngineCore", "router": ":router"}


class Traffic:
    def __init__(self, cluster, rng):
        shared = [tokens(rng.randint(100, 600), rng.random()) for _ in range(5)]
        prompts = [rng.choice(shared) + tokens(rng.randint(1, 200), rng.random()) for _ in range(PROMPTS)]
        self.cases = [(prompt, compared_tokens(cluster.cold(prompt))) for prompt in prompts]
        self.cluster = cluster
        self.outcomes = Counter()
        self.faults = []  # each fault with its start and its end
        self.pauses = [threading.Lock() for _ in range(CLIENTS)]
        self.ended = threading.Event()

    def run(self, client, seed):
        rng = random.Random(seed)
        while not self.ended.wait(0.02):
            with self.pauses[client]:
                sent_at = time.monotonic()
                body = {"stream": rng.random() < 0.7, "n": rng.choice([1] * 5 + [2])}
                outcome = self._ask(*rng.choice(self.cases), body | {"max_tokens": rng.choice([3, 4, 8, 24])})
                met = [name for name, start, end in self.faults if sent_at <= end() and start <= time.monotonic()]
                if outcome == "broken stream" and body["n"] > 1 and met:
                    outcome = "excused: a broken stream that cannot be resumed"
                elif outcome.startswith("lost") and "kill router" in met:
                    outcome = "excused: inside a killed router"
                elif outcome == "lost: no answer" and "kill haproxy" in met:
                    outcome = "excused: HAProxy was dead"
                elif outcome != "right":
                    print(f"  {outcome}: {body}, during {met}")
                self.outcomes[outcome] += 1

    def _ask(self, prompt, expected, body):
        body |= {
            "prompt": prompt,
            "top_k": 1,  # greedy, but for two choices too
            "ignore_eos": True,
            "logprobs": 0,
            "return_tokens_as_token_ids": True,
        }
        try:
            reply = self.cluster.http.post("/v1/completions", json=body, timeout=HANG_S)
        except httpx.HTTPError as error:
            return "hang" if isinstance(error, httpx.TimeoutException) else "lost: no answer"
        if not reply.is_success:
            is_proxys = not reply.text.startswith("{") or "No router is ready" in reply.text
            kind = "lost" if is_proxys and reply.status_code != 404 else "refused"
            return f"{kind}: status {reply.status_code} {reply.text[:120]!r}"
        lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
        chunks = list(map(json.loads, lines if body["stream"] else [reply.text]))
        for index in range(body["n"]):
            parts = (choice for chunk in chunks for choice in chunk.get("choices", ()) if choice["index"] == index)
            answer = [token for choice in parts for token in (choice["logprobs"] or {}).get("tokens", ())]
            if answer[: len(expected)] != expected[: len(answer)]:
                return "wrong answer"
            if len(answer) != body["max_tokens"]:
                return "broken stream" if "error" in chunks[-1] else "wrong length"
        return "right"

    def seconds_until_exact(self):
        """With the other traffic held back, since a prediction is exact only on a settled cluster."""
        started = time.monotonic()
        exact = 0
        with ExitStack() as paused:
            for pause in self.pauses:
                paused.enter_context(pause)
            for prompt, _ in cycle(self.cases):
                answer = self.cluster.complete(prompt)
                exact = (exact + 1) * (answer.predicted == answer.cached)
                if exact == 4 or time.monotonic() - started > 3 * EXACT_WITHIN_S:
                    break
        return time.monotonic() - started


def processes_of(hosts, part):
    if part in WORDS:
        found = hosts.processes(HEAD) + hosts.processes(WORKER)
    else:
        found = hosts.index.processes() if part == "index" else find_marked("WARMPOD_TEST_STORE", str(hosts.folder))
    named = []
    for process in found:
        with suppress(psutil.Error):
            is_redis = process.name() == "redis-server"  # its supervisor has that word on its command line too
            is_wanted = WORDS[part] in " ".join(process.cmdline()) if part in WORDS else is_redis
            if is_wanted:
                named.append(process)
    return named


def strike(hosts, cluster, fault, rng):
    """Returns what went wrong, once the fault is over if it ends by itself."""
    checked = {
        "kill haproxy": partial(kill_haproxy, hosts),
        "silent connections": hold_silent_connections,
        "demote index": hosts.index.demote,
        "fill index": hosts.index.fill,
        "move index": hosts.index.move,
    }
    if fault in checked:
        return [f"{fault}: {wrong}" for wrong in checked[fault](cluster)]
    kill_freeze_or_cut(hosts, fault, rng)
    return []


def kill_freeze_or_cut(hosts, fault, rng):
    action, part = fault.split()
    if action == "cut":
        hosts.run("ip", "link", "set", "link11", "down")
        time.sleep(rng.uniform(9, 14))
        return hosts.run("ip", "link", "set", "link11", "up")
    victim = rng.choice(processes_of(hosts, part))
    if action == "kill":
        victim.kill()
        return time.sleep(LEASE_S + 1 if part == "router" else 5)  # until the status can know
    victim.suspend()
    time.sleep(rng.uniform(3, 8.5))
    with suppress(psutil.NoSuchProcess):
        victim.resume()


def has_recovered(cluster):
    with suppress(httpx.HTTPError):
        status = cluster.status()
        return status["state"] == "ready" and not status["problems"] and len(status["routers"]) == 2


def await_recovery(cluster, fault):
    try:
        wait_for(lambda: has_recovered(cluster), START_S, 0.5)
    except AssertionError:
        status = cluster.status()
        sys.exit(f"No recovery from {fault}: {status['state']}, {len(status['routers'])} routers, {status['problems']}")


def main(seed, requests, faults, only, loads):
    rng = random.Random(seed)
    slowest_s = 0
    chosen = [name.replace("-", " ") for name in only] if only else FAULTS
    faults = len(chosen) if faults is None else faults
    os.environ |= NO_REPORTS
    with tempfile.TemporaryDirectory(prefix="chaos-") as name:
        write_tiny_model("gdn", model := Path(name, "model"))
        with (
            fleet_on_hosts(Path(name), str(model), resume_streams=True, redis=url_of(ADDRESS_PORT)) as hosts,
            managed_index(Path(name)) as hosts.index,
            ThreadPoolExecutor(CLIENTS) as threads,
        ):
            hosts.ray_up()
            cluster = hosts.client(HEAD)
            harms = run_loads(cluster, processes_of(hosts, "router")) if loads else []
            harms = [f"Under load: {harm}" for harm in harms]
            traffic = Traffic(cluster, rng)
            clients = [threads.submit(traffic.run, client, rng.random()) for client in range(CLIENTS)]
            try:
                for number, fault in enumerate(islice(cycle(rng.sample(chosen, len(chosen))), faults), 1):
                    time.sleep(rng.uniform(1, 3))
                    over = [float("inf")]
                    traffic.faults.append((fault, started := time.monotonic(), lambda over=over: over[0]))
                    harms += strike(hosts, cluster, fault, rng)
                    over[0] = time.monotonic()
                    await_recovery(cluster, fault)
                    recovery_s = time.monotonic() - started
                    exact_s = traffic.seconds_until_exact()
                    slowest_s = max(slowest_s, exact_s)
                    print(
                        f"{number:3} {fault:<18} recovered after {recovery_s:3.0f} s, exact {exact_s:4.1f} s later;",
                        end=" ",
                    )
                    print(f"{traffic.outcomes.total()} requests so far")
                wait_for(lambda: traffic.outcomes.total() >= requests, requests, 1)
            finally:
                traffic.ended.set()
            for client in clients:
                client.result()
    print(*(f"{count:6} {outcome}" for outcome, count in traffic.outcomes.most_common()), sep="\n")
    for harm in harms:
        print(harm)
    excused = all(each.startswith(("right", "excused")) for each in traffic.outcomes)
    return bool(harms) or slowest_s > EXACT_WITHIN_S or not excused


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=2000, help="the least")
    parser.add_argument("--faults", type=int, help="how many; by default, each of the list once")
    names = sorted({fault.replace(" ", "-") for fault in FAULTS})
    parser.add_argument("--only", nargs="+", choices=names, metavar="FAULT", help=f"any of {', '.join(names)}")
    parser.add_argument("--loads", action=argparse.BooleanOptionalAction, default=True, help="the heavy ones")
    sys.exit(main(**vars(parser.parse_args())))
