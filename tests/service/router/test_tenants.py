import json

import pytest
from starlette.responses import JSONResponse

from cluster.prefix.keys import Prompt, prompt_keys
from tests.support.fake import LAYOUT, digest, settled

SETTINGS = {"pods": 2, "tenants": {"one": ["1", "also"], "two": "2"}, "api_key": "plain", "admin_key": "admin"}
TEXT = "what one tenant asked, at some length"


async def router(fleet, **more):
    http = await fleet.add_router(**SETTINGS | more)
    await settled(http, authorization="Bearer admin")
    return http


async def test_a_tenants_prefix_is_found_for_its_own_keys_alone(fleet, pods):
    pods[0].publisher.holdings[0].store(0, prompt_keys(Prompt(list(TEXT.encode()), "one@"), LAYOUT.scheme, digest))
    await pods[0].publisher.flush()
    http = await router(fleet)
    replies = [
        await http.post("/v1/completions", json={"prompt": TEXT}, headers={"x-api-key": key})
        for key in ("1", "also", "2", "plain", "admin", "none")
    ]
    assert [reply.headers.get("x-warmpod-predicted-tokens") for reply in replies] == ["36", "36", "0", "0", "0", None]
    assert (await http.get("/warmpod/status", headers={"x-api-key": "1"})).status_code == 403


async def test_with_only_tenants_keys_the_admin_routes_are_closed(fleet):
    http = await fleet.add_router(tenants={"one": "1"})
    assert [(await http.get(path)).status_code for path in ("/warmpod/status", "/v1/models")] == [401, 401]


STEERING = '{"prompt": "a", "kv_transfer_params": {"prompt_token_ids": [1]}, "top_k": 3}'
SPELLINGS = {
    "plainly": STEERING.encode(),
    "with escapes": STEERING.replace("kv_", "\\u006bv_").encode(),
    "twice": STEERING.replace("3}", '3, "kv_transfer_params": null}').encode(),
    "in UTF-16": STEERING.encode("utf-16"),
    "after a mark": STEERING.encode("utf-8-sig"),
    "beside NaN": STEERING.replace("[1]", "NaN").encode(),
    "among extras": b'{"prompt": "a", "vllm_xargs": {"kv_cache_report_mode": "full"}, "top_k": 3}',
}


@pytest.mark.parametrize("way", SPELLINGS)
async def test_fields_and_headers_that_steer_the_engine_do_not_reach_it(http, pods, way):
    sent = {"X-Data-Parallel-Rank": "1", "X-WARMPOD-Secret": "mine", "x-warmpod-hints": "[]"}
    assert (await http.post("/v1/completions", content=SPELLINGS[way], headers=sent)).status_code == 200
    [(headers, body)] = pods[0].received
    assert {"vllm_xargs": {}} | json.loads(body) == {"prompt": "a", "top_k": 3, "vllm_xargs": {}} and b"kv_" not in body
    assert "x-data-parallel-rank" not in headers and headers.getlist("x-warmpod-token") == list(pods[0].token.values())


async def test_a_stored_response_is_reached_through_any_router_by_its_own_tenant_alone(fleet, pods):
    async def answer(request):
        return JSONResponse({"id": json.loads(await request.body() or "{}").get("request_id")})

    pods[0].answer = pods[1].answer = answer
    first, second = [await router(fleet, stored_responses=9) for _ in range(2)]
    for _ in range(2):
        made = await first.post("/v1/responses", json={"input": "a", "request_id": "mine"}, headers={"x-api-key": "1"})
        name, pod = made.json()["id"], made.headers["x-warmpod-pod"]
        for key, expected in (("also", pod), ("2", None)):
            replies = [
                await second.post("/v1/responses", json={"previous_response_id": name}, headers={"x-api-key": key}),
                await second.get(f"/v1/responses/{name}", headers={"x-api-key": key}),
                await second.post(f"/v1/responses/{name}/cancel", headers={"x-api-key": key}),
            ]
            assert [reply.headers.get("x-warmpod-pod") for reply in replies] == [expected] * 3
        assert all(reply.status_code == 404 and "history" in reply.text for reply in replies)
    forged = await second.get(f"/v1/responses/{name.replace(f'_{pod}_', '_other_')}", headers={"x-api-key": "1"})
    assert forged.status_code == 404


async def test_with_no_store_the_error_says_to_send_the_history(http, pods):
    reply = await http.post("/v1/responses", json={"input": "a", "previous_response_id": "resp_1"})
    assert reply.status_code == 400 and "history" in reply.json()["error"]["message"]
    assert "history" in (await http.get("/v1/responses/resp_1")).text and not pods[0].received
