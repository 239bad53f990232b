"""Routers come and go with their load."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from actors.scaling import routers_policy
from cluster.config.config_file import load_config
from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.index.schema import LEASE_S
from cluster.launch.manifests.common import for_a_fleet
from cluster.launch.serve_file import routers_scaling, serve_config
from cluster.router import cpu_share
from cluster.router.cpu_share import CpuShare
from cluster.router.router_count import RouterCount
from tests.support.fake import ByteRenderer, eventually, settled, status


def bounds(config):
    options = routers_scaling(config)
    scaling = options.get("autoscaling_config")
    return (scaling["min_replicas"], scaling["max_replicas"]) if scaling else options["num_replicas"]


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({}, 1, (1, 8)),
        ({}, 2, 2),
        ({}, 5, (2, 5)),
        ({}, 50, (2, 8)),
        ({"routers": 1}, 5, 1),
        ({"routers": 12}, 5, 12),
        ({"routers": 3, "max_routers": 20}, 5, (3, 20)),
        ({"max_routers": 4}, 2, (2, 4)),
        ({"max_routers": 1}, 5, 1),
    ],
)
def test_a_fleets_routers_scale_unless_their_number_is_fixed(settings, nodes, expected):
    config, _ = for_a_fleet(Config(model="m", device="cpu", **settings), nodes)
    arguments = serve_config(config, nodes)["applications"][0]["args"]
    del arguments["part"]
    assert bounds(load_config(None, arguments)) == expected


def test_the_most_routers_cannot_be_below_the_least():
    with pytest.raises(WarmpodError, match="`max_routers` is below `routers`"):
        load_config(None, {"model": "m", "routers": 3, "max_routers": 2})


@pytest.mark.parametrize(("shares", "routers"), [([], 3), ([0.05, 0.1], 1), ([0.55], 1), ([1.0], 2), ([0.9, 1.0], 4)])
def test_the_policy_leaves_each_router_room(shares, routers):
    context = SimpleNamespace(aggregated_metrics={"cpu_share": dict(enumerate(shares))}, target_num_replicas=3)
    assert routers_policy(context)[0] == routers


def test_the_cpu_share_follows_the_last_seconds_and_leaves_loading_out(monkeypatch):
    clock = SimpleNamespace(now=0, used_s=0)
    clocks = SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.used_s)
    monkeypatch.setattr(cpu_share, "time", clocks)
    cpu = CpuShare()

    def after(seconds, share, is_loading=False):
        for _ in range(seconds):
            clock.now, clock.used_s = clock.now + 1, clock.used_s + share
            cpu.sample(is_loading)
        return cpu.share

    assert [after(20, 1, is_loading=True), after(5, 1), after(5, 1), after(10, 0.2)] == [0, 0.5, 1, 0.2]


@pytest.mark.parametrize(("settings", "remedy"), [({}, "More are being added."), ({"routers": 1}, "`max_routers`")])
async def test_status_says_when_the_routers_are_the_bottleneck(fleet, pods, monkeypatch, settings, remedy):
    monkeypatch.setattr(CpuShare, "sample", lambda cpu, is_loading: None)
    http = await fleet.add_router(pods=2, **settings)
    assert (await settled(http))["problems"] == []
    fleet.routers[0].lease.cpu.share = 0.95
    answer = await status(http)
    [problem] = answer["problems"]
    assert problem.startswith("The routers are the bottleneck")
    assert remedy in problem
    assert (answer["state"], answer["routers"][0]["cpu_share"]) == ("ready", 0.95)
    assert "warmpod_router_cpu_share{" in (await http.get("/metrics")).text


async def test_routers_share_the_slots_among_as_many_as_there_are(fleet, http):
    first = fleet.routers[0].fleet
    assert first.own_slots("fake") == 128
    await fleet.add_router(pods=2)
    await eventually(lambda: first.own_slots("fake") == fleet.routers[1].fleet.own_slots("fake") == 64)


@pytest.fixture
def imported(monkeypatch):
    """Routers that start from now on have vLLM only once this is set."""
    event, preload = threading.Event(), ByteRenderer._preload

    def hold():
        async def slowly(renderer):
            await asyncio.to_thread(event.wait)
            await preload(renderer)

        monkeypatch.setattr(ByteRenderer, "_preload", slowly)
        return event

    yield hold
    event.set()


async def test_the_only_router_serves_by_load_while_it_imports_vllm(fleet, pods, imported):
    pods[0].hold("abcdefgh")
    event = imported()
    http = await fleet.add_router(pods=2)
    await eventually(lambda: len(fleet.routers[0].fleet.mirror.ready_pods()) == 2)
    early = await http.post("/v1/completions", json={"prompt": "abcdefghi"})
    assert (early.status_code, early.headers["x-warmpod-predicted-tokens"]) == (200, "0")
    answer = await status(http)
    assert (answer["state"], answer["routers"][0]["phase"]) == ("starting", "importing vLLM")
    event.set()
    assert (await settled(http))["routers"][0]["phase"] is None
    late = await http.post("/v1/completions", json={"prompt": "abcdefghi"})
    assert late.headers["x-warmpod-predicted-tokens"] == "8"


async def test_the_lease_of_a_dead_router_does_not_count(fleet, http):
    redis, names, state = fleet.routers[0].redis, fleet.routers[0].names, fleet.routers[0].lease.state()
    count = RouterCount(redis, names, fleet.routers[0].lease.router_id, least=1)
    for lease_s, routers in ((LEASE_S, 2), (LEASE_S - 4, 1)):
        await leases.renew(redis.pipeline(), names, "routers", "other", state, lease_s).execute()
        await count.read()
        assert count() == routers


async def test_a_further_router_takes_no_requests_until_it_can_predict(fleet, http, imported):
    await eventually(lambda: fleet.routers[0].redis.exists(fleet.routers[0].names.key("routers")))
    await asyncio.sleep(0.2)  # for its lease to say that it is ready
    event = imported()
    starting = asyncio.create_task(fleet.add_router(pods=2))
    await asyncio.sleep(1.5)
    assert not starting.done()
    event.set()
    await starting
