import asyncio
import gc
import json
import threading
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.config.settings import Limits
from cluster.router.checks import json_counts as census
from cluster.router.checks import uploads
from cluster.router.refusal import Refusal
from cluster.router.tokenize.renderer import TooLong
from tests.support import heavy
from tests.support.fake import ByteRenderer, eventually, settled

TEXT = st.text('a",\\[{\N{FOR ALL}', max_size=6)  # in UTF-16, half of the last is a quote
VALUES = st.recursive(TEXT | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))
LONG = "A sentence. " * 30_000


def count_values(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_values, value.values()))
    return 1 + sum(map(count_values, value)) if isinstance(value, list) else int(isinstance(value, str))


@given(VALUES, st.integers(1, 9), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]))
def test_values_are_counted_exactly_whatever_the_strings_hold(value, slice_bytes, encoding):
    raw, values = json.dumps([[value]], ensure_ascii=False).encode(encoding), count_values([[value]])
    with mock.patch.object(census, "SLICE_BYTES", slice_bytes):
        census.check_counts(raw, Limits(values=values))
        with pytest.raises(Refusal, match="strings, lists and objects"):
            census.check_counts(raw, Limits(values=values - 1))


def encoded(path, **body):
    return lambda: (path, json.dumps(body).encode())


REFUSED = {
    "messages": (lambda: heavy.many_messages(200_000), "400000 strings, lists and objects"),
    "tools": (lambda: heavy.many_tools(50_000), "400000 strings, lists and objects"),
    "ids": (lambda: heavy.many_ids(3_000_000), "2097152 tokens"),
    "fewer messages": (lambda: heavy.many_messages(20_001), "20000 messages"),
    "fewer tools": (lambda: heavy.many_tools(4097), "4096 tools"),
    "fewer ids": (lambda: heavy.many_ids(100_000), "maximum context length is 1000 tokens"),
    "text": (lambda: heavy.plain_text(1 << 20), "maximum context length is 1000 tokens"),
    "one of a batch": (encoded(heavy.COMPLETION, prompt=["a", LONG]), "maximum context length"),
    "a tool's result": (
        encoded("/v1/messages", messages=[{"role": "user", "content": [{"type": "tool_result", "content": LONG}]}]),
        "maximum context length",
    ),
    "text to tokenize": (encoded("/tokenize", prompt=LONG * 7), "2097152 tokens"),
}


@pytest.mark.parametrize("name", REFUSED)
async def test_what_cannot_fit_is_refused_by_name_and_reaches_neither_renderer_nor_pod(http, pods, monkeypatch, name):
    (make, cause), calls = REFUSED[name], mock.AsyncMock(return_value=[])
    monkeypatch.setattr(ByteRenderer, "calls", calls)
    path, raw = make()
    reply = await http.post(path, content=raw)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert not calls.called and [pod.received for pod in pods] == [[], []]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (heavy.COMPLETION, {"prompt": LONG, "truncate_prompt_tokens": 100}),
        (heavy.COMPLETION, {"prompt": [LONG[:900]] * 400}),
        ("/v1/responses", {"input": LONG, "truncation": "auto"}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": LONG}]}),
        (heavy.CHAT, {"messages": [{"role": "assistant", "content": f"<think>{LONG}</think>"}]}),
        (heavy.CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": LONG}}]}]}),
    ],
    ids=["truncated", "a batch", "truncated response", "only counted", "reasoning", "an image"],
)
async def test_a_large_body_that_may_fit_is_left_to_the_engine(http, path, body):
    assert (await http.post(path, json=body)).status_code == 200


async def test_a_long_agent_session_is_within_the_limits(fleet):
    call = {"type": "tool_use", "id": "1", "name": "edit", "input": {"path": "a", "old": "b", "new": "c"}}
    answer = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": "Now."}, call]
    result = [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Done."}]}]
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string", "description": "d"} for n in range(20)}}
    body = {
        "messages": [{"role": "assistant", "content": answer}, {"role": "user", "content": result}] * 5000,
        "tools": [{"name": f"tool{n}", "description": "d", "input_schema": schema} for n in range(500)],
    }
    await fleet.add_pod("a", context_tokens=1 << 21)
    http = await fleet.add_router()
    await settled(http)
    assert (await http.post("/v1/messages", json=body)).status_code == 200


async def test_a_large_body_that_rendering_finds_too_long_gets_the_engines_words_and_no_pod(http, pods, monkeypatch):
    monkeypatch.setattr(ByteRenderer, "calls", mock.AsyncMock(side_effect=TooLong("the engine's words")))
    reply = await http.post(heavy.CHAT, json={"messages": [{"role": "assistant", "content": LONG}]})
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "the engine's words")
    assert [pod.received for pod in pods] == [[], []]


async def test_others_are_rendered_while_a_large_body_is_and_status_counts_it_as_waiting(http, monkeypatch):
    begun, release, calls = threading.Event(), threading.Event(), ByteRenderer.calls

    async def slow_if_marked(renderer, path, raw, *arguments):
        if b"slow" in raw:
            begun.set()
            release.wait()
        return await calls(renderer, path, raw, *arguments)

    monkeypatch.setattr(ByteRenderer, "calls", slow_if_marked)
    slow = asyncio.create_task(http.post(heavy.COMPLETION, json={"prompt": "slow", "image": LONG}))
    try:
        await eventually(begun.is_set)
        for body in ({"prompt": "small"}, {"prompt": "large too", "image": LONG}):
            assert (await http.post(heavy.COMPLETION, json=body)).status_code == 200
        assert (await http.get("/warmpod/status")).json()["routers"][0]["waiting"] == 1
    finally:
        release.set()
    assert (await slow).status_code == 200


async def test_large_uploads_are_bounded_together_and_small_ones_go_on(fleet, pods, monkeypatch):
    monkeypatch.setattr(uploads, "READING_BYTES", 0)
    http, go_on = await fleet.add_router(pods=2, limits={"body": "1MiB"}), asyncio.Event()
    await settled(http)
    raw = json.dumps({"prompt": "a", "image": "a" * 900_000}).encode()

    async def slowly():
        yield raw[:-1]
        await go_on.wait()
        yield raw[-1:]

    first = asyncio.create_task(http.post(heavy.COMPLETION, content=slowly()))
    await eventually(lambda: fleet.routers[0].handler.reader.uploads._reading_bytes == len(raw) - 1)
    assert (await http.post(heavy.COMPLETION, content=raw)).status_code == 429
    assert (await http.post(heavy.COMPLETION, json={"prompt": "a"})).status_code == 200
    go_on.set()
    assert [(await each).status_code for each in (first, http.post(heavy.COMPLETION, content=raw))] == [200, 200]


@pytest.mark.parametrize("name", ["messages", "fewer messages", "text"])
async def test_a_refused_body_is_freed_without_the_garbage_collector(http, name):
    path, raw = REFUSED[name][0]()
    gc.disable()
    tracemalloc.start(5)
    try:
        assert (await http.post(path, content=raw)).status_code == 400
        await http.get("/health")
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/h11/*", all_frames=True)])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sum(each.size for each in ours.statistics("filename")) < len(raw) / 2
