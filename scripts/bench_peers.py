"""warmpod against vllm-router and smg on the same two real engines: python -m scripts.bench_peers

The engines are warmpod's pods with `--tier off`, so all routers get our match unit and none gets a pooled cache. A
request without our hints runs as on stock vLLM. The peers reach the pods through a relay that adds their secret.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import zmq

from cluster.cli.tiny_model import write_tiny_model
from cluster.launch.redis_server import ensure_redis, start_redis
from scripts.peers import SECRET, peer, pod_infos, relay
from tests.support.prompts import tokens
from tests.support.real import real_cluster

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def on_loopback(events):
    """vllm-router wants events over TCP, for which vLLM would listen on every interface."""
    source, sink = (zmq.Context.instance().socket(kind) for kind in (zmq.XSUB, zmq.XPUB))
    source.connect(events)
    port = sink.bind_to_random_port("tcp://127.0.0.1")
    threading.Thread(target=zmq.proxy, args=[source, sink], daemon=True).start()
    return f"tcp://127.0.0.1:{port}"


def main(seeds, workloads):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_tiny_model("gdn", model := folder / "model", TOKENIZER)
        redis_url, server = start_redis(ensure_redis(print), folder)
        stack.callback(server.kill)
        events = {name: f"ipc://{folder}/{name}" for name in "ab"}
        settings = ({"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": each} for each in events.values())
        groups = [{"name": name, "vllm_flags": ["--kv-events-config", json.dumps(next(settings))]} for name in events]
        options = {"pod_groups": groups, "redis": redis_url, "environment": {"WARMPOD_SECRET": SECRET}}
        cluster = stack.enter_context(real_cluster(folder, str(model), ["--enable-scale-out"], **options))
        pods = cluster.pods()
        infos = pod_infos(cluster, redis_url)
        workers = [relay(info.url) for info in infos]
        streams = [on_loopback(events[info.group]) for info in infos]
        sources = [f"--kv-event-source={url}={stream}" for url, stream in zip(workers, streams, strict=True)]
        sources += [f"--kv-event-block-size={pods[0]['block_tokens']}", "--kv-event-model=tiny"]
        rivals = {
            "vllm-router, kv_aware": ("vllm-router", workers, "--policy", "kv_aware", *sources),
            "vllm-router, cache_aware": ("vllm-router", workers, "--policy", "cache_aware"),
            "smg, cache_aware": ("smg", workers, "--policy", "cache_aware"),
        }
        for pod in pods:
            cluster.complete(tokens(3000, 0), pod=pod["id"])

        def play(url, seed, workload):
            cluster.reset()
            return json.loads(subprocess.check_output([sys.executable, workload, url, "tiny", "--seed", str(seed)]))

        for seed, workload in product(seeds, workloads):
            results = {}
            for name, arguments in rivals.items():
                with peer(*arguments) as process:
                    results[name] = play(process.url, seed, workload)
                    found = (line for line in process.metrics() if 'kv_placement_lookups_total{result="hit"}' in line)
                    assert "kv_aware" not in name or any(found), "it got no tokens or no events"
            best = {figure: min(each[figure] for each in results.values()) for figure in results[name]}
            for name, result in (results | {"warmpod": play(cluster.url, seed, workload)}).items():
                wasted, latency = (result[figure] / best[figure] for figure in ("avoidable_tokens", "latency_mean_s"))
                print(
                    f"{Path(workload).stem} {seed}  {name:<26}{result['avoidable_tokens']:6} avoidable tokens,", end=" "
                )
                print(f"{wasted:.2f}x the best peer's; mean latency {latency:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workloads", nargs="+", default=[str(Path(__file__).with_name("chat_workload.py"))])
    main(**vars(parser.parse_args()))
