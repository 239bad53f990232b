"""Two Gated DeltaNet pods with `--tier host`."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checks import decisive_prompts
from tests.support.client import same_output, wait_for
from tests.support.open_ports import check_every_port
from tests.support.peered import HOST_ONLY, Peered, ThroughTheAnswer, peer_restores
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import TAMPERING, real_cluster
from tests.support.traffic import replace_each_pod

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    flags, folder = ["--max-model-len", "8192", *TAMPERING], tmp_path_factory.mktemp("peers")
    with real_cluster(folder, tiny_model("gdn"), flags, host_memory="64MiB", **HOST_ONLY) as client:
        client.complete(tokens(840, "measured"))
        pools = [pod["pool"] for pod in client.settle()["pods"]]
        client.prompts_per_pod = pools[0]["host_budget_bytes"] / sum(pool["host_used_bytes"] for pool in pools)
        yield client


def faults(cluster):
    return cluster.settle()["totals"]["pool_faults"]


def one_more(before, *names):
    return before | {name: before[name] + 1 for name in names}


class TestGdn(Peered, ThroughTheAnswer):
    pass


def test_64_restores_at_once_all_succeed(cluster):
    """Each nearly fills a block. A busy pod is told to compute a prompt that is shorter than a step's worth."""
    (a, b), prompts = pod_ids(cluster), [tokens(380, f"burst {seed}") for seed in range(64)]
    with ThreadPoolExecutor(64) as threads:
        list(threads.map(lambda prompt: cluster.complete(prompt, pod=a, settle=False), prompts))
        faults_before, restores_before = faults(cluster), peer_restores(cluster)
        answers = list(threads.map(lambda prompt: cluster.complete(prompt, pod=b, settle=False), prompts))
    assert [(each.predicted, each.cached) for each in answers] == [(368, 368)] * 64
    assert faults(cluster) == faults_before and peer_restores(cluster) == restores_before + 64
    assert f"warmpod_peer_restores_total {restores_before + 64}.0" in cluster.http.get("/metrics").text


def test_pods_listen_on_loopback_alone(cluster):
    for pod in cluster.pods():
        server = psutil.Process(pod["pid"])
        sockets = [each for process in (server, *server.children(recursive=True)) for each in process.net_connections()]
        listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
        assert {address.ip for address in listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, listening


def test_no_port_gives_a_stranger_cache_prompt_or_control(cluster):
    """The silent ports are Gloo's, which takes no new member once a group has formed."""
    for guards in check_every_port(cluster):
        assert [guard for guard in guards if guard != "silent"] == ["challenge", "http"]


class HeldRestore:
    """A restore whose source has named its slots, and whose read begins when `finish` is called."""

    def __init__(self, cluster, seed, folder):
        (self.source, self.reader), self._gate = cluster.pods(), folder / "gate"
        prompt, self._cold = next(decisive_prompts(cluster, 840, seed))
        cluster.complete(prompt, pod=self.source["id"])
        self.faults = faults(cluster)
        self._thread = ThreadPoolExecutor(1)
        headers = {"x-tamper": f"hold-peer-read {self._gate}"}
        self._answer = self._thread.submit(cluster.greedy, prompt, pod=self.reader["id"], headers=headers)
        wait_for(self._gate.exists)

    def finish(self):
        started = time.monotonic()
        self._gate.unlink()
        answer = self._answer.result()
        self._thread.shutdown()
        print(f"answered after {time.monotonic() - started:.2f} s")
        assert (answer.predicted, answer.cached) == (832, 0) and same_output(self._cold, answer)


@pytest.mark.long
def test_a_source_that_reuses_the_slots_in_mid_read_costs_no_answer(cluster, tmp_path):
    held = HeldRestore(cluster, "reused", tmp_path)
    # Over twice its memory, since an entry that a peer has just asked for is passed over once.
    for seed in range(round(2.5 * cluster.prompts_per_pod)):
        cluster.complete(tokens(840, f"flood {seed}"), pod=held.source["id"], settle=False)
    held.finish()
    assert faults(cluster) == one_more(held.faults, "reused_slots", "failed_restores")


def test_a_frozen_source_costs_no_answer(cluster, tmp_path):
    held = HeldRestore(cluster, "frozen", tmp_path)
    os.killpg(held.source["pid"], signal.SIGSTOP)
    try:
        held.finish()
    finally:
        os.killpg(held.source["pid"], signal.SIGCONT)
    # The answer did not wait for the source to be killed as frozen. Its late bytes now land, and must harm nothing.
    assert faults(cluster) == one_more(held.faults, "peer_errors", "failed_restores")
    assert pod_ids(cluster) == [held.source["id"], held.reader["id"]]
    for prompt, cold in decisive_prompts(cluster, 840, "thawed"):
        cluster.complete(prompt, pod=held.source["id"])
        answer = cluster.greedy(prompt, pod=held.reader["id"])
        assert same_output(cold, answer)
        if answer.cached:  # a source that failed is left alone for a moment
            break


@pytest.mark.long
def test_two_pods_hold_a_working_set_of_1_6_times_one_pods_memory(cluster):
    """The devices are emptied after each round, so every hit comes from host memory."""
    rng, pods = random.Random(0), pod_ids(cluster)
    prompts = [tokens(840, f"set {seed}") for seed in range(round(1.6 * cluster.prompts_per_pod))]
    answers = []
    for _ in range(4):
        answers += [cluster.complete(prompt, pod=rng.choice(pods)) for prompt in rng.sample(prompts, len(prompts))]
        cluster.reset()
    again = answers[len(prompts) :]
    share = sum(each.cached for each in again) / (832 * len(again))
    print(f"{share:.1%} of the reusable tokens of {len(prompts)} prompts hit")
    assert share >= 0.9
    assert [each.predicted for each in answers] == [each.cached for each in answers]


@pytest.mark.long
def test_hits_outlast_the_replacement_of_every_pod_under_traffic_with_no_store(cluster):
    prompts, old = [tokens(300 + 150 * seed, f"kept {seed}") for seed in range(12)], pod_ids(cluster)
    earlier = [[cluster.complete(prompt).cached for _ in range(2)][1] for prompt in prompts]
    replace_each_pod(cluster, prefix=prompts[0])
    later = [cluster.complete(prompt) for prompt in prompts]
    print(f"{sum(each.cached for each in later)} of {sum(earlier)} tokens still hit")
    assert sum(each.cached for each in later) >= 0.9 * sum(earlier) > 10_000
    assert not {each.pod for each in later} & set(old)
    assert cluster.settle()["totals"]["peers"]["taken_over_bytes"] > 0


def test_a_killed_source_costs_no_answer(cluster, tmp_path):
    held = HeldRestore(cluster, "killed", tmp_path)
    os.killpg(held.source["pid"], signal.SIGKILL)
    held.finish()
    wait_for(
        lambda: cluster.status()["totals"]["pool_faults"] == one_more(held.faults, "peer_errors", "failed_restores")
    )
