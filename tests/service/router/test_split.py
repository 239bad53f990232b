"""Which requests a router sends to a prefill pod first, and what it tells the two pods."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse, Response

from cluster.protocol.hints import decode_hints
from cluster.protocol.pod_api import HINTS_HEADER
from tests.service.router.test_peers import add_peer, save
from tests.support.fake import eventually, settled, status
from tests.support.stub_engine import cut

LONG = "".join(f"line {number} of a long prompt. " for number in range(20))


async def prefilled(request):
    await request.state.pod.prefill(len(LONG))
    return Response()


async def add_role(fleet, name, role, **changes):
    pod = await add_peer(fleet, name, role=role, **changes)
    if role == "prefill":
        pod.answer = prefilled
    return pod


async def start(fleet, *pods):
    for pod in pods:
        await pod.publisher.flush()
    http = await fleet.add_router(pods=len(pods), split_tokens=100)
    await settled(http)
    return http


@pytest.fixture
async def pair(fleet):
    prefill, decode = await add_role(fleet, "p", "prefill"), await add_role(fleet, "d", "decode")
    return await start(fleet, prefill, decode), prefill, decode


async def legs(http, prompt=LONG, path="/v1/completions", headers=(), **body):
    reply = await http.post(path, json={"prompt": prompt} | body, headers=dict(headers))
    assert reply.status_code == 200, reply.text
    return reply.headers.get("x-warmpod-prefill-pod"), reply.headers["x-warmpod-pod"]


def hints_of(pod):
    return decode_hints(pod.received[-1][0][HINTS_HEADER])


async def test_a_long_cold_prompt_is_computed_by_the_prefill_pod_and_restored_by_the_decode_pod(pair):
    http, prefill, decode = pair
    explained = (await http.post("/warmpod/explain", json={"prompt": LONG})).json()
    assert (explained["prefill_pod"], explained["pod"], explained["reason"]) == ("p", "d", "split")
    assert await legs(http) == ("p", "d")
    assert hints_of(prefill).decode_url == decode.publisher.info.url
    hints = hints_of(decode)
    assert (hints.reason, hints.predicted_tokens, hints.prefilled) == ("split", 0, True)
    assert (hints.scheduler_hints.sources, hints.scheduler_hints.max_cached_tokens) == (["p:1"], 0)
    assert [pod["role"] for pod in (await settled(http))["pods"]] == ["decode", "prefill"]


@pytest.mark.parametrize(
    "asked",
    [
        {"prompt": LONG[:99]},
        {"skip_reading_prefix_cache": True},
        {"use_beam_search": True},
        {"path": "/v1/embeddings"},
        {"path": "/tokenize"},
        {"headers": {"x-warmpod-pod": "d"}},
    ],
    ids=str,
)
async def test_what_a_prefill_pod_cannot_help_with_goes_straight_to_a_decode_pod(pair, asked):
    http, prefill, _ = pair
    assert await legs(http, **asked) == (None, "d") and not prefill.received


async def test_a_turn_that_is_mostly_cached_anywhere_in_the_fleet_uses_no_prefill_pod(pair):
    http, prefill, decode = pair
    save(prefill, LONG[:-50])
    await prefill.publisher.flush()
    await settled(http)
    assert await legs(http) == (None, "d") and hints_of(decode).scheduler_hints.sources == ["p:1"]


async def test_a_prompt_is_not_split_if_the_prefill_pod_would_compute_more_than_it_spares(pair):
    http, _, decode = pair
    decode.hold(LONG[:-120])
    await decode.publisher.flush()
    await settled(http)
    assert await legs(http) == (None, "d")


async def test_the_prefill_pod_with_the_longest_prefix_computes_and_its_hit_is_the_requests(fleet):
    async def with_a_hit(request):
        await request.state.pod.prefill(len(LONG), hit_tokens=196)
        return Response()

    pods = [await add_role(fleet, f"p{number}", "prefill") for number in range(20)]
    decode = await add_role(fleet, "d", "decode")
    pods[7].hold(LONG[:200])
    pods[7].answer = with_a_hit
    assert await legs(await start(fleet, *pods, decode)) == ("p7", "d")
    assert (hints_of(decode).predicted_tokens, hints_of(decode).scheduler_hints.max_cached_tokens) == (200, 196)


@pytest.mark.parametrize("fault", ["breaks", "refuses", "is gone"])
async def test_the_decode_pod_computes_if_the_prefill_pod_fails(pair, fault):
    async def answer(request):
        if fault == "breaks":
            await cut(request)
        return Response(status_code=400)

    http, prefill, decode = pair
    prefill.answer = answer
    if fault == "is gone":
        await prefill.stop()
    assert await legs(http) == (None, "d")
    hints = hints_of(decode)
    assert (hints.prefilled, hints.scheduler_hints.sources, hints.scheduler_hints.max_cached_tokens) == (False, [], 0)


async def test_a_second_decode_pod_restores_from_the_same_prefill(fleet):
    async def break_once(request):
        if sum(len(pod.received) for pod in decodes) == 1:
            await cut(request)
        return JSONResponse({})

    prefill = await add_role(fleet, "p", "prefill")
    decodes = [await add_role(fleet, name, "decode") for name in ("d0", "d1")]
    for pod in decodes:
        pod.answer = break_once
    assert (await legs(await start(fleet, prefill, *decodes)))[0] == "p" and len(prefill.received) == 1
    assert [hints_of(pod).scheduler_hints.sources for pod in decodes] == [["p:1"], ["p:1"]]


async def test_prompts_in_prefill_spread_over_the_decode_pods_and_leave_no_load_when_abandoned(fleet):
    async def hang(request):
        await asyncio.Future()

    prefill = await add_role(fleet, "p", "prefill")
    prefill.answer = hang
    http = await start(fleet, prefill, *[await add_role(fleet, name, "decode") for name in ("d0", "d1")])
    requests = [asyncio.create_task(legs(http, f"{number} {LONG}")) for number in range(4)]
    await eventually(lambda: len(prefill.received) == 4)
    assert [pod["in_flight"] for pod in (await status(http))["pods"]] == [2, 2, 4]
    for request in requests:
        request.cancel()
    assert [pod["in_flight"] for pod in (await settled(http))["pods"]] == [0, 0, 0]


async def test_a_prefill_pod_stores_no_response(pair):
    http, prefill, decode = pair
    await legs(http, path="/v1/responses", store=True, background=True)
    bodies = [json.loads(pod.received[0][1]) for pod in (prefill, decode)]
    assert [(body["store"], body["background"]) for body in bodies] == [(False, False), (True, True)]


async def test_a_prefill_pod_answers_while_no_other_pod_is_ready(fleet):
    prefill = await add_peer(fleet, "p", role="prefill")
    assert await legs(await start(fleet, prefill)) == (None, "p") and not hints_of(prefill).decode_url


async def test_a_pod_with_no_role_computes_for_a_decode_pod_and_for_itself(fleet):
    both, decode = await add_peer(fleet, "both"), await add_role(fleet, "d", "decode")
    both.answer = prefilled
    http = await start(fleet, both, decode)
    assert {await legs(http, f"{number} {LONG}") for number in range(6)} <= {(None, "both"), ("both", "d")}
    assert decode.received


async def test_pods_that_turn_out_to_have_other_caches_are_not_paired_and_status_says_so(fleet):
    prefill = await add_role(fleet, "p", "prefill", peer_space="other")
    http = await start(fleet, prefill, await add_role(fleet, "d", "decode"))
    assert await legs(http) == (None, "d")
    assert any("No prompt is split for the prefill pod p" in each for each in (await status(http))["problems"])
