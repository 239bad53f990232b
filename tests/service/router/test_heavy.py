"""Requests that cost more than one plain one, and those that may have harmed a pod."""

import asyncio

import pytest
from starlette.responses import Response

from cluster.config.settings import Config
from cluster.router.admission import AdmissionQueue, QueuedRequest
from cluster.router.checks.weight import weigh
from cluster.router.refusal import Refusal
from tests.support.fake import eventually, settled
from tests.support.stub_engine import stream_of

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"


@pytest.mark.parametrize(
    ("path", "body", "weight"),
    [
        (COMPLETION, {"prompt": [1, 2, 3]}, 1),
        (COMPLETION, {"prompt": "a", "logprobs": 2}, 1),
        (COMPLETION, {"prompt": ["a", "b"], "n": "8"}, 16),
        (COMPLETION, {"prompt": "a", "n": 10, "logprobs": 19}, 30),
        (COMPLETION, {"prompt": "a", "prompt_logprobs": 19}, 3),
        (CHAT, {"messages": [{}] * 50, "logprobs": True, "top_logprobs": 19}, 3),
        (CHAT, {"messages": [], "n": 4096}, 64),
        ("/v1/embeddings", {"input": ["a"] * 40}, 10),
    ],
)
def test_a_request_weighs_its_sequences_and_logprobs_up_to_a_whole_pod(path, body, weight):
    assert weigh(path, body, slots=64) == weight


class Crowd:
    """Requests at a queue of 40 slots, each inside until it is told to leave."""

    def __init__(self, **settings):
        self.queue, self.inside, self.refused, self.tasks = (
            AdmissionQueue(Config(model="m", **settings), lambda: 40),
            [],
            [],
            {},
        )

    async def _stay(self, name, tenant, weight, options):
        try:
            async with self.queue.admission(QueuedRequest(tenant, weight, 0, **options)):
                self.inside.append(name)
                await asyncio.Future()
        except Refusal:
            self.refused.append(name)

    async def come(self, *names, tenant=None, weight=1, **options):
        self.tasks |= {name: asyncio.create_task(self._stay(name, tenant, weight, options)) for name in names}
        await self._turns()

    async def leave(self, *names):
        for name in names:
            self.inside.remove(name)
            self.tasks[name].cancel()
        await self._turns()

    async def _turns(self):
        for _ in range(10):
            await asyncio.sleep(0)


async def test_heavy_requests_wait_by_their_weight_and_plain_ones_pass_them():
    crowd = Crowd()
    await crowd.come("first", "second", weight=500)
    await crowd.come("pair", weight=2)
    await crowd.come(*range(30))
    assert crowd.inside == ["first", *range(20)]  # of 50 places, no request takes more than 30
    await crowd.leave("first")
    assert crowd.inside == [*range(20), "second"]  # plain ones cannot starve it
    await crowd.leave(*range(20))
    assert crowd.inside == ["second", "pair", *range(20, 30)]


async def test_tenants_share_places_and_the_queue_by_weight():
    crowd = Crowd(tenants={"heavy": "h", "plain": "p"}, limits={"queue": 6})
    await crowd.come(*"abcde", tenant="heavy", weight=16)
    await crowd.come(*range(22), tenant="plain")
    assert (crowd.inside, crowd.refused) == (["a", "b", *range(18)], ["e"])
    await crowd.leave(0)  # the tenant with fewer requests has more places
    await crowd.leave("a")  # and now fewer
    assert crowd.inside[-2:] == [18, "c"]


async def test_a_tenants_heavy_request_does_not_take_it_past_its_share():
    crowd = Crowd(tenants={"one": "1", "two": "2"})
    await crowd.come(*range(30), tenant="one")
    await crowd.come("heavy", tenant="one", weight=25)
    await crowd.come("other", tenant="two")
    assert crowd.inside == [*range(30), "other"]
    await crowd.leave(*range(19))
    assert crowd.inside[-1] == "heavy"


async def test_every_router_sends_plain_requests_away_from_a_pod_with_a_heavy_one(fleet, http, pods):
    other = await fleet.add_router(pods=2)
    pods[0].answer = pods[1].answer = stream_of(b"data: 1\n\n", end="hang")
    body = {"prompt": "x", "n": 32}
    async with http.stream("POST", COMPLETION, json=body, headers={"x-warmpod-pod": "a"}):
        await eventually(lambda: fleet.routers[1].fleet.mirror.pods["a"].latest.shares)
        clients = [http, other] * 4
        plain = [asyncio.create_task(each.post(COMPLETION, json={"prompt": f"{n}"})) for n, each in enumerate(clients)]
        await eventually(lambda: sum(len(pod.received) for pod in pods) == 9)
        assert [len(pod.received) for pod in pods] == [1, 8]
        assert (await http.get("/warmpod/status")).json()["pods"][0]["in_flight"] == 1
        for request in plain:
            request.cancel()
    await settled(http)
    assert [pod.publisher.shares for pod in pods] == [{}, {}]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"n": 64, "logprobs": 20, "max_tokens": 10_000}, 400),
        ({"n": 64, "logprobs": 20, "max_tokens": "1e4"}, 400),
        ({"n": 64, "logprobs": 20, "max_tokens": None, "ignore_eos": True}, 400),
        ({"n": 2, "prompt_logprobs": -1, "prompt": "a" * 100}, 400),
        ({"n": 64, "logprobs": 20}, 200),
        ({"n": 64, "max_tokens": 10_000}, 200),
        ({"n": 16, "logprobs": 1, "max_tokens": 32_000}, 200),
        ({"logprobs": 20, "max_tokens": 900_000}, 200),
    ],
)
async def test_an_answer_with_too_many_logprobs_is_refused_by_name(fleet, body, status):
    await fleet.add_pod("a", context_tokens=1 << 20)
    http = await fleet.add_router()
    await settled(http)
    reply = await http.post(COMPLETION, json={"prompt": "hello"} | body)
    assert reply.status_code == status and ("over the limit of 4194304" in reply.text) == (status == 400)


async def blame(request):
    return Response(status_code=503, headers={"x-warmpod-failed": "suspect"})


@pytest.mark.parametrize(
    ("body", "failure", "cause"),
    [
        ({"n": 64}, stream_of(end="break"), "weighs as much as 64 plain ones"),
        ({"image": "a" * (5 << 20)}, stream_of(end="break"), "body has 5 MiB"),
        ({}, blame, "its engine had just been given"),
    ],
    ids=["heavy", "large", "blamed"],
)
async def test_a_suspect_is_kept_from_the_last_pod_until_the_fleet_is_whole(fleet, http, pods, body, failure, cause):
    pods[0].answer = failure
    for _ in range(2):  # the second is the client's own retry
        reply = await http.post(COMPLETION, json={"prompt": "x"} | body)
        assert (reply.status_code, reply.headers["x-should-retry"]) == (503, "false")
        assert "Pod a failed while it had this request" in reply.text and cause in reply.text
        pods[0].publisher.info.state = "gone"
        fleet.routers[0].fleet.mirror.drop("a")
    assert not pods[1].received
    assert (await http.post(COMPLETION, json={"prompt": "another"} | body)).json() == {"pod": "b"}
    await fleet.add_pod("c")
    await eventually(lambda: "c" in fleet.routers[0].fleet.mirror.pods)
    assert (await http.post(COMPLETION, json={"prompt": "x"} | body)).status_code == 200


@pytest.mark.parametrize(("count", "choices", "failed"), [(3, 64, 1), (4, 64, 2), (3, 1, 2), (5, 1, 3)])
async def test_a_request_that_fails_every_pod_it_gets_leaves_some(fleet, count, choices, failed):
    pods = [await fleet.add_pod(f"pod{number}") for number in range(count)]
    http = await fleet.add_router(pods=count)
    await settled(http)
    for pod in pods:
        pod.answer = stream_of(end="break")
    reply = await http.post(COMPLETION, json={"prompt": "x", "n": choices})
    assert "failed" in reply.json()["error"]["message"] and sum(len(pod.received) for pod in pods) == failed


async def test_a_heavy_request_moves_on_from_a_pod_that_never_got_it(http, pods):
    await pods[0].stop()
    assert (await http.post(COMPLETION, json={"prompt": "x", "n": 64})).json() == {"pod": "b"}
