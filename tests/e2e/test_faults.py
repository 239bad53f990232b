"""Two Gated DeltaNet pods with tenants, stored responses and resumed streams. Their Redis starts late."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from redis import Redis

from cluster.launch import redis_server
from tests.support import strain
from tests.support.client import Client, wait_for
from tests.support.passing import cmdline_of
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import START_S, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]
KEYS = {"one": "first-tenants-key", "two": "second-tenants-key"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("faults")
    url, first = redis_server.start_redis(redis_server.ensure_redis(print), folder)
    first.kill()
    settings = {"tenants": KEYS, "admin_key": "the-admins-key", "resume_streams": True, "stored_responses": 3}
    with real_cluster(folder, tiny_model("gdn"), strain.FLAGS, pods=2, redis=url, tier=None, **settings) as client:
        client.early = client.status()["state"], client.complete(tokens(40, 0), settle=False).reason
        client.server, client.redis, client.folder = redis_server.launch(first.args), Redis.from_url(url), folder
        try:
            ready(client)
            yield client
        finally:
            client.server.kill()


def ready(cluster):
    wait_for(lambda: cluster.status()["state"] == "ready" and len(cluster.status()["pods"]) == 2, START_S, 0.2)


def tenant(cluster, name):
    client = Client(cluster.url, key=KEYS[name])
    client.settle = cluster.settle
    return client


def processes(cluster, name):
    return [process for process in cluster.command.processes() if name in " ".join(cmdline_of(process))]


def test_requests_succeed_while_redis_is_late_or_frozen(cluster):
    assert cluster.early == ("degraded", "load")
    cluster.complete(prompt := tokens(300, "frozen"))
    cluster.settle()
    cluster.server.send_signal(signal.SIGSTOP)
    wait_for(lambda: cluster.status()["state"] == "degraded")
    assert cluster.complete(prompt, settle=False).cached == 288
    cluster.server.send_signal(signal.SIGCONT)
    ready(cluster)


def test_no_tenant_hits_anothers_prompt_in_any_tier_whatever_its_salt(cluster):
    prompt, one, two = tokens(600, "private"), tenant(cluster, "one"), tenant(cluster, "two")
    assert [one.complete(prompt).cached for _ in range(2)] == [0, 592]
    cluster.reset()
    others = [two.complete(prompt), two.complete(prompt, cache_salt="one"), cluster.complete(prompt)]
    assert [(each.predicted, each.cached) for each in [*others, one.complete(prompt)]] == [(0, 0)] * 3 + [(592, 592)]
    assert two.http.post("/v1/completions", json={"prompt": prompt, "cache_salt": "one@"}).status_code == 400
    unread = json.dumps({"prompt": tokens(600, "unread"), "max_tokens": 1}).encode("utf-16")
    one.http.post("/v1/completions", content=unread, headers={"content-type": "application/json"}).raise_for_status()
    assert two.complete(tokens(600, "unread")).cached == 0


def test_a_client_cannot_steer_the_engine(cluster):
    steering = {"kv_transfer_params": {"prompt_token_ids": [1], "max_offload_tokens": "x"}}
    steering["vllm_xargs"] = {"kv_cache_report_mode": "full"}
    messages = [{"role": "user", "content": "steer " * 60}]
    answers = [cluster.post("/v1/chat/completions", messages=messages, max_tokens=1, **steering) for _ in range(2)]
    assert [(each.predicted, each.cached) for each in answers] == [(0, 0), (368, 368)]


def test_the_pod_takes_the_routers_token_ids(cluster):
    before, messages = cluster.settle()["totals"]["tokenized_once"], [{"role": "user", "content": "héllo <|im_end|>"}]
    answer = cluster.post("/v1/chat/completions", messages=messages, max_tokens=1, return_token_ids=True)
    assert answer.body["prompt_token_ids"] == cluster.post("/tokenize", messages=messages).body["tokens"]
    assert cluster.settle()["totals"]["tokenized_once"] == before + 1


def test_stored_responses_serve_their_own_tenant_within_their_bound(cluster):
    one, two = (openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=key).responses for key in KEYS.values())
    settings = {"model": "tiny", "max_output_tokens": 2}
    first = last = one.create(input="A first question. " * 20, **settings)
    assert one.retrieve(first.id).output == first.output
    with pytest.raises(openai.NotFoundError, match="history"):
        two.create(input="Mine now.", previous_response_id=first.id, **settings)
    for _ in range(3):
        last = one.create(input="Go on.", previous_response_id=last.id, **settings)
        assert last.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 16
    with pytest.raises(openai.NotFoundError, match="history"):
        one.retrieve(first.id)
    slow = one.create(model="tiny", input="a", background=True, max_output_tokens=9000, extra_body={"ignore_eos": True})
    assert one.cancel(slow.id).status == "cancelled"


def test_neither_prompts_nor_keys_reach_logs_redis_or_metrics(cluster):
    secret, one = "a-private-sentence", tenant(cluster, "one")
    chat = {"messages": [{"role": "user", "content": secret * 9}], "max_tokens": 1}
    for wrong in ({}, {"max_tokens": secret}, {"max_tokens": 99_999}, {"messages": [{"role": 3, "content": secret}]}):
        for path in ("/v1/chat/completions", "/v1/messages"):
            one.http.post(path, json=chat | wrong)
    cluster.settle()
    [raylet] = processes(cluster, "raylet/raylet")
    [ray_logs] = {word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--log_dir=")}
    files = [*cluster.folder.glob("*.log"), *(cluster.folder / ray_logs).rglob("*.*")]
    cluster.redis.config_set("rdbcompression", "no")
    places = {str(file): file.read_bytes() for file in files if file.is_file()} | {
        "output": cluster.command.output.encode()
    }
    places |= {key: cluster.redis.dump(key) or b"" for key in cluster.redis.keys("*")} | {
        "metrics": cluster.http.get("/metrics").content
    }
    words = [word.encode() for word in (secret, "the-admins-key", *KEYS.values())]
    assert len(files) > 9 and [(name, word) for name, data in places.items() for word in words if word in data] == []


def test_50_warm_prefixes_are_found_after_routers_restart_and_redis_and_the_store_are_emptied(cluster):
    prompts, pods = [tokens(100, f"warm {seed}") for seed in range(50)], pod_ids(cluster)
    homes = [cluster.complete(prompt, settle=False).pod for prompt in prompts]
    [router] = cluster.settle()["routers"]
    for process in processes(cluster, "ServeReplica:warmpod-default:router") + processes(cluster, "redis-server"):
        process.kill()
    cluster.redis.flushall()

    def has_new_router():
        with suppress(httpx.HTTPError):
            return any(each["id"] != router["id"] for each in cluster.status()["routers"])

    wait_for(has_new_router, START_S, 0.5)
    wait_for(lambda: not cluster.status()["problems"], START_S, 0.2)
    answers = [cluster.complete(prompt) for prompt in prompts]
    assert [(each.pod, each.predicted, each.cached) for each in answers] == [(home, 96, 96) for home in homes]
    assert pod_ids(cluster) == pods


@pytest.mark.parametrize(("backend", "path"), [("openai", "/v1/completions"), ("openai-chat", "/v1/chat/completions")])
def test_vllm_bench_serve_works_unchanged(cluster, tiny_model, tmp_path, backend, path):
    flags = (
        f"--backend {backend} --endpoint {path} --base-url {cluster.url} --model tiny --tokenizer {tiny_model('gdn')}"
    )
    flags += (
        " --num-prompts 12 --random-input-len 100 --random-output-len 8 --save-result --result-filename result.json"
    )
    environment = os.environ | {"OPENAI_API_KEY": KEYS["one"]}
    subprocess.run(
        [Path(sys.executable).with_name("vllm"), "bench", "serve", *flags.split()],
        cwd=tmp_path,
        env=environment,
        check=True,
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (12, 96)


def stream(cluster, path, body, strike=None):
    chunks = []
    with cluster.http.stream("POST", path, json={"model": "tiny", "stream": True} | body) as reply:
        for line in (line for line in reply.iter_lines() if line.startswith("data: {")):
            chunks.append(json.loads(line[6:]))
            if strike and len(chunks) == 2:
                [pod] = [pod for pod in cluster.pods() if pod["id"] == reply.headers["x-warmpod-pod"]]
                strike(psutil.Process(pod["pid"]))
    return chunks


def test_a_stream_goes_on_from_another_pod_when_its_engine_is_killed(cluster):
    prompt = tokens(300, "resumed")
    body = {"prompt": prompt, "max_tokens": 400, "ignore_eos": True, "temperature": 0, "logprobs": 2}
    body |= {"return_token_ids": True, "stream_options": {"include_usage": True}}
    *chunks, last = stream(
        cluster, "/v1/completions", body, lambda server: [each.kill() for each in server.children(True)]
    )
    ids = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"] or ()]
    assert (len(ids), last["usage"]["completion_tokens"], last["usage"]["prompt_tokens"]) == (400, 400, 300)
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 400
    assert len({chunk["id"] for chunk in chunks}) == 1 and len(cluster.pods()) == 1
    text = cluster.post("/detokenize", tokens=[token for token in ids if not 256 <= token <= 258], settle=False).body[
        "prompt"
    ]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks).rstrip("\ufffd") == text.rstrip("\ufffd")
    # Each token is the best, or nearly, after all before it.
    scored = cluster.complete(prompt + ids, prompt_logprobs=1, settle=False).body["choices"][0]["prompt_logprobs"][300:]
    assert all(
        max(each["logprob"] for each in row.values()) - row[str(token)]["logprob"] < 0.3
        for token, row in zip(ids, scored, strict=True)
    )


def test_a_frozen_pod_is_replaced_and_only_streams_that_cannot_be_resumed_fail(cluster):
    ready(cluster)
    before, messages = pod_ids(cluster), [{"role": "user", "content": "Freeze. " * 80}]
    body = {"messages": messages, "max_tokens": 300, "ignore_eos": True, "stream_options": {"include_usage": True}}
    victim = cluster.post("/v1/chat/completions", messages=messages, max_tokens=1, pod=before[0]).pod
    with ThreadPoolExecutor(4) as threads:
        unstarted, two_choices = [], {"n": 2, "max_tokens": 5000}

        def freeze(server):
            wait_for(lambda: any(pod["in_flight"] == 2 for pod in cluster.pods()))
            cluster.post("/v1/chat/completions", messages=messages, max_tokens=3, pod=victim, settle=False)
            os.kill(server.pid, signal.SIGSTOP)
            unstarted.append(
                threads.submit(cluster.post, "/v1/chat/completions", messages=messages, max_tokens=1, settle=False)
            )

        broken = threads.submit(stream, cluster, "/v1/chat/completions", body | two_choices)
        resumed = stream(cluster, "/v1/chat/completions", body, freeze)
    assert resumed[-1]["usage"]["completion_tokens"] == 300 and "error" in broken.result()[-1]
    assert sum("role" in chunk["choices"][0]["delta"] for chunk in resumed[:-1]) == 1
    assert unstarted[0].result().pod != victim
    wait_for(lambda: f"Pod {victim} froze" in " ".join(cluster.status()["problems"]), 60)
    ready(cluster)
    assert victim not in pod_ids(cluster)


def test_a_request_that_crashes_an_engine_is_kept_from_the_last_pod(cluster):
    ready(cluster)
    before, body = pod_ids(cluster), {"prompt": tokens(40, "crashing"), "max_tokens": 1}
    replies = [cluster.http.post("/v1/completions", json=body, headers={"x-crash": "1"}) for _ in range(2)]
    assert [(reply.status_code, reply.headers["x-should-retry"]) for reply in replies] == [(503, "false")] * 2
    assert "may be the cause" in replies[0].text
    survivor = cluster.complete(tokens(40, "harmless"), settle=False).pod
    assert survivor in before and survivor not in replies[0].text
