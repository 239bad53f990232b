"""Each feature's time through each interface, against a baseline: python -m scripts.bench_features [--json]

It exits with 1 if a feature's time grows more than 12x for 10x the input.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import uvloop

from cluster.cli.tiny_model import write_tiny_model
from cluster.launch.ray_cluster import LOOPBACK_ONLY, NO_REPORTS
from scripts.features import answers, commands, prompts
from scripts.features.rows import MAX_GROWTH, tables, too_steep
from scripts.speed.common import TOKENIZER
from scripts.speed.served import running_bench
from scripts.speed.starting import compile_sources

ROUTE_PARTS = {
    "prompts": prompts.prompts,
    "images": prompts.images,
    "pooling": prompts.pooling,
    "answers": answers.answers,
    "engine": answers.engine,
}
PARTS = (*ROUTE_PARTS, "cluster-commands", "other-commands")


async def on_a_cluster(parts, folder, seed):
    write_tiny_model("gdn", folder / "model", TOKENIZER, context_tokens=prompts.CONTEXT_TOKENS)
    rows = []
    started = time.perf_counter()
    async with running_bench(folder, ["--max-model-len", "16384"]) as bench:
        start_s = time.perf_counter() - started
        for name, part in ROUTE_PARTS.items():
            if name in parts:
                print(f"Timing {name}")
                rows += await part(bench, folder, seed)
        if "cluster-commands" not in parts:
            return rows
        print("Timing cluster-commands")
        rows += commands.run(commands.ON_A_CLUSTER, folder, seed, bench.cluster)
    return [*rows, commands.serve_row(start_s)]


def measure(parts, seed):
    os.environ |= NO_REPORTS | LOOPBACK_ONLY
    compile_sources()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        if parts - {"other-commands"}:
            print("Starting a cluster")
            rows += uvloop.run(on_a_cluster(parts, Path(name), seed))
        if "cluster-commands" in parts:
            rows += commands.run_with_external_pods(Path(name), seed)
        if "other-commands" in parts:
            print("Timing other-commands")
            rows += commands.run(commands.ALONE, Path(name), seed)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--json", action="store_true", help="print a list of rows in place of the tables")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs")
    options = parser.parse_args()
    with redirect_stdout(sys.stderr):  # vLLM logs to standard output
        rows = measure(set(options.only), options.seed)
    print(json.dumps([row.as_json() for row in rows], indent=2) if options.json else tables(rows))
    if steep := too_steep(rows):
        sys.exit("\n".join([f"These grow more than {MAX_GROWTH}x for 10x the input:", *steep]))


if __name__ == "__main__":
    main()
