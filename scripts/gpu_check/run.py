"""Runs the stages. Each reports as it ends, and one that fails does not stop the next."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from cluster.config.devices import detect
from scripts.gpu_check import outputs, timings
from scripts.gpu_check.clusters import KINDS, Cluster, gpu_scale, rehearsal_scale

RUN_S = 465  # with the imports before it and the ending after it, under eight minutes
START_S = 270
STAGE_S = 60
REHEARSAL_PATIENCE = 10  # Triton's interpreter takes seconds for each prompt
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
STAGES = {"plain": outputs.STAGES + timings.STAGES, "draft": outputs.STAGES, "offloading": timings.STAGES}


class Report:
    def __init__(self, as_json, patience):
        self.rows = {}
        self._as_json = as_json
        self._patience = patience
        self._deadline = time.monotonic() + RUN_S * patience

    def stage(self, name, work, *arguments, limit_s=STAGE_S):
        """Returns its figures, or None if it failed."""
        started = time.monotonic()
        limit_s = max(min(limit_s * self._patience, self._deadline - started), 0.001)

        def give_up(*_):
            raise AssertionError(f"it did not end within {limit_s:.0f} s")

        signal.signal(signal.SIGALRM, give_up)
        try:
            signal.setitimer(signal.ITIMER_REAL, limit_s)
            row = {"passed": True, "figures": work(*arguments)}
        except Exception as error:
            row = {"passed": False, "error": str(error) if type(error) is AssertionError else repr(error)}
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.rows[name] = row = {"stage": name, "seconds": round(time.monotonic() - started, 1)} | row
        self._print(row)
        return row.get("figures")

    def figures(self, name):
        figures = self.rows.get(name, {}).get("figures")
        assert figures, f"it needs the stage `{name}`"
        return figures

    def _print(self, row):
        verdict = "pass" if row["passed"] else "FAIL"
        details = json.dumps(row["figures"]) if row["passed"] else row["error"]
        line = f"{verdict}  {row['stage']} ({row['seconds']} s): {details}"
        print(json.dumps(row) if self._as_json else line, flush=True)


def in_own_process(module, *arguments):
    """So that this process holds no memory on the GPU. Returns the JSON that the module prints last."""
    command = [sys.executable, "-m", f"scripts.gpu_check.{module}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def comparison(report):
    ours, theirs = (report.figures(f"{kind}: restore time") for kind in ("plain", "offloading"))
    our_gaps, their_gaps = (report.figures(f"{kind}: token gaps") for kind in ("plain", "offloading"))
    figures = {
        "restore_of_offloading": ours["restored_s"] / theirs["restored_s"],
        "token_gap_of_offloading": our_gaps["beside_restores"]["mean_ms"] / their_gaps["beside_restores"]["mean_ms"],
    }
    if bus_gb_per_s := report.figures("machine").get("bus_gb_per_s"):
        model = report.figures("model")
        restored_bytes = ours["restored_tokens"] * model["token_bytes"] + model["state_bytes"]
        # The least that the bus allows is a hit on the device, and one contiguous copy.
        figures["restore_of_bus"] = ours["restored_s"] / (ours["device_hit_s"] + restored_bytes / bus_gb_per_s / 1e9)
    return {name: round(ratio, 3) for name, ratio in figures.items()}


def check(report, kinds, start_cluster):
    """The clusters start together, and are then checked one at a time."""
    with ExitStack() as running:
        clusters = [start_cluster(kind, running) for kind in kinds]
        for cluster in clusters:
            report.stage(f"{cluster.kind}: start", outputs.start, cluster, limit_s=START_S)
        for cluster in clusters:
            for stage in STAGES[cluster.kind]:
                report.stage(f"{cluster.kind}: {stage.__name__.replace('_', ' ')}", stage, cluster)


def parse_arguments():
    parser = argparse.ArgumentParser(
        "run", description="Checks warmpod on this GPU. With none, it rehearses on the CPU."
    )
    parser.add_argument("--json", action="store_true", help="print each stage as a line of JSON")
    parser.add_argument("--only", action="append", choices=KINDS, help="start only this cluster; may be repeated")
    parser.add_argument("--layers", type=int, choices=range(4, 33, 4), default=8, help="on a GPU; the 9B model has 32")
    parser.add_argument("--logs", type=Path, default=Path("logs"), help="the folder for the pods' and routers' logs")
    parser.add_argument("flags", nargs="*", help="after `--`, more of vLLM's flags for every pod")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    device = "cuda" if detect() == "cuda" else "cpu"
    kinds = [kind for kind in KINDS if kind in (arguments.only or KINDS)]
    scale = gpu_scale(arguments.layers) if device == "cuda" else rehearsal_scale()
    scale.flags += arguments.flags
    os.environ |= OFFLINE
    if device == "cpu":
        print("This machine has no NVIDIA GPU, so this is a rehearsal, and its times mean nothing.", file=sys.stderr)
        os.environ |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    report = Report(arguments.json, patience=1 if device == "cuda" else REHEARSAL_PATIENCE)
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        model = Path(folder, "model")
        os.environ["VLLM_RPC_BASE_PATH"] = folder

        def start_cluster(kind, running):
            cluster = Cluster(kind, scale, model, Path(folder, kind), arguments.logs.resolve())
            running.callback(cluster.stop)
            return cluster

        report.stage("machine", in_own_process, "machine", device)
        report.stage("model", in_own_process, "model", model, scale.layers, device, limit_s=2 * STAGE_S)
        # Five engines would take a CPU's memory, and starve each other.
        for together in [kinds] if device == "cuda" else [[kind] for kind in kinds]:
            check(report, together, start_cluster)
    if {"plain", "offloading"} <= set(kinds):
        report.stage("comparison", comparison, report)
    return int(not all(row["passed"] for row in report.rows.values()))


if __name__ == "__main__":
    status = main()
    os._exit(status)  # a stream of a stage that ran out of time may still hold a thread
