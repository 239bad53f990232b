"""warmpod against the best baseline on a trace, simulated.

    python -m scripts.bench_traces TRACE [--half tuning|report]

Heavy load is the capacity of the column's best baseline, and light load is half of that.
"""

import argparse
from functools import cache
from pathlib import Path

from cluster.sim.policies import POLICIES
from cluster.sim.setup import Setup
from cluster.sim.study import PRECISION, Study
from cluster.sim.traces import read_trace

NAMED = {policy.name: policy for policy in POLICIES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--half", choices=["tuning", "report"], default="report")
    args = parser.parse_args()
    trace, second = read_trace(args.trace), args.half == "report"
    middle = len(trace.sessions[0]) // 2
    halves = [[trace.sessions[0][middle:] if second else trace.sessions[0][:middle]]] if trace.timed else []
    trace.sessions = halves[0] if halves else trace.sessions[second::2]
    study = Study(trace, Setup())
    mean_s = cache(lambda name, rate: study.measure(NAMED[name], rate).ttft_mean_s)
    carries = cache(lambda name, rate: study.carries(NAMED[name], rate))

    def best_capacity(names, guess):
        best = study.capacity(NAMED[names[0]], guess)
        for name in names[1:]:
            best = study.capacity(NAMED[name], best * PRECISION) if carries(name, best * PRECISION) else best
        return best

    def best_mean(names, rate):
        return min((mean_s(name, rate), name) for name in names if name == names[0] or carries(name, rate))

    alone, with_host = (
        [policy.name for policy in reversed(POLICIES) if policy.memory == memory and not policy.placing]
        for memory in ("device", "host")
    )
    device_rate = best_capacity(alone, 2 * study.usual_rate)
    host_rate = best_capacity(with_host, device_rate * 1.5)
    for load, share in (("light", 0.5), ("heavy", 1)):
        rate = share * host_rate
        (theirs, name), ours, ceiling = best_mean(with_host, rate), mean_s("warmpod", rate), mean_s("ceiling", rate)
        print(f"Equal memory, {load} ({rate:.1f}/s): {name} {theirs:.3f} s, warmpod {ours:.3f} s,", end=" ")
        print(f"ceiling {ceiling:.3f} s: {(theirs - ours) / (theirs - ceiling):.0%} of the gap", flush=True)
    for load, share in (("light", 0.5), ("heavy", 1)):
        theirs, name = best_mean(alone, rate := share * device_rate)
        ours, no_tiers, ceiling = (mean_s(each, rate) / theirs for each in ("warmpod", "warmpod-device", "ceiling"))
        print(f"Device alone, {load} ({rate:.1f}/s): {name} {theirs:.3f} s; warmpod {ours:.2f}x,", end=" ")
        print(f"with no tiers {no_tiers:.2f}x, ceiling {ceiling:.2f}x", flush=True)
    ours = study.capacity(NAMED["warmpod"], host_rate)
    print(f"Capacity: {ours:.1f}/s, {ours / device_rate:.2f}x device alone, {ours / host_rate:.2f}x at equal memory")


if __name__ == "__main__":
    main()
