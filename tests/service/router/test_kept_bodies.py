"""A router keeps a body only for as long as its request could still move to another pod."""

import asyncio
import gc
import json
import tracemalloc
from contextlib import AsyncExitStack

import pytest
from starlette.responses import Response

from cluster.router import admission
from tests.support.fake import eventually, settled
from tests.support.stub_engine import stream_of

BODY_BYTES, STREAMS = 1 << 20, 10
BODY = json.dumps({"prompt": "x", "stream": True, "user": "u" * BODY_BYTES}).encode()
EVENT = b"data: {}\n\n"


@pytest.fixture
def kept_bytes():
    """With no collector, as in a router, which seldom runs its own. The tests' pods are in this process too."""

    def measure():
        is_ours = [tracemalloc.Filter(True, "*/cluster/router/*", all_frames=True)]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(is_ours).traces)

    gc.disable()
    tracemalloc.start(4)
    yield measure
    tracemalloc.stop()
    gc.enable()


@pytest.mark.parametrize("begins", [True, False])
async def test_neither_a_running_stream_nor_an_abandoned_request_keeps_its_body(http, pods, kept_bytes, begins):
    async def silent(request):
        await asyncio.Future()

    pods[0].answer = pods[1].answer = stream_of(EVENT, end="hang") if begins else silent
    if begins:
        async with AsyncExitStack() as streams:
            for _ in range(STREAMS):
                await streams.enter_async_context(http.stream("POST", "/v1/completions", content=BODY))
            assert kept_bytes() < BODY_BYTES
    else:
        asking = [asyncio.create_task(http.post("/v1/completions", content=BODY)) for _ in range(STREAMS)]
        await eventually(lambda: sum(pod.open_requests for pod in pods) == STREAMS)
        assert kept_bytes() > STREAMS * BODY_BYTES
        for request in asking:
            request.cancel()
    await settled(http)
    assert kept_bytes() < BODY_BYTES


async def test_requests_wait_while_the_kept_bodies_are_at_their_bound_and_begun_streams_do_not_count(
    fleet, http, pods, monkeypatch
):
    monkeypatch.setattr(admission, "ADMITTED_BYTES", 3 * BODY_BYTES)
    answers = asyncio.Queue()

    async def when_told(request):
        return await (await answers.get())(request)

    async def whole(request):
        return Response()

    pods[0].answer = pods[1].answer = when_told
    asking = [asyncio.create_task(http.post("/v1/completions", content=BODY)) for _ in range(5)]

    def counts():
        return sum(len(pod.received) for pod in pods), fleet.routers[0].handler.queues.waiting

    await eventually(lambda: counts() == (3, 2))
    answers.put_nowait(stream_of(EVENT, end="hang"))
    await eventually(lambda: counts() == (4, 1))
    answers.put_nowait(whole)
    await eventually(lambda: counts() == (5, 0))
    for request in asking:
        request.cancel()
    await settled(http)
