import asyncio
from collections import Counter

from starlette.responses import Response

from tests.support.fake import eventually, settled

WARM = "a warm prefix that is long enough to be worth following " * 8


async def test_a_shortlist_finds_the_longest_prefix_and_spreads_the_rest(fleet):
    pods = [await fleet.add_pod(f"pod{number}") for number in range(40)]
    for number, pod in enumerate(pods):
        pod.hold(WARM[: 440 if number == 29 else 4 * number])
    routers = [await fleet.add_router(pods=40, routers=2) for _ in range(2)]
    await settled(routers[0])
    reply = await routers[0].post("/v1/completions", json={"prompt": WARM})
    assert (reply.headers["x-warmpod-pod"], reply.headers["x-warmpod-predicted-tokens"]) == ("pod29", "440")
    release = asyncio.Event()

    async def held(request):
        await release.wait()
        return Response()

    for pod in pods:
        pod.answer, pod.received = held, []
    prompts = [f"{number} is cold " * 20 for number in range(120)] + ["together, and cold " * 40] * 3
    requests = []
    for number, prompt in enumerate(prompts):
        requests.append(
            asyncio.create_task(routers[number % 2 * (number < 120)].post("/v1/completions", json={"prompt": prompt}))
        )
        await eventually(lambda: sum(len(pod.received) for pod in pods) == len(requests))
    release.set()
    chosen = [reply.headers["x-warmpod-pod"] for reply in await asyncio.gather(*requests)]
    assert max(Counter(chosen[:120]).values()) <= 8 and len(set(chosen[:120])) >= 35
    assert len(set(chosen[120:])) == 1


async def test_a_new_router_serves_while_it_loads_the_index(fleet, pods, monkeypatch):
    loading = asyncio.Event()

    async def endless(*_):
        loading.set()
        await asyncio.Future()

    await asyncio.gather(*(pod.publisher.flush() for pod in pods))
    monkeypatch.setattr("cluster.index.mirror.Mirror._load_snapshot", endless)
    http = await fleet.add_router(pods=2)
    assert loading.is_set() and (await http.post("/v1/completions", json={"prompt": WARM})).status_code == 200
