"""Requests as real clients send them, that vLLM alone would refuse or lacks a route for."""

import gzip
import json

import pytest
from starlette.responses import JSONResponse

from cluster.protocol.pod_info import Cors
from cluster.router.tokenize.media import without_media
from tests.support.fake import settled

GZIP = {"content-encoding": "gzip"}


async def test_a_gzipped_body_is_routed_and_reaches_the_pod_plain(http, pods):
    pods[1].hold("a prompt that b holds")
    await pods[1].publisher.flush()
    await settled(http)
    body = b'{"prompt": "a prompt that b holds"}'
    reply = await http.post("/v1/completions", content=gzip.compress(body), headers=GZIP)
    assert reply.headers["x-warmpod-predicted-tokens"] == "20"
    [(headers, sent)] = pods[1].received
    assert sent == body and "content-encoding" not in headers


async def test_an_encoded_body_that_is_too_large_or_unreadable_is_refused(fleet, pods):
    await settled(http := await fleet.add_router(pods=2, limits={"body": "1MiB"}))
    for content, encoding, code, words in [
        (gzip.compress(bytes(2 << 20)), "gzip", 413, "over the limit"),
        (gzip.compress(b"{}")[:-5], "gzip", 400, "not valid gzip"),
        (b"{}", "gzip", 400, "not valid gzip"),
        (b"{}", "br", 415, "br is not supported"),
    ]:
        reply = await http.post("/v1/completions", content=content, headers={"content-encoding": encoding})
        assert reply.status_code == code and words in reply.text
    assert not any(pod.received for pod in pods)


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        (rb'{"prompt": "cut \ud83d"}', "cut \N{REPLACEMENT CHARACTER}"),
        (rb'{"prompt": "\uDE00 \ud83d\ude00"}', "\N{REPLACEMENT CHARACTER} \N{GRINNING FACE}"),
        (b'{"prompt": "\xed\xa0\xbd"}', "\N{REPLACEMENT CHARACTER}"),
    ],
)
async def test_half_an_emoji_becomes_a_replacement_character(http, pods, raw, text):
    await http.post("/v1/completions", content=raw, headers={"x-warmpod-pod": "a"})
    assert json.loads(pods[0].received[0][1]) == {"prompt": text}


async def test_a_whole_emoji_and_an_escaped_backslash_leave_the_bytes_alone(http, pods):
    raw = rb'{"prompt":  "\ud83d\ude00 \\ud83d"}'
    await http.post("/v1/completions", content=raw, headers={"x-warmpod-pod": "a"})
    assert pods[0].received[0][1] == raw


@pytest.mark.parametrize(
    ("part", "is_media"),
    [
        ({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}}, False),
        ({"type": "of_next_year", "data": "x"}, False),
        ({"type": "text", "text": "x", "image_url": None}, False),
        ({"type": "input_audio", "input_audio": {}}, True),
        ({"video_url": {"url": "x"}}, True),
        ({"type": "prompt_embeds", "data": "x"}, True),
        ({"type": "image", "source": {}}, True),
    ],
)
def test_only_media_is_taken_for_media(part, is_media):
    media_hash = without_media({"messages": [{"role": "system", "content": [part]}]}, "A").media_hash
    assert (media_hash is not None) == is_media


async def test_one_model_can_be_asked_for_by_a_name_with_a_slash(fleet):
    async def listing(request):
        return JSONResponse({"data": [{"id": "other"}, {"id": "org/chat"}]})

    (await fleet.add_pod("a", names=("other", "org/chat"))).answer = listing
    await settled(http := await fleet.add_router())
    assert (await http.get("/v1/models/org/chat")).json() == {"id": "org/chat"}
    assert (await http.get("/v1/models/org")).status_code == 404


async def test_input_tokens_are_counted_and_not_taken_for_a_stored_response(http, pods):
    reply = await http.post("/v1/responses/input_tokens", json={"prompt": "12345"})
    assert reply.json() == {"object": "response.input_tokens", "input_tokens": 5}
    assert (await http.get("/v1/responses/input_tokens")).status_code == 405


@pytest.mark.parametrize(
    ("origins", "allowed"), [(("*",), "*"), (("https://a.test",), "https://a.test"), (("x",), None)]
)
async def test_a_refusal_is_readable_by_the_origins_that_the_engines_allow(fleet, origins, allowed):
    await fleet.add_pod("a", cors=Cors(origins))
    await settled(http := await fleet.add_router(admin_key="admin"), authorization="Bearer admin")
    reply = await http.post("/v1/completions", json={}, headers={"origin": "https://a.test"})
    assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (401, allowed)


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/models/x", "/v1/responses/input_tokens", "/v1/responses/x"]
)
async def test_the_router_answers_a_preflight_by_the_engines_rules(fleet, path):
    pod = await fleet.add_pod("a", cors=Cors(("https://a.test",), ("POST",), ("x-api-key",), credentials=True))
    await settled(http := await fleet.add_router(admin_key="admin"), authorization="Bearer admin")

    async def preflight(origin="https://a.test", method="POST", header="x-api-key"):
        asked = {"access-control-request-method": method, "access-control-request-headers": header}
        return await http.options(path, headers={"origin": origin} | asked)

    allowed = await preflight()
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, "https://a.test")
    assert allowed.headers["access-control-allow-credentials"] == "true"
    for refused in [{"origin": "https://b.test"}, {"method": "DELETE"}, {"header": "x-other"}]:
        assert (await preflight(**refused)).status_code == 400
    assert pod.arrived == []


@pytest.mark.parametrize(
    ("body", "words"), [(b'{"prompt": "a",}', "line 1 column 1"), (b"[]", "is a list"), (b" ", "is empty")]
)
async def test_explain_says_what_is_wrong_with_the_json(http, body, words):
    assert words in (await http.post("/warmpod/explain", content=body)).json()["error"]["message"]


@pytest.mark.parametrize(
    ("system", "is_habit"),
    [
        ("It is 12:0{turn}. You help with billing.", True),
        ("2026-01-0{turn} You help with billing", True),
        ("Request {name}. " + "You answer questions about our billing. " * 20 + "The user is {name}.", True),
        ("You answer questions about our billing, and nothing else. The user is {name}.", False),
        ("You help with billing.", False),
        ("{name} asks you to be {name} today.", False),
    ],
)
async def test_explain_names_a_system_prompt_whose_start_keeps_changing(http, system, is_habit):
    def chat(turn, name):
        text = system.format(turn=turn, name=name)
        return {"messages": [{"role": "system", "content": text}, {"role": "user", "content": "Hello"}]}

    await http.post("/v1/chat/completions", json=chat(1, "Alpha"))
    habit = (await http.post("/warmpod/explain", json=chat(2, "Beta"))).json()["habit"]
    assert (habit and habit["cause"]) == ("changing_system_prompt" if is_habit else None)
