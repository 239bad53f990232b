"""Two Gated DeltaNet pods with the store that `serve` starts. `peer_restore` is off, so that they have to read it."""

import json
import signal
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil
import pytest
from redis import Redis

from tests.support.checks import decisive_prompts
from tests.support.client import same_output, wait_for
from tests.support.passing import name_of
from tests.support.pooled import Pooled, pod_ids
from tests.support.prompts import tokens
from tests.support.real import SMALL_POOL, TAMPERING, Command, real_cluster
from tests.support.traffic import replace_each_pod

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    flags = ["--num-gpu-blocks-override", "90", "--max-model-len", "8192", *TAMPERING]
    settings = SMALL_POOL | {"pods": 2, "peer_restore": False}
    with real_cluster(tmp_path_factory.mktemp("pool"), tiny_model("gdn"), flags, **settings) as client:
        yield client


@pytest.fixture(scope="module")
def store(cluster):
    """The store's server is the one with a limit on its memory."""
    for process in cluster.command.processes():
        for config in Path(process.cwd()).glob("redis-*.conf") if name_of(process) == "redis-server" else ():
            settings = dict(line.split(" ", 1) for line in config.read_text().splitlines())
            if "maxmemory" in settings:
                client = Redis(
                    host="127.0.0.1", port=int(settings["port"]), password=json.loads(settings["requirepass"])
                )
                client.pid, client.config_file = client.info()["process_id"], config
                return client
    raise AssertionError("no store was started")


def faults(cluster):
    return cluster.settle()["totals"]["pool_faults"]


class TestGdn(Pooled):
    pass


def test_a_request_that_skips_reading_reads_no_tier_and_writes_all(cluster):
    (a, b), prompt = pod_ids(cluster), tokens(542, "skip")
    cluster.complete(prompt, pod=a, skip_reading_prefix_cache=True)
    scored = cluster.complete(prompt, prompt_logprobs=0)
    assert (scored.predicted, scored.cached, scored.reason) == (0, 0, "load")
    assert sum(map(bool, scored.body["choices"][0]["prompt_logprobs"])) == 541
    cluster.reset()
    restored = cluster.complete(prompt)
    assert (restored.predicted, restored.cached, restored.reason) == (528, 528, "restore")
    assert cluster.complete(prompt, pod=b, kv_transfer_params={"max_offload_tokens": 7}).cached == 528


def test_verify_passes_its_four_checks_on_each_pod(cluster, tmp_path):
    verify = Command(tmp_path, "verify", "--url", cluster.url)
    assert verify.finish() == 0 and verify.output.count(" pass ") == 8, verify.output


def test_a_flipped_byte_is_recomputed_counted_and_replaced(cluster, store):
    (a, b), (prompt, cold) = pod_ids(cluster), next(decisive_prompts(cluster, 840, "flipped"))
    before, earlier = faults(cluster), set(store.keys())
    cluster.complete(prompt, pod=a)
    cluster.settle()
    key = min(set(store.keys()) - earlier)  # a page of attention
    store.setbit(key, 999, 1 - store.getbit(key, 999))
    answer = cluster.greedy(prompt, pod=b)
    assert answer.cached == 0 and same_output(cold, answer)
    assert faults(cluster) == before | {name: before[name] + 1 for name in ("corrupt_entries", "failed_restores")}
    assert store.exists(key)


def test_hits_outlast_the_replacement_of_every_pod_under_traffic(cluster, store):
    prompts, old = [tokens(300 + 150 * seed, f"kept {seed}") for seed in range(6)], pod_ids(cluster)
    earlier = [[cluster.complete(prompt).cached for _ in range(2)][1] for prompt in prompts]
    cluster.settle()
    store.flushall()  # so that only the hand-over can bring them through
    replace_each_pod(cluster, prefix=prompts[0])
    later = [cluster.complete(prompt) for prompt in prompts]
    print(f"{sum(each.cached for each in later)} of {sum(earlier)} tokens still hit")
    assert sum(each.cached for each in later) >= 0.95 * sum(earlier) > 3000
    assert not {each.pod for each in later} & set(old)


def test_a_store_killed_in_the_middle_of_a_load_costs_no_answer(cluster, store):
    (a, b), [(prompt, cold), (other, other_cold)] = pod_ids(cluster), islice(decisive_prompts(cluster, 840, "dead"), 2)
    cluster.complete(prompt, pod=a)
    before = faults(cluster)
    hidden = store.config_file.rename(store.config_file.with_suffix(".hidden"))  # so that `serve` cannot restart it
    answer = cluster.greedy(prompt, pod=b, headers={"x-tamper": f"kill-store {store.pid}"})
    assert (answer.predicted, answer.cached) == (832, 0) and same_output(cold, answer)
    assert faults(cluster)["failed_restores"] == before["failed_restores"] + 1
    wait_for(lambda: "The shared store fails" in " ".join(cluster.status()["problems"]))
    answers = [cluster.greedy(other, pod=pod) for pod in (a, b)]
    assert all(same_output(other_cold, each) and each.predicted == each.cached == 0 for each in answers)
    cluster.reset()
    assert cluster.complete(other).cached == 832  # from host memory
    hidden.rename(store.config_file)
    wait_for(lambda: not cluster.status()["problems"])


def shared_memory():
    return {path for path in Path("/dev/shm").iterdir() if path.is_file()}


def holds_memory(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_a_pods_memory_is_reclaimed_after_sigterm_and_sigkill(cluster):
    """Host memory is in the engine's own processes, so it goes when they do."""
    for pod, number in zip(cluster.pods(), (signal.SIGTERM, signal.SIGKILL), strict=True):
        assert pod["pool"]["host_used_bytes"] > 0
        [server] = [process for process in cluster.command.processes() if process.pid == pod["pid"]]
        engine = [server, *server.children(recursive=True)]
        mapped = {Path(each.path) for process in engine for each in process.memory_maps()} & shared_memory()
        server.send_signal(number)
        wait_for(lambda engine=engine: not any(map(holds_memory, engine)), 120)
        wait_for(lambda mapped=mapped: not mapped & shared_memory())
