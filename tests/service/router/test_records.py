"""The access log and the recent list."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse

from cluster.cli.table import print_status
from cluster.protocol.summary import SUMMARY_HEADER, Summary, as_event, as_header
from tests.service.router.test_split import LONG, add_role
from tests.support.fake import eventually, settled
from tests.support.stub_engine import cut, stream_of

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
        listed = [line for line in found[::-1] if line["route"] == "/v1/completions"]
        assert (await http.get("/warmpod/overview", headers=ADMIN)).json()["recent"] == listed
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
    assert [line["outcome"] for line in found] == ["invalid", "invalid", "error"]
    assert found[2]["error"] == "The pod failed in the middle of this answer."
    assert all(line["error"] for line in found) and "secret" not in str(found)
    assert (await http.get("/warmpod/overview?request=bad", headers=ADMIN)).json()["recent"] == [found[1]]


async def test_a_client_that_leaves_has_a_line(logged):
    pod, http, lines = logged
    pod.answer = stream_of(EVENT, end="hang")
    async with http.stream("POST", "/v1/completions", json={"prompt": "a"}, headers=ONE) as reply:
        await anext(reply.aiter_raw())
    assert [(line["outcome"], line["error"]) for line in await lines()] == [("left", "The client left.")]


async def ask(http, request_id="any", headers=ONE, **fields):
    body = {"prompt": "a secret"} | fields
    return await http.post("/v1/completions", json=body, headers=headers | {"x-request-id": request_id})


async def overview(http, **choice):
    return (await http.get("/warmpod/overview", params=choice, headers=ADMIN)).json()


def refusing(status, message, **details):
    async def answer(request):
        return JSONResponse({"error": {"message": message, "code": status} | details}, status)

    return answer


async def test_an_engines_refusal_gets_its_own_cause_and_none_of_the_engines_words(logged):
    pod, http, lines = logged
    invalid = "1 validation error:\n  {'input': \"This model's maximum context length is a secret\"}"
    in_stream = b'data: {"error": {"message": "a secret", "param": "logprobs", "code": 400}}\n\n'
    anthropics = b'event: error\ndata: {"type":"error","error":{"type":"internal_error","message":"a secret"}}\n\n'
    cases = [
        (refusing(400, "This model's maximum context length is 8 tokens. a secret"), "longer than the model's context"),
        (refusing(400, "max_tokens=99 cannot be greater than max_model_len=8."), "asks for more output"),
        (refusing(404, "The model `secret` does not exist."), "serves no model of this name"),
        (refusing(400, '"auto" tool choice requires a secret'), "`--enable-auto-tool-choice`"),
        (refusing(400, "temperature must be non-negative, got a secret"), "the request's `temperature`"),
        (refusing(400, invalid, param="body.logit_bias.secret"), "the request's `logit_bias`"),
        (refusing(400, invalid, param="body.secret"), "does not have the form"),
        (refusing(422, "secret", param="secret", type="secret"), "refused the request with 422"),
        (refusing(400, "secret" * 20_000), "refused the request with 400"),
        (stream_of(EVENT + in_stream), "the request's `logprobs`"),
        (stream_of(EVENT, anthropics), "failed with 500"),
        (refusing(500, "a secret"), "failed with 500"),
    ]
    for pod.answer, _ in cases:
        await ask(http)
    found = await lines()
    assert [cause for (_, cause), line in zip(cases, found, strict=True) if cause not in line["error"]] == []
    assert [line["outcome"] for line in found] == 10 * ["invalid"] + 2 * ["error"]
    assert "secret" not in str(found) + str(await overview(http))


async def test_an_answer_that_quotes_an_error_is_none(logged):
    pod, http, lines = logged
    pod.answer = stream_of(b"data: %s\n\n" % json.dumps({"text": 'data: {"error": {"code": 400}}'}).encode())
    await ask(http)
    assert [(line["outcome"], line["error"]) for line in await lines()] == [("answered", None)]


async def test_what_the_engine_would_say_of_a_body_to_count_goes_only_to_the_client(fleet, logged, monkeypatch):
    _, http, lines = logged

    async def refusal(*_):
        return "It quotes a secret."

    monkeypatch.setattr(fleet.routers[0].handler.reader.renderer, "refusal", refusal)
    reply = await http.post("/v1/responses/input_tokens", json={"input": 5}, headers=ONE)
    assert reply.json()["error"]["message"].endswith("It quotes a secret.")
    assert [line["error"] for line in await lines()] == ["The engine would refuse this body at /v1/responses."]


async def test_the_time_on_a_pod_that_failed_is_not_called_a_queue(fleet, logged):
    pod, http, lines = logged
    other = await fleet.add_pod("b", names=("chat",))
    await settled(http, **ADMIN)

    async def fail_slowly(request):
        pod.answer = other.answer = plain
        await asyncio.sleep(0.5)
        await cut(request)

    pod.answer = other.answer = fail_slowly
    await ask(http)
    await ask(http)
    retried, undisturbed = await lines()
    assert (retried["retries"], undisturbed["retry_s"]) == (1, None)
    in_our_queue_s = retried["queue_s"] - SUMMARY.queue_s
    assert retried["retry_s"] >= 0.5 and 0 < in_our_queue_s <= retried["total_s"] - retried["retry_s"]


async def test_calls_that_run_no_model_are_logged_but_push_no_request_out_of_the_list(logged):
    _, http, lines = logged
    await ask(http, "real")
    for headers in 10 * [ONE, {}]:
        await http.get("/v1/models", headers=headers)
        await http.post("/v1/messages/count_tokens", json={"messages": []}, headers=headers)
    assert len(await lines()) == 41
    view = await overview(http)
    assert [each["request_id"] for each in view["recent"]] == ["real"]
    assert (view["outcomes"], view["problems"]) == ({"answered": 1}, [])


async def test_many_failures_are_a_problem_until_requests_succeed_again(logged):
    pod, http, lines = logged
    pod.answer = refusing(404, "The model `x` does not exist.")
    for _ in range(4):
        await ask(http, "bad")
    await lines()
    assert (await overview(http))["problems"] == []
    await ask(http, "keyless", headers={})
    await lines()
    cause = "The engine serves no model of this name."
    assert (await overview(http))["problems"] == [f"5 of the last 5 requests failed, 4 of them with: {cause}"]
    pod.answer = plain
    for _ in range(50):
        await ask(http)
    await settled(http, **ADMIN)
    view = await overview(http, errors=1)
    assert (view["problems"], view["outcomes"]) == ([], {"answered": 50, "invalid": 5})
    assert [each["request_id"] for each in view["recent"]] == ["keyless", *4 * ["bad"]]


async def test_batch_work_that_is_turned_away_is_no_problem(logged):
    pod, http, lines = logged
    pod.answer = refusing(429, "Full.")
    for tier, problems in (("flex", 0), ("default", 1)):
        for _ in range(5):
            await ask(http, service_tier=tier)
        await lines()
        assert len((await overview(http))["problems"]) == problems


async def test_an_id_is_found_by_its_start_and_a_whole_id_comes_first(logged):
    _, http, _ = logged
    for request_id in ("job", "a-job", *(f"job-{number}" for number in range(35))):
        await ask(http, request_id)
    await settled(http, **ADMIN)
    found = [each["request_id"] for each in (await overview(http, request="job"))["recent"]]
    assert found == ["job", *(f"job-{number}" for number in range(34, 5, -1))]


async def test_any_router_finds_a_running_request_and_lists_it_once_when_it_ends(fleet, logged):
    pod, http, _ = logged
    other_router = await fleet.add_router(tenants={"one": "key"}, admin_key="admin")
    may_answer = asyncio.Event()

    async def slow(request):
        await may_answer.wait()
        return await plain(request)

    async def find(part):
        view = await overview(other_router, request="slow")
        return view[part] and view

    pod.answer = slow
    asking = asyncio.create_task(ask(http, "slow-1", user="ann"))
    await eventually(lambda: pod.received)
    [running] = (await eventually(lambda: find("running")))["running"]
    assert running | {"request_id": "slow-1", "tenant": "one", "class": "standard", "user": "ann"} == running
    assert running["total_s"] > 0 and "secret" not in str(running)
    may_answer.set()
    await asking
    assert (await eventually(lambda: find("recent")))["running"] == []


async def test_advice_names_the_tenants_and_the_request_that_lost_the_most(fleet, capsys):
    pod = await fleet.add_pod("a")
    http = await fleet.add_router(tenants={"one": "key", "two": "other"}, admin_key="admin")
    await settled(http, **ADMIN)

    async def answer(request):
        lost = json.loads(pod.received[-1][1])["lost"]
        counts = {"requests": 1, "computed": {"never_seen": 900}, "habits": {"changing_system_prompt": lost}}
        return JSONResponse({}, headers={SUMMARY_HEADER: as_header(Summary(900, 0, 1, counts=counts))})

    pod.answer = answer
    await ask(http, "worst", lost=500)
    for lost in (400, 300, 0):
        await ask(http, headers={"authorization": "Bearer other"}, lost=lost)
    print_status(await settled(http, **ADMIN))
    assert "(1,200 tokens: 700 of two, 500 of one)" in capsys.readouterr().out
    [advice] = (await overview(http))["advice"]
    assert advice["example"] == {"request_id": "worst", "tenant": "one", "tokens": 500}


async def test_the_time_on_a_prefill_pod_that_failed_is_neither_queue_nor_prefill(fleet):
    async def fail_slowly(request):
        await asyncio.sleep(0.5)
        await cut(request)

    (await add_role(fleet, "p", "prefill")).answer = fail_slowly
    (await add_role(fleet, "d", "decode")).answer = plain
    http = await fleet.add_router(pods=2, split_tokens=100)
    await settled(http)
    await ask(http, prompt=LONG)
    await settled(http)
    [line] = (await overview(http))["recent"]
    assert line["retry_s"] >= 0.5 and line["prefill_s"] == SUMMARY.prefill_s
    assert 0 < line["queue_s"] - SUMMARY.queue_s <= line["total_s"] - line["retry_s"]
