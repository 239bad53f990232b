"""The access log and the recent list."""

import json

import pytest
from starlette.responses import JSONResponse

from cluster.protocol.summary import SUMMARY_HEADER, Summary, as_event, as_header
from tests.support.fake import settled
from tests.support.stub_engine import stream_of

SUMMARY = Summary(90, 80, 7, queue_s=1, prefill_s=2, decode_s=3, miss="never_seen")
EVENT = b'data: {"text": ": warmpod-summary\\n: {}"}\n\n'
ONE, ADMIN = {"authorization": "Bearer key"}, {"authorization": "Bearer admin"}


@pytest.fixture
async def logged(fleet, tmp_path):
    pod = await fleet.add_pod("a", names=("chat",))
    http = await fleet.add_router(access_log=str(tmp_path / "log"), tenants={"one": "key"}, admin_key="admin")
    await settled(http, **ADMIN)

    async def lines():
        await settled(http, **ADMIN)
        found = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
        assert (await http.get("/warmpod/overview", headers=ADMIN)).json()["recent"] == found[::-1]
        return found

    return pod, http, lines


async def plain(request):
    return JSONResponse({}, headers={SUMMARY_HEADER: as_header(SUMMARY)})


@pytest.mark.parametrize("answer", [plain, stream_of(EVENT, as_event(SUMMARY) + EVENT)], ids=["plain", "stream"])
async def test_a_line_has_the_pods_figures_and_the_client_sees_none_of_them(logged, answer):
    pod, http, lines = logged
    pod.answer = answer
    reply = await http.post("/v1/completions", json={"prompt": "a secret"}, headers=ONE | {"x-request-id": "mine"})
    assert reply.content in (b"{}", 2 * EVENT) and SUMMARY_HEADER not in reply.headers
    [line] = await lines()
    assert line["request_id"] == "mine" == pod.received[0][0]["x-request-id"]
    wanted = {"tenant": "one", "model": "chat", "pod": "a", "reason": "load", "status": 200, "error": None}
    wanted |= {"prompt_tokens": 90, "cached_tokens": 80, "output_tokens": 7, "prefill_s": 2, "decode_s": 3}
    assert line | wanted == line and line["queue_s"] > 1 and "secret" not in str(line)


async def test_failed_requests_have_lines_too_under_the_clients_own_ids(logged):
    pod, http, lines = logged

    async def refuse(request):
        return JSONResponse({"error": "a secret is too long"}, status_code=400)

    for name, headers, pod.answer in [
        ("keyless", {}, plain),
        ("bad", ONE, refuse),
        ("cut", ONE, stream_of(EVENT, end="break")),
    ]:
        await http.post("/v1/completions", json={"prompt": "a secret"}, headers=headers | {"x-request-id": name})
    found = await lines()
    assert [(line["request_id"], line["tenant"], line["status"], line["pod"]) for line in found] == [
        ("keyless", None, 401, None),
        ("bad", "one", 400, "a"),
        ("cut", "one", 200, "a"),
    ]
    assert all(line["error"] for line in found) and "secret" not in str(found)
    assert (await http.get("/warmpod/overview?request=bad", headers=ADMIN)).json()["recent"] == [found[1]]


async def test_a_client_that_leaves_has_a_line(logged):
    pod, http, lines = logged
    pod.answer = stream_of(EVENT, end="hang")
    async with http.stream("POST", "/v1/completions", json={"prompt": "a"}, headers=ONE) as reply:
        await anext(reply.aiter_raw())
    assert [line["error"] for line in await lines()] == ["The client left."]
