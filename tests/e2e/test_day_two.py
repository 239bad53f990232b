"""Usage, request records, pins, purges and live changes on one real cluster. The tests follow each other."""

import gzip
import json
import secrets
import signal
import subprocess
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import pytest
import yaml
from playwright.sync_api import expect

from tests.support.adapters import write_adapter
from tests.support.browser import dashboard, rows
from tests.support.checks import decisive_prompts
from tests.support.client import Client, same_output, wait_for
from tests.support.collector import collecting
from tests.support.observed import routers
from tests.support.passing import name_of
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import START_S, WARMPOD, real_cluster
from tests.support.traffic import traffic

pytestmark = [pytest.mark.engine, pytest.mark.long]

TENANTS = {name: f"key-{name}" for name in ("one", "two", "three")}
CHAT = "/v1/chat/completions"
SYSTEM = "You answer questions about our billing. " * 20
PURGED = tokens(840, "purged")


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("day-two")


@pytest.fixture(scope="module")
def start(folder, tiny_model, collector):
    write_adapter(folder / "adapter", tiny_model("gdn"), seed=1)
    flags = ["--enable-lora", "--lora-modules", f"tuned={folder / 'adapter'}", "--max-lora-rank", "8"]
    flags += ["--otlp-traces-endpoint", collector.url, "--max-model-len", "4096", "--num-gpu-blocks-override", "150"]
    flags += ["--allowed-origins", '["*"]']
    settings = {"tier": str(folder / "store"), "host_memory": "128MiB", "admin_key": "admin", "view_key": "view"}
    settings |= {"tenants": TENANTS, "access_log": "-", "stored_responses": 10}

    def start(**changes):
        return real_cluster(folder, tiny_model("gdn"), flags, **settings | changes)

    return start


@pytest.fixture(scope="module")
def cluster(start, running):
    return running.enter_context(start(pods=2, routers=2))


def key_of(tenant):
    return {"authorization": f"Bearer {TENANTS[tenant]}"}


def warmpod(cluster, *arguments, code=0):
    run = subprocess.run(
        [WARMPOD, *map(str, arguments), "--url", cluster.url, "--key", "admin"], capture_output=True, text=True
    )
    assert run.returncode == code, run.stderr
    return run.stderr if code else run.stdout


def said(text):
    return [{"role": "user", "content": text}]


def usage_seen(cluster, tenant, path, body):
    """The prompt, cached and output tokens that a client reads from its answer."""
    stream = {"stream_options": {"include_usage": True}} if body.get("stream") else {}
    reply = cluster.http.post(path, json={"model": "tiny"} | body | stream, headers=key_of(tenant)).raise_for_status()
    assert "warmpod-summary" not in reply.text
    usage = (json.loads(reply.text.split("data: ")[-2]) if stream else reply.json())["usage"]
    if path == "/v1/messages":
        cached = usage["cache_read_input_tokens"]
        return (
            usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0),
            cached,
            usage["output_tokens"],
        )
    if path == "/v1/responses":
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]


def test_usage_equals_the_sums_that_clients_saw_also_after_a_router_is_killed(cluster):
    requests = [
        (CHAT, {"messages": said("a" * 300), "max_tokens": 5}),
        (CHAT, {"messages": said("a" * 300), "max_tokens": 4, "n": 3, "stream": True}),
        (CHAT, {"messages": said("a" * 300), "max_tokens": 3, "model": "tuned"}),
        ("/v1/completions", {"prompt": ["b" * 200, "c" * 100], "max_tokens": 30, "stop": list("aeio")}),
        ("/v1/messages", {"messages": said("a" * 300), "max_tokens": 2}),
        ("/v1/responses", {"input": "d" * 100, "max_output_tokens": 2}),
    ]
    seen = defaultdict(Counter)

    def send_and_compare():
        for place, tenant in enumerate(TENANTS):
            for path, body in requests[place:]:
                counts = 1, *usage_seen(cluster, tenant, path, body)
                names = "requests", "prompt_tokens", "cached_tokens", "output_tokens"
                seen[tenant, body.get("model", "tiny")].update(dict(zip(names, counts, strict=True)))
        for _ in range(2):  # the routers take turns
            tenants = cluster.settle()["tenants"]
            assert {(name, model): row for name in tenants for model, row in tenants[name]["models"].items()} == seen

    send_and_compare()
    old = {router["id"] for router in cluster.status()["routers"]}
    routers(cluster)[0].kill()

    def is_replaced():
        with suppress(httpx.HTTPError):  # until the proxy has taken the dead one out
            status = cluster.status()
            return status["state"] == "ready" and len({router["id"] for router in status["routers"]} - old) == 1

    wait_for(is_replaced, START_S, 1)
    send_and_compare()
    assert all(counts["cached_tokens"] for counts in seen.values())
    print(dict(seen))


@pytest.mark.parametrize("stream", [False, True])
def test_cached_tokens_count_each_prompt_once(cluster, stream):
    before = cluster.settle()["totals"]["cached_tokens"]
    chat = {"messages": said(secrets.token_hex(500)), "n": 3, "max_tokens": 2, "stream": stream}
    assert usage_seen(cluster, "one", CHAT, chat)[1] == 0
    several = {"prompt": [tokens(length, f"{stream} {length}") for length in (420, 450)], "max_tokens": 2}
    assert usage_seen(cluster, "one", "/v1/completions", several | {"stream": stream})[1] == 0
    cluster.settle()
    assert usage_seen(cluster, "one", "/v1/completions", several | {"stream": stream})[1] == 416 + 448
    assert cluster.settle()["totals"]["cached_tokens"] - before == 416 + 448


def test_one_request_id_finds_the_log_line_the_trace_and_the_dashboards_row(cluster, collector):
    trace_id, caller = secrets.token_hex(16), secrets.token_hex(8)
    body = {"model": "tiny", "messages": said("a secret " * 9), "max_tokens": 5, "ignore_eos": True, "stream": True}
    reply = cluster.http.post(CHAT, json=body, headers=key_of("two") | {"traceparent": f"00-{trace_id}-{caller}-01"})
    request_id = reply.headers["x-request-id"]
    [line] = wait_for(lambda: [json.loads(each) for each in cluster.command.output.splitlines() if request_id in each])
    wanted = {
        "tenant": "two",
        "model": "tiny",
        "pod": reply.headers["x-warmpod-pod"],
        "status": 200,
        "output_tokens": 5,
    }
    assert line | wanted | {"trace_id": trace_id, "miss": "never_seen"} == line
    assert 0 < line["queue_s"] + line["prefill_s"] + line["decode_s"] < line["total_s"]
    assert "a secret" not in cluster.command.output

    spans = wait_for(lambda: len(found := collector.of_trace(trace_id)) > 1 and found, 60)
    ours, engines = spans[f"POST {CHAT}"], spans["llm_request"]
    assert (ours.parent_span_id.hex(), engines.parent_span_id) == (caller, ours.span_id)
    assert {each.key: each.value.string_value for each in ours.attributes}["warmpod.request_id"] == request_id
    with dashboard(cluster.url, f"#request={request_id}") as page:
        page.locator("#key").fill("view")
        page.keyboard.press("Enter")
        expect(page.locator("#recent tbody tr")).to_have_count(1)
        [row] = rows(page, "recent")
        assert (row["Request"], row["Tenant"], row["Output"], row["Trace"]) == (request_id, "two", "5", trace_id)


def test_the_official_client_counts_input_tokens_deletes_a_response_and_finds_a_model(cluster):
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=TENANTS["one"])
    response = client.responses.create(model="tiny", input="Hello", max_output_tokens=1)
    assert client.responses.input_tokens.count(model="tiny", input="Hello").input_tokens == response.usage.input_tokens
    client.responses.delete(response.id)
    for call in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(response.id)
    assert client.models.retrieve("tuned").id == "tuned"
    asking = {"origin": "https://a.test", "access-control-request-method": "POST"}
    reply = cluster.http.options(CHAT, headers=asking)
    assert (reply.status_code, reply.text, reply.headers.get("access-control-allow-origin")) == (200, "OK", "*")


def test_unknown_blocks_gzip_and_half_an_emoji_are_served_and_predicted(cluster):
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}}
    messages = [*said("e" * 300), {"role": "system", "content": [addition]}, *said("f" * 600 + "\ud83d")]
    tools = [{"name": "late", "input_schema": {"type": "object"}, "defer_loading": True}]
    body = {"model": "tiny", "messages": messages, "tools": tools, "tool_choice": {"type": "none"}, "max_tokens": 1}
    headers = {"content-encoding": "gzip", "content-type": "application/json"}
    for _ in range(2):
        cluster.settle()
        reply = cluster.http.post("/v1/messages", content=gzip.compress(json.dumps(body).encode()), headers=headers)
        assert reply.status_code == 200, reply.text
    assert int(reply.headers["x-warmpod-predicted-tokens"]) == reply.json()["usage"]["cache_read_input_tokens"] > 900


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"model": "tinny", "prompt": "a"}, "`tinny` does not exist"),
        ({"prompt": "a" * 5000}, "maximum context length is 4096"),
        ({"prompt": "a", "max_tokens": "many"}, "max_tokens: Input should be a valid integer"),
    ],
)
def test_explain_says_why_the_engine_would_refuse(cluster, body, words):
    assert words in cluster.http.post("/warmpod/explain", json=body).json()["error"]["message"]


def system_prompt_on_devices(cluster):
    body = {"messages": [{"role": "system", "content": SYSTEM}, *said(secrets.token_hex(9))]}
    cluster.settle()
    answer = cluster.http.post("/warmpod/explain?tenant=three", json=body).json()
    return {pod["id"]: pod["local_tokens"] >= len(SYSTEM) - 16 for pod in answer["pods"]}


def test_a_pinned_system_prompt_outlasts_a_flood_and_one_that_is_only_warmed_does_not(cluster, folder):
    (a, b), before = pod_ids(cluster), cluster.settle()["tenants"]
    (folder / "system.txt").write_text(SYSTEM, "utf-8-sig")
    warmpod(cluster, "warm", folder / "system.txt", "--tenant", "three", "--pod", b)
    assert system_prompt_on_devices(cluster) == {a: False, b: True}
    assert "pinned as" in warmpod(cluster, "warm", folder / "system.txt", "--tenant", "three", "--pod", a, "--pin")
    assert cluster.settle()["tenants"] == before
    for pod in (a, b):
        cluster.complete([tokens(300, f"flood {pod} {seed}") for seed in range(36)], pod=pod)
    assert system_prompt_on_devices(cluster) == {a: True, b: False}
    chat = [{"role": "system", "content": SYSTEM}, *said("Hello")]
    answer = cluster.post(CHAT, messages=chat, max_tokens=1, headers=key_of("three"))
    assert answer.pod == a and answer.predicted == answer.cached >= len(SYSTEM) - 16


def rewrite_config(folder, change):
    settings = yaml.safe_load((folder / "cluster.yaml").read_text())
    change(settings)
    (folder / "cluster.yaml").write_text(yaml.safe_dump(settings))


def test_under_traffic_a_key_is_rotated_an_adapter_swapped_a_pod_drained_and_one_added(cluster, folder, tiny_model):
    client, states = Client(cluster.url, "tuned", TENANTS["one"]), set()
    client.settle = cluster.settle  # a tenant's key cannot read status
    [[pinned_on]] = [pin["pods"] for pin in cluster.status()["pins"]]
    kept, (prompt, _) = tokens(840, "kept"), next(decisive_prompts(client, 840, "adapter"))
    old = cluster.greedy(prompt, model="tuned")
    assert cluster.greedy(prompt, model="tuned").cached == 832
    cluster.complete(kept, pod=pinned_on)

    def has_pods(count):
        status = cluster.status()
        states.add(status["state"])
        ids = [pod["id"] for pod in status["pods"]]
        return status["state"] == "ready" and len(ids) == count and pinned_on not in ids

    with traffic(client, clients=2, pause_s=1.5):
        write_adapter(folder / "adapter", tiny_model("gdn"), seed=2)
        rewrite_config(
            folder, lambda settings: settings["tenants"].update(one="key-next") or settings.update(short_first=False)
        )
        output = warmpod(cluster, "reload")
        assert "1 removed key(s)" in output and "need a new launch: short_first" in output
        new = cluster.greedy(prompt, model="tuned", settle=False)
        assert new.cached == 0 and not same_output(old, new)
        assert same_output(cluster.cold(prompt, model="tuned", settle=False), new)
        client.http.headers["authorization"] = "Bearer key-next"
        warmpod(cluster, "drain", pinned_on)
        warmpod(cluster, "reload", "--grace", "0")
        wait_for(lambda: has_pods(2), START_S, 0.5)
        assert "from 2 to 3" in warmpod(cluster, "scale", 3)
        wait_for(lambda: has_pods(3), START_S, 0.5)
    assert states == {"starting", "ready"}
    assert cluster.http.post("/v1/completions", json={}, headers=key_of("one")).status_code == 401
    for pod in pod_ids(cluster):
        again = cluster.greedy(prompt, model="tuned", pod=pod)
        assert again.predicted == again.cached == 832 and same_output(new, again)
    assert cluster.complete(kept).cached == 832
    [successor] = wait_for(lambda: cluster.status()["pins"][0]["pods"])
    assert system_prompt_on_devices(cluster)[successor]


def test_a_reload_adds_and_removes_an_adapter_and_names_one_that_it_cannot_load(cluster, folder):
    def list_adapters(*adapters):
        def change(settings):
            flags = settings["vllm_flags"]
            flags[flags.index("--lora-modules") + 1 : flags.index("--max-lora-rank")] = adapters

        rewrite_config(folder, change)

    list_adapters(f"added={folder / 'adapter'}", f"absent={folder / 'absent'}")
    assert "cannot load the adapter absent" in warmpod(cluster, "reload", code=1)
    list_adapters(f"added={folder / 'adapter'}")
    warmpod(cluster, "reload")
    answers = [cluster.complete(tokens(100, "added"), model="added") for _ in range(2)]
    assert [(each.predicted, each.cached) for each in answers] == [(0, 0), (96, 96)]
    assert cluster.http.post("/v1/completions", json={"model": "tuned", "prompt": "a"}).status_code == 404
    assert cluster.status()["problems"] == []


def only_on(cluster, pod):
    """A tenant's key cannot name a pod."""
    others = set(pod_ids(cluster)) - {pod}
    cluster.http.post(f"/warmpod/pods/{pod}/uncordon").raise_for_status()
    for other in others:
        cluster.http.post(f"/warmpod/pods/{other}/cordon").raise_for_status()


def test_after_a_purge_the_tenant_has_no_hit_on_any_pod_and_another_still_has(cluster, folder):
    def stored():
        cluster.settle()
        return set(Path(folder, "store").rglob("*of1"))

    warmpod(cluster, "purge", "--tenant", "two")
    warmpod(cluster, "purge", "--tenant", "(default)")  # so that nothing is evicted from here on
    prompts = dict(zip(pod_ids(cluster), [PURGED, tokens(840, "second"), tokens(840, "third")], strict=False))
    cluster.complete(PURGED, headers=key_of("three"))
    pieces, used = stored(), [pod["pool"]["host_used_bytes"] for pod in cluster.pods()]
    for pod, prompt in prompts.items():
        only_on(cluster, pod)
        answers = [cluster.complete(prompt, headers=key_of("two")) for _ in range(2)]
        assert [(each.pod, each.cached) for each in answers] == [(pod, 0), (pod, 832)]
    assert stored() > pieces
    warmpod(cluster, "purge", "--tenant", "two")
    assert stored() == pieces and [pod["pool"]["host_used_bytes"] for pod in cluster.pods()] == used
    for pod, prompt in prompts.items():
        only_on(cluster, pod)
        answer = cluster.complete(prompt, headers=key_of("two"))
        assert (answer.pod, answer.predicted, answer.cached) == (pod, 0, 0)
        assert cluster.complete(PURGED, headers=key_of("three")).cached == 832
    warmpod(cluster, "purge", "--tenant", "two")


def test_a_purge_holds_after_a_restart_on_the_same_store_and_serve_says_when_ray_dies(cluster, running, start):
    running.close()
    with (
        pytest.raises(AssertionError, match=r"warmpod: Ray has died, so the cluster stops: its raylet"),
        start(pods=1) as restarted,
    ):
        hits = [restarted.complete(PURGED, headers=key_of(tenant)).cached for tenant in ("two", "three")]
        [raylet] = [each for each in restarted.command.processes() if name_of(each) == "raylet"]
        own_folder = Path(raylet.environ()["VLLM_RPC_BASE_PATH"])
        raylet.send_signal(signal.SIGKILL)
        code = restarted.command.process.wait(START_S)
    assert hits == [0, 832] and code == 1 and not own_folder.exists()
