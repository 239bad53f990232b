"""A rendered `serve` file on a Ray cluster that exists already. The tests follow each other on one deployment."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from safetensors.torch import load_file, save_file

from tests.support.client import wait_for
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.ray_nodes import existing_ray
from tests.support.real import START_S, Command
from tests.support.traffic import traffic

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("changes")
    model = shutil.copytree(tiny_model("gdn"), folder / "model")
    with existing_ray(folder, [{"num_cpus": 0}]) as client:

        def change(*flags):
            client.deploy(
                model=str(model),
                device="cpu",
                pods=1,
                max_pods=2,
                tier=str(folder / "store"),
                autoscaling={"up_after_s": 1, "down_after_s": 5},
                vllm_flags=["--served-model-name", "tiny", "--max-num-seqs", "4", *flags],
            )

        def is_ready():
            with suppress(httpx.HTTPError):
                return client.status()["state"] == "ready"

        client.change, client.folder = change, folder
        change()
        wait_for(is_ready, START_S, 0.5)
        yield client


def states(cluster):
    return [pod["state"] for pod in cluster.status()["pods"]]


def test_the_routers_secrets_are_read_on_the_head_wherever_serve_builds_them(cluster):
    environment = json.loads((cluster.folder / "ray.json").read_text())
    heads_url = environment.pop("WARMPOD_REDIS_URL")
    arguments = {"part": "routers", "model": "m", "device": "cpu", "redis": "${WARMPOD_REDIS_URL}"}
    script = (
        f"import ray, actors.app as a; ray.init(); print(a.build({arguments})._bound_deployment.init_args[0].redis)"
    )
    assert heads_url in subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_load_takes_one_pod_to_two_and_back(cluster):
    with traffic(cluster):
        with traffic(cluster, clients=5, pause_s=0, answer_tokens=400):
            wait_for(lambda: states(cluster) == ["ready", "ready"], START_S, 0.5)
            wait_for(lambda: all(pod["cached_tokens"] for pod in cluster.pods()), START_S, 0.5)
            assert not any(
                pod["computed"]["routed_by_load"] for pod in cluster.pods()
            )  # the new pod restored the prefix
            prompts = {pod: tokens(840, pod) for pod in pod_ids(cluster)}
            for pod, prompt in prompts.items():
                cluster.complete(prompt, pod=pod, settle=False)
        wait_for(lambda: states(cluster) == ["ready"], START_S, 0.5)
    assert [cluster.complete(prompt).cached for prompt in prompts.values()] == [832, 832]


def test_a_changed_template_rolls_out_and_is_predicted_exactly(cluster):
    [old], messages = pod_ids(cluster), [{"role": "user", "content": "Hello there. " * 20}]
    (cluster.folder / "new.jinja").write_text("{% for message in messages %}New: {{ message.content }}{% endfor %}")
    with traffic(cluster):
        cluster.change("--chat-template", str(cluster.folder / "new.jinja"))
        wait_for(lambda: states(cluster) == ["ready"] and old not in pod_ids(cluster), START_S, 0.5)
    wait_for(lambda: cluster.status()["state"] == "ready")
    _, warm = (cluster.post("/v1/chat/completions", messages=messages, max_tokens=1) for _ in range(2))
    assert (warm.body["usage"]["prompt_tokens"], warm.predicted, warm.cached) == (265, 256, 256)


def test_a_rollout_of_new_weights_is_no_fault(cluster):
    [old], seen = cluster.pods(), []
    weights = load_file(cluster.folder / "model/model.safetensors")
    save_file({name: each.flip(0) for name, each in weights.items()}, cluster.folder / "new", {"format": "pt"})
    (cluster.folder / "new").replace(cluster.folder / "model/model.safetensors")

    def is_rolled_out():
        seen.append(cluster.status())
        return [pod["weights"] not in (None, old["weights"]) for pod in seen[-1]["pods"]] == [True]

    cluster.change("--max-model-len", "4096")
    wait_for(is_rolled_out, START_S, 0.05)
    assert [status["problems"] for status in seen if status["state"] == "degraded"] == []
    wait_for(lambda: not cluster.status()["problems"])


def test_a_flag_that_kills_the_engine_leaves_the_old_pod_serving_and_the_log_says_why(cluster, tmp_path):
    old = pod_ids(cluster)
    with traffic(cluster):
        cluster.change("--kv-cache-memory-bytes", "1M")
        [problem] = wait_for(lambda: cluster.status()["problems"], START_S, 0.5)
    assert "did not start: ValueError" in problem and pod_ids(cluster) == old
    logs = Command(tmp_path, "logs", problem.split()[1], "--follow", "--url", cluster.url)
    assert logs.finish() == 0 and "KV cache" in logs.output and "Traceback" in logs.output
