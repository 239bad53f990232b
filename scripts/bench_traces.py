"""warmpod, as a fleet gets it by default, against the best baselines on one half of a trace, simulated.

    python -m scripts.bench_traces TRACE [--load SHARE ...] [--link-gbit-per-s N] [--capacity]

A load is a share of the highest rate that any baseline without a store carries. Heavy load is 1, and light load 0.5.
"""

import argparse
from pathlib import Path

from cluster.errors import WarmpodError
from cluster.sim.policies import BASELINES, NAMED
from cluster.sim.replay import check_fit
from cluster.sim.setup import Setup
from cluster.sim.study import PRECISION, Study
from cluster.sim.traces import read_trace

FIRST_RATE = 4  # times the trace's usual one: where the search for a capacity starts
LIKELY_BEST = ("session", "text-tree")  # trying these first spares searches, and changes no result


def positive(text):
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--half", choices=["tuning", "report"], default="report")
    parser.add_argument("--load", type=positive, nargs="+", default=[1, 0.5])
    parser.add_argument("--rate", type=positive, help="the requests a second of load 1, in place of a search")
    parser.add_argument("--link-gbit-per-s", type=positive, default=Setup.link_gbit_per_s)
    parser.add_argument("--device-alone", action="store_true", help="give the baselines no host memory")
    parser.add_argument("--capacity", action="store_true", help="also find warmpod's own highest rate")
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


def best_capacity(study, baselines):
    best = 0
    for policy in baselines:
        if not best:
            best = study.capacity(policy, FIRST_RATE * study.usual_rate)
        elif study.carries(policy, best) and study.carries(policy, best * PRECISION):
            best = study.capacity(policy, best * PRECISION)
    if not best:
        raise WarmpodError("No baseline carries this trace at any rate")
    return best


def compare(study, baselines, others, rate):
    """Only baselines that carry the rate compete, unless none does."""
    carrying = [policy for policy in baselines if study.carries(policy, rate)]
    results = [study.measure(policy, rate) for policy in carrying or baselines]
    best = min(results, key=lambda result: result.ttft_mean_s)
    ceiling = study.measure(NAMED["ceiling"], rate)
    show(best)
    show(ceiling)
    gap_s = best.ttft_mean_s - ceiling.ttft_mean_s
    for name in others:
        result = study.measure(NAMED[name], rate)
        closed_s = best.ttft_mean_s - result.ttft_mean_s
        show(result, f", {closed_s / gap_s:.0%} of the gap closed" if gap_s > 0 else "")


def show(result, more=""):
    times = f"mean TTFT {result.ttft_mean_s:.3f} s, P90 {result.ttft_p90_s:.3f} s"
    print(f"  {result.policy:22} hit rate {result.hit_rate:.1%}, {times}{more}", flush=True)


def main():
    args = parse_arguments()
    trace = read_half(args.trace, args.half == "report")
    study = Study(trace, Setup(link_gbit_per_s=args.link_gbit_per_s))
    check_fit([request for session in trace.sessions for request in session], study.setup, trace.unit_tokens)
    rules = dict.fromkeys([*LIKELY_BEST, *BASELINES])
    if args.device_alone:
        baselines = [NAMED[rule] for rule in rules]
        others = ["warmpod", "warmpod-device"]
    else:
        baselines = [NAMED[f"{rule}+host"] for rule in rules]
        others = ["warmpod", "hybrid-index+store", "warmpod-no-placement"]
    heavy_rate = args.rate or best_capacity(study, baselines)
    for load in args.load:
        print(f"Simulated at load {load:g}, {load * heavy_rate:.2f} requests/s:", flush=True)
        compare(study, baselines, others, load * heavy_rate)
    if args.capacity:
        capacity = study.capacity(NAMED["warmpod"], heavy_rate)
        print(f"warmpod's capacity: {capacity:.2f} requests/s, {capacity / heavy_rate:.2f}x load 1")


if __name__ == "__main__":
    try:
        main()
    except WarmpodError as error:
        raise SystemExit(str(error)) from error
