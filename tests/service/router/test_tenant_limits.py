"""A tenant's limits, counted over two routers."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import anthropic
import openai
import pytest
from starlette.responses import Response

from cluster.index import accounts
from cluster.router import tenant_limits
from tests.support.fake import eventually, settled

ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture
def clock(monkeypatch):
    """The time by which tokens stop counting. It moves only when a test sets it."""
    clock = SimpleNamespace(now=float(int(time.time())), monotonic=time.monotonic)
    clock.time = lambda: clock.now
    monkeypatch.setattr(tenant_limits, "time", clock)
    monkeypatch.setattr(accounts, "time", clock)
    return clock


async def start(fleet, **limits):
    """Its pod answers a prompt of N bytes as N tokens, of which the body's `hit` are cached."""
    pod = await fleet.add_pod("a", context_tokens=1 << 20)
    pod.turn = asyncio.Event()
    pod.turn.set()

    async def answer(request):
        body = await request.json()
        async with pod.generating(len(body["prompt"]), body.get("hit", 0)) as output:
            output += [0] * body.get("output", 0)
            await pod.turn.wait()
        return Response()

    pod.answer = answer
    settings = {"tenants": {"limited": {"keys": "limited", **limits}, "other": "other"}, "admin_key": "admin"}
    routers = [await fleet.add_router(routers=2, **settings) for _ in range(2)]
    await settled(routers[0], **ADMIN)
    return pod, routers


def ask(http, tokens=10, key="limited", **body):
    body = {"prompt": "a" * tokens, "max_tokens": 1} | body
    return http.post("/v1/completions", json=body, headers={"x-api-key": key})


async def test_requests_at_once_are_counted_over_all_routers(fleet):
    pod, routers = await start(fleet, max_requests=5)
    pod.turn.clear()
    requests = [asyncio.create_task(ask(routers[number % 2])) for number in range(30)]
    await eventually(lambda: sum(each.done() for each in requests) + len(pod.received) == 30)
    while len(pod.received) < 5:  # a place that is about to be given up may have turned the last request away
        requests.append(asyncio.create_task(ask(routers[0])))
        await eventually(lambda: sum(each.done() for each in requests) + len(pod.received) == len(requests))
    refused = await ask(routers[1])
    assert (refused.status_code, refused.headers["x-ratelimit-remaining-requests"]) == (429, "0")
    assert "limit of 5 requests at once" in refused.text
    pod.turn.set()
    assert Counter(reply.status_code for reply in await asyncio.gather(*requests))[200] == 5
    assert (await ask(routers[1], key="other")).headers.get("x-ratelimit-limit-requests") is None


async def test_a_client_that_keeps_to_its_limit_is_never_refused(fleet):
    _, routers = await start(fleet, max_requests=1)
    assert {(await ask(routers[number % 2])).status_code for number in range(40)} == {200}


async def test_a_client_that_leaves_gives_its_place_back(fleet):
    pod, routers = await start(fleet, max_requests=1)
    pod.turn.clear()
    leaving = asyncio.create_task(ask(routers[0]))
    await eventually(lambda: pod.received)
    leaving.cancel()
    await eventually(lambda: not pod.open_requests)
    pod.turn.set()
    assert (await ask(routers[1])).status_code == 200


async def test_cached_tokens_cost_a_tenth_and_output_costs_in_full(fleet, clock):
    _, routers = await start(fleet, tokens_per_minute=10_000)
    await ask(routers[0], 1000, hit=800, output=50)
    await settled(routers[0], **ADMIN)
    probe = await ask(routers[1], 9)
    assert probe.headers["x-ratelimit-limit-tokens"] == "10000"
    assert probe.headers["x-ratelimit-remaining-tokens"] == str(10_000 - (200 + 80 + 50) - (9 + 1))


async def test_retry_after_is_when_the_next_request_gets_in(fleet, clock):
    _, routers = await start(fleet, tokens_per_minute=1000)
    began = clock.now
    for number in range(3):
        clock.now = began + 10 * number
        assert (await ask(routers[number % 2], 400)).status_code == 200
    refused = await ask(routers[1])
    assert (refused.status_code, refused.headers["retry-after"], refused.headers["retry-after-ms"]) == (
        429,
        "40",
        "40000",
    )
    clock.now += 39
    assert (await ask(routers[0])).status_code == 429
    clock.now += 1
    assert (await ask(routers[0])).status_code == 200


@pytest.mark.parametrize(("tokens", "output"), [(1000, 0), (100, 900), (9900, 0), (1000, 24_000)])
async def test_a_tenant_that_offers_three_times_its_limit_gets_its_limit(fleet, clock, tokens, output):
    _, routers = await start(fleet, tokens_per_minute=10_000)
    cost = tokens + output
    requests = 150
    pause_s = 60 * cost / 30_000
    served = 0
    for number in range(requests):
        clock.now += pause_s
        served += (await ask(routers[number % 2], tokens, output=output)).status_code == 200
    assert served == pytest.approx(requests / 3, rel=0.1)


async def test_a_burst_does_not_get_past_the_limit_before_it_is_counted(fleet):
    _, routers = await start(fleet, tokens_per_minute=10_000)
    padding = "a" * 3000  # four bytes a token, as in real text
    burst = [ask(routers[number % 2], prompt=f"{number:<1000}", padding=padding) for number in range(100)]
    served = sum(reply.status_code == 200 for reply in await asyncio.gather(*burst))
    assert 0 < served <= 10


async def test_the_official_clients_read_the_refusal(fleet, clock):
    _, routers = await start(fleet, tokens_per_minute=100)
    await ask(routers[0], 100)
    options = {"api_key": "limited", "max_retries": 0}
    chat = {"model": "fake", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
    async with openai.AsyncOpenAI(base_url=f"{routers[1].base_url}/v1", **options) as client:
        with pytest.raises(openai.RateLimitError, match="100 tokens a minute") as refused:
            await client.chat.completions.create(**chat)
        assert client._parse_retry_after_header(refused.value.response.headers) == 60
    async with anthropic.AsyncAnthropic(base_url=str(routers[1].base_url), **options) as client:
        with pytest.raises(anthropic.RateLimitError) as refused:
            await client.messages.create(**chat)
        assert refused.value.response.headers["anthropic-ratelimit-tokens-remaining"] == "0"


async def test_with_redis_away_each_router_keeps_the_limit_by_itself(fleet, redis_server):
    _, routers = await start(fleet, tokens_per_minute=1000)
    await ask(routers[0], 600)
    await ask(routers[1], 10)
    redis_server.kill()
    assert [(await ask(routers[1], 600)).status_code for _ in range(2)] == [200, 429]
