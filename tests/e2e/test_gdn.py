"""Two Gated DeltaNet pods behind two routers, with default settings but for a small cache."""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection

import anthropic
import httpx
import openai
import pytest

from tests.support import placed, strain
from tests.support.checks import Hybrid
from tests.support.client import wait_for
from tests.support.isolated import Isolated
from tests.support.observed import Observed
from tests.support.prompts import tokens
from tests.support.real import START_S, TAMPERING, WARMPOD, real_cluster

pytestmark = pytest.mark.engine

SCHEMA = {
    "type": "object",
    "properties": {"unit": {"type": "string", "enum": ["celsius", "kelvin"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Gives the weather.", "parameters": SCHEMA}
ANTHROPIC_TOOL = {"name": "weather", "description": "Gives the weather.", "input_schema": SCHEMA, "strict": True}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    flags = ["--num-gpu-blocks-override", "90", "--max-model-len", "8192", *TAMPERING, *placed.FLAGS, *strain.FLAGS]
    flags += ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
    with real_cluster(tmp_path_factory.mktemp("gdn"), tiny_model("gdn"), flags, pods=2, routers=2) as client:
        yield client


class TestGdn(Hybrid, Observed, placed.Placed, Isolated):
    pass


def text(seed):
    return f"{seed}: " + "A long and ordinary sentence. " * 12


def bodies(seed):
    user = {"role": "user", "content": text(seed)}
    return {
        "/v1/completions": {"prompt": text(seed), "max_tokens": 1},
        "/v1/chat/completions": {"messages": [user], "max_tokens": 1},
        "/v1/messages": {"messages": [user], "system": "Be brief.", "max_tokens": 1},
        "/v1/responses": {"input": [user], "instructions": "Be kind.", "max_output_tokens": 1},
    }


ROUTES = list(bodies(0))
PARTS = [{"type": "text", "text": text("parts")}, {"type": "text", "text": "And more."}]
CACHED_PARTS = [{"type": "text", "text": text("control"), "cache_control": {"type": "ephemeral"}}]
SHAPES = {
    "content parts": ("/v1/chat/completions", {"messages": [{"role": "user", "content": PARTS}]}),
    "tools": ("/v1/chat/completions", {"tools": [{"type": "function", "function": FUNCTION}]}),
    "template arguments": ("/v1/chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}),
    "served alias": ("/v1/chat/completions", {"model": "alias"}),
    "salt": ("/v1/chat/completions", {"cache_salt": "tenant"}),
    "several choices": ("/v1/chat/completions", {"n": 3}),
    "truncation": ("/v1/completions", {"truncate_prompt_tokens": 100}),
    "cache_control": ("/v1/messages", {"system": CACHED_PARTS, "tools": [ANTHROPIC_TOOL]}),
    "thinking off": ("/v1/messages", {"thinking": {"type": "disabled"}}),
    "response tools": ("/v1/responses", {"tools": [{"type": "function", **FUNCTION}]}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_request_is_predicted_exactly(cluster, shape):
    path, extra = SHAPES[shape]
    first, second = (cluster.post(path, **bodies(shape)[path] | extra) for _ in range(2))
    assert (second.pod, second.reason) == (first.pod, "prefix")
    assert second.predicted == second.cached > first.predicted


@pytest.mark.parametrize("path", ROUTES)
def test_skipping_reads_nothing_and_still_writes(cluster, path):
    body = bodies(f"skip {path}")[path]
    pod = cluster.post(path, **body, skip_reading_prefix_cache=True).pod
    plain = cluster.post(path, **body)
    assert plain.pod == pod and plain.predicted == plain.cached > 300
    skipping = cluster.post(path, **body, skip_reading_prefix_cache=True, pod=pod)
    assert skipping.predicted == skipping.cached == 0
    spread = [cluster.post(path, **body, skip_reading_prefix_cache=True) for _ in range(4)]
    assert {answer.reason for answer in spread} == {"load"} and len({answer.pod for answer in spread}) == 2


def test_prompt_logprobs_cover_every_token_of_a_warm_prompt_whatever_the_client_says(cluster):
    prompt = tokens(542, "logprobs")
    pod = cluster.complete(prompt).pod
    answer = cluster.complete(prompt, prompt_logprobs=1, skip_reading_prefix_cache=False, pod=pod)
    assert answer.predicted == answer.cached == 0
    assert sum(map(bool, answer.body["choices"][0]["prompt_logprobs"])) == 541  # the first token has none
    assert cluster.complete(prompt, prompt_logprobs=0).reason == "load"


@pytest.mark.parametrize("path", ROUTES)
def test_a_streamed_request_is_routed_like_any_other(cluster, path):
    body = bodies(f"stream {path}")[path]
    cluster.post(path, **body)
    warm = cluster.post(path, **body)
    with cluster.http.stream("POST", path, json=body | {"model": "tiny", "stream": True}) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        assert (reply.headers["x-warmpod-pod"], reply.headers["x-warmpod-predicted-tokens"]) == (
            warm.pod,
            f"{warm.cached}",
        )
        assert sum(line.startswith("data: ") for line in reply.iter_lines()) >= 2


def test_a_forced_tool_call_and_its_next_turn_in_chat(cluster):
    chat = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none").chat.completions.with_raw_response
    settings = {"model": "tiny", "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}]}
    messages = [{"role": "user", "content": text("chat tool")}]
    choice = {"type": "function", "function": {"name": "weather"}}
    first = chat.create(messages=messages, tool_choice=choice, max_tokens=300, temperature=0, **settings).parse()
    [call] = first.choices[0].message.tool_calls
    assert call.function.name == "weather" and json.loads(call.function.arguments)["unit"] in ("celsius", "kelvin")
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "21"}]
    cluster.settle()
    second = chat.create(messages=messages, max_tokens=1, **settings)
    cached = second.parse().usage.prompt_tokens_details.cached_tokens
    assert int(second.headers["x-warmpod-predicted-tokens"]) == cached >= first.usage.prompt_tokens - 16


def test_a_forced_tool_call_and_its_next_turn_in_messages(cluster):
    api = anthropic.Anthropic(base_url=cluster.url, api_key="none").messages
    settings = {"model": "tiny", "system": "You are an agent.", "tools": [ANTHROPIC_TOOL]}
    messages = [{"role": "user", "content": text("messages tool")}]
    first = api.create(messages=messages, tool_choice={"type": "tool", "name": "weather"}, max_tokens=300, **settings)
    [call] = [block for block in first.content if block.type == "tool_use"]
    assert call.name == "weather" and call.input["unit"] in ("celsius", "kelvin")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "21"}]}
    prompt_tokens = api.count_tokens(messages=messages, **settings).input_tokens
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    cluster.settle()
    second = api.with_raw_response.create(messages=messages, max_tokens=1, **settings)
    cached = second.parse().usage.cache_read_input_tokens
    assert int(second.headers["x-warmpod-predicted-tokens"]) == cached >= prompt_tokens - 16


def test_a_forced_tool_call_and_its_next_turn_in_responses(cluster):
    api = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none").responses.with_raw_response
    settings = {"model": "tiny", "tools": [{"type": "function", **FUNCTION, "strict": True}]}
    items = [{"role": "user", "content": text("responses tool")}]
    choice = {"type": "function", "name": "weather"}
    first = api.create(input=items, tool_choice=choice, max_output_tokens=300, temperature=0, **settings).parse()
    [call] = [item for item in first.output if item.type == "function_call"]
    assert call.name == "weather" and json.loads(call.arguments)["unit"] in ("celsius", "kelvin")
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "21"}]
    cluster.settle()
    second = api.create(input=items, max_output_tokens=1, **settings)
    cached = second.parse().usage.input_tokens_details.cached_tokens
    assert int(second.headers["x-warmpod-predicted-tokens"]) == cached >= first.usage.input_tokens - 16


def test_the_routes_that_need_no_engine_work_pass_through(cluster):
    models = cluster.http.get("/v1/models").json()["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [("tiny", 8192), ("alias", 8192)]
    ids = cluster.post("/tokenize", prompt="héllo").body["tokens"]
    assert cluster.post("/detokenize", tokens=ids).body["prompt"] == "héllo"


def test_the_engines_own_errors_come_back(cluster):
    assert cluster.http.post("/v1/completions", json={"model": "other", "prompt": "a"}).status_code == 404
    too_long = cluster.http.post("/v1/completions", json={"prompt": tokens(9000, 0)})
    assert too_long.status_code == 400 and "8192" in too_long.json()["error"]["message"]
    assert cluster.http.post("/v1/chat/completions", content=b"{").status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_engine(cluster, stream):
    """A cluster is settled only when its engines are idle, and these answers would go on for minutes."""
    body = {"prompt": tokens(50, "leave"), "max_tokens": 8000, "ignore_eos": True, "stream": stream, "n": 8}
    if stream:
        with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            assert next(lines).startswith("data: ")
            assert not cluster.status()["settled"]
    else:
        raw = json.dumps(body).encode()

        def late_body():
            """It comes in a packet of its own, which is when a proxy splices it."""
            time.sleep(0.2)
            yield raw

        headers = {"content-type": "application/json", "content-length": str(len(raw))}
        with pytest.raises(httpx.ReadTimeout):
            cluster.http.post("/v1/completions", content=late_body(), headers=headers, timeout=2)
    assert [pod["in_flight"] for pod in cluster.settle()["pods"]] == [0, 0]


def test_200_abandoned_requests_leave_no_load(cluster):
    """The caches hold only a few of them, so most wait in an engine's queue."""
    with ExitStack() as connections:
        for number in range(200):
            body = {"prompt": tokens(20, number), "max_tokens": 8000, "ignore_eos": True, "stream": number % 2 == 0}
            connection = HTTPConnection(httpx.URL(cluster.url).netloc.decode())
            connections.callback(connection.close)
            connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
        wait_for(lambda: sum(pod["in_flight"] for pod in cluster.pods()) == 200, 120, 0.2)
    assert [pod["in_flight"] for pod in cluster.settle()["pods"]] == [0, 0]


def test_a_refusal_passes_the_proxy_although_the_body_was_not_read(cluster):
    reply = cluster.http.post("/v1/completions", content=b" " * (65 << 20))
    assert reply.status_code == 413 and "64.0MiB" in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", [ROUTES[0], *(pytest.param(each, marks=pytest.mark.long) for each in ROUTES[1:])])
def test_long_answers_to_one_warm_prefix_spread_over_the_pods(cluster, path):
    cluster.reset()
    body = bodies("hot" * 150)[path]
    cluster.post(path, **body)
    longer = {name: 200 for name in body if name.startswith("max_")}

    def ask(_):
        return cluster.post(path, **body | longer, ignore_eos=True, settle=False).pod

    with ThreadPoolExecutor(60) as pool:
        assert max(Counter(pool.map(ask, range(60))).values()) <= 42


def test_traffic_takes_serves_haproxy_path(cluster):
    port = httpx.URL(cluster.url).port
    listening = [
        process.name()
        for process in cluster.command.processes()
        if any(each.laddr.port == port and each.status == "LISTEN" for each in process.net_connections())
    ]
    assert set(listening) == {"haproxy"}


def test_the_proxy_collects_a_stream_from_its_pod(cluster):
    def carried_streams():
        return sum(router["carried_streams"] for router in cluster.settle()["routers"])

    before = carried_streams()
    body = {"prompt": "Go on", "max_tokens": 100, "ignore_eos": True, "stream": True}
    reply = cluster.http.post("/v1/completions", json=body, headers={"x-request-id": "carried"})
    assert all(line.startswith("data: ") for line in reply.text.splitlines() if line)
    assert reply.text.endswith("data: [DONE]\n\n")
    assert (reply.headers["x-request-id"], carried_streams()) == ("carried", before + 1)


def test_a_pods_own_port_is_closed_without_the_secret(cluster):
    [server] = [process for process in cluster.command.processes() if process.pid == cluster.pods()[0]["pid"]]
    [address] = [each.laddr for each in server.net_connections() if each.status == "LISTEN"]
    assert address.ip == "127.0.0.1"
    assert httpx.get(f"http://127.0.0.1:{address.port}/v1/models").status_code == 401


def test_the_status_command_prints_each_pods_row(cluster):
    status = cluster.settle()
    table = subprocess.check_output([WARMPOD, "status", "--url", cluster.url], text=True)
    for pod in status["pods"]:
        [row] = [line for line in table.splitlines() if pod["id"] in line]
        assert f"{pod['hbm']['hit_tokens']}/{pod['hbm']['query_tokens']}" in row.split()
    printed = json.loads(subprocess.check_output([WARMPOD, "status", "--url", cluster.url, "--json"]))
    for router in (*status["routers"], *printed["routers"]):
        assert router.pop("cpu_share") >= 0  # the one figure that moves in an idle cluster
    assert printed == status


@pytest.mark.long
def test_a_killed_pod_is_replaced_with_an_empty_cache_and_its_hits_stay_in_the_totals(cluster):
    prompt = tokens(500, "killed")
    victim_id = cluster.complete(prompt).pod
    before = cluster.settle()
    [victim] = [pod for pod in before["pods"] if pod["id"] == victim_id]
    [server] = [process for process in cluster.command.processes() if process.pid == victim["pid"]]
    engine = server.children(recursive=True)
    os.kill(victim["pid"], signal.SIGKILL)
    assert cluster.complete(tokens(20, "meanwhile"), settle=False).pod != victim_id
    wait_for(lambda: f"Pod {victim_id} died: killed by SIGKILL" in " ".join(cluster.status()["problems"]))
    wait_for(lambda: cluster.status()["state"] == "ready", START_S)
    assert not any(process.is_running() and process.status() != "zombie" for process in engine)
    answer = cluster.complete(prompt)
    assert answer.predicted == answer.cached == 0
    assert cluster.settle()["totals"]["hbm"]["hit_tokens"] == before["totals"]["hbm"]["hit_tokens"]
