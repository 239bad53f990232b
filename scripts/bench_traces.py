"""warmpod against the best baselines on one half of a trace, simulated as a closed loop of agents on 8 pods.

    python -m scripts.bench_traces TRACE capacity [--policy NAME ...] [--sessions GUESS]
    python -m scripts.bench_traces TRACE load --sessions N ... [--policy NAME ...] [--link-gbit-per-s N ...]
    python -m scripts.bench_traces TRACE burst --sessions N [--policy NAME ...]

`capacity` finds the most sessions with a P90 TTFT under 5 s. `burst` doubles the agents for five minutes.
"""

import argparse
import gc
import time
from pathlib import Path

from cluster.errors import WarmpodError
from cluster.sim.agents import JOINING_S, start_agents
from cluster.sim.policies import NAMED
from cluster.sim.replay import check_fit
from cluster.sim.results import summarize
from cluster.sim.setup import Setup
from cluster.sim.study import Study
from cluster.sim.traces import read_trace

POLICIES = ["warmpod", "warmpod+disk", "ceiling"]
POLICIES += [f"{rule}+{tier}" for tier in ("host", "disk") for rule in ("session", "text-tree", "hybrid-index")]
SEARCH_STEP = 1.2
BURST_AT_S = JOINING_S + 600
BURST_S = 300
RECOVERY_S = 360
WINDOW_S = 600


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("--half", choices=["tuning", "report"], default="report")
    parser.add_argument("--policy", nargs="+", choices=NAMED, default=POLICIES, metavar="NAME")
    parser.add_argument("--sessions", type=int, nargs="+", default=[300])
    parser.add_argument("--link-gbit-per-s", type=float, nargs="+", default=[Setup.link_gbit_per_s])
    return parser.parse_args()


def read_half(path, second):
    """Of a trace with a clock, the earlier or later requests. Of any other, every second conversation."""
    trace = read_trace(path)
    if trace.timed:
        [requests] = trace.sessions
        middle = len(requests) // 2
        trace.sessions = [requests[middle:] if second else requests[:middle]]
    else:
        trace.sessions = trace.sessions[second::2]
    if not any(trace.sessions):
        raise WarmpodError(f"{path} is too short to be halved")
    return trace


def describe(result):
    waits = f"TTFT mean {result.ttft_mean_s:.1f} s, P90 {result.ttft_p90_s:.1f} s, longest {result.ttft_max_s:.0f} s"
    return f"{result.turns_per_s:.2f} turns/s, hit rate {result.hit_rate:.1%}, {waits}"


def capacity(study, policy, sessions):
    found = study.capacity(policy, sessions, SEARCH_STEP)
    return f"capacity {found}: {describe(study.measure(policy, found))}" if found else "carries no load"


def load(study, policy, sessions):
    return f"{sessions} sessions: {describe(study.measure(policy, sessions))}"


def burst(study, policy, sessions):
    """The same ten minutes are measured without the burst and after it."""
    measured_from_s = BURST_AT_S + BURST_S + RECOVERY_S
    end_s = measured_from_s + WINDOW_S
    hit_rates = []
    for extra_agents in (0, sessions):
        agents = start_agents(policy, study.trace, study.setup, sessions)
        agents.run_until(BURST_AT_S)
        for number in range(extra_agents):
            agents.join(BURST_AT_S + number * 0.1, leaves_s=BURST_AT_S + BURST_S)
        agents.run_until(end_s)
        hit_rates.append(
            summarize(policy.name, agents.turns, agents.router.fleet.gaps, measured_from_s, end_s).hit_rate
        )
    longest_s = max(turn.ttft_s(end_s) for turn in agents.turns)
    hits = f"hit rate {hit_rates[0]:.1%}, after a burst {hit_rates[1]:.1%}"
    return f"{sessions} sessions: {hits}, longest wait {longest_s:.0f} s"


MEASURES = {"capacity": capacity, "load": load, "burst": burst}


def main():
    args = parse_arguments()
    trace = read_half(args.trace, args.half == "report")
    check_fit([request for session in trace.sessions for request in session], Setup(), trace.unit_tokens)
    gc.freeze()
    for link in args.link_gbit_per_s:
        print(f"Simulated, with links of {link:g} Gbit/s:", flush=True)
        study = Study(trace, Setup(link_gbit_per_s=link), closed_loop=True)
        for sessions in args.sessions:
            for name in args.policy:
                started_s = time.process_time()
                line = MEASURES[args.measure](study, NAMED[name], sessions)
                print(f"  {name:18} {line} ({time.process_time() - started_s:.0f} s of CPU)", flush=True)


if __name__ == "__main__":
    try:
        main()
    except WarmpodError as error:
        raise SystemExit(str(error)) from error
