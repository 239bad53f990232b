"""The commands that change a running cluster, with two real routers and fake pods."""

import asyncio
import json

import pytest
from msgspec.structs import replace
from starlette.responses import JSONResponse

from cluster.config.settings import Config
from cluster.index import leases
from cluster.index.event_log import add_event
from cluster.protocol.hints import decode_hints
from cluster.protocol.pod_api import HINTS_HEADER
from cluster.protocol.pod_info import PinState
from tests.support.fake import NAMES, eventually, settled, status

KEYS = {"admin_key": "admin", "view_key": "view", "tenants": {"one": "key-1", "two": "key-2"}}
ADMIN = {"authorization": "Bearer admin"}
FOLLOWING = {"control_number": 0, "can_pin": True}


@pytest.fixture
async def pods(fleet):
    return [await fleet.add_pod(name, **FOLLOWING) for name in "ab"]


@pytest.fixture
async def routers(fleet, pods):
    clients = [await fleet.add_router(pods=2, routers=2, **KEYS) for _ in range(2)]
    for client in clients:
        await settled(client, **ADMIN)
        client.headers.update(ADMIN)
    return clients


async def complete(http, key, prompt="a prompt"):
    return await http.post("/v1/completions", json={"prompt": prompt}, headers={"authorization": f"Bearer {key}"})


async def codes(routers, *keys):
    found = [(await complete(routers[0], key)).status_code for key in keys]
    assert [(await complete(routers[1], key)).status_code for key in keys] == found
    return found


def last_hints(pod):
    return decode_hints(pod.received[-1][0][HINTS_HEADER])


async def test_the_view_key_reads_figures_and_changes_nothing(routers):
    http, view = routers[0], {"authorization": "Bearer view"}
    for path in ("/warmpod/status", "/warmpod/overview", "/metrics"):
        assert (await http.get(path, headers=view)).status_code == 200
    commands = ["warm", "purge?tenant=one", "scale?pods=3", "reload", "explain", "pins/x/unpin"]
    commands += [f"pods/a/{action}" for action in ("reset", "drain", "cordon", "uncordon")]
    for path in [*(f"/warmpod/{command}" for command in commands), "/v1/completions"]:
        assert (await http.post(path, json={"prompt": "a"}, headers=view)).status_code == 403, path
    assert (await http.get("/warmpod/pods/a/log", headers=view)).status_code == 403


async def test_after_a_reload_old_and_new_keys_work_on_every_router_until_the_grace_ends(fleet, routers):
    fleet.runtime.config = Config(model="fake", **KEYS | {"tenants": {"one": "key-1b", "three": "key-3"}})
    assert await codes(routers, "key-1", "key-1b", "key-3") == [200, 401, 401]
    answer = (await routers[0].post("/warmpod/reload")).json()
    assert (answer["tenants"], answer["retiring_keys"], answer["grace_s"]) == (["one", "three"], 2, 600)
    assert await codes(routers, "key-1", "key-1b", "key-2", "key-3") == [200] * 4
    (await routers[1].post("/warmpod/reload?grace_s=0")).raise_for_status()
    assert await codes(routers, "key-1", "key-1b", "key-2", "key-3") == [401, 200, 401, 200]
    assert (await routers[0].post("/warmpod/purge?tenant=two")).status_code == 200  # although it has gone


async def test_a_key_that_was_taken_away_stays_so_through_an_emptied_redis_and_a_routers_restart(fleet, routers):
    launched = fleet.runtime.config
    fleet.runtime.config = Config(model="fake", **KEYS | {"tenants": {"one": "key-1b"}})
    (await routers[0].post("/warmpod/reload?grace_s=0")).raise_for_status()
    redis = leases.connect(fleet.redis_url)
    await redis.flushall()
    await eventually(lambda: redis.keys("*:directives:*"))
    fleet.runtime.config = launched
    restarted = await fleet.add_router(pods=2, routers=2, **KEYS)
    assert (await complete(restarted, "key-1")).status_code == 401
    await eventually(
        lambda: len(fleet.routers[-1].fleet.mirror.ready_pods()) == 2
    )  # they refill Redis later than routers do
    assert await codes([restarted, routers[0]], "key-1", "key-1b") == [401, 200]
    assert b"key-1" not in b"".join((await redis.hgetall((await redis.keys("*:directives:*"))[0])).values())


async def test_a_launch_with_other_keys_rotates_them_too(fleet, routers):
    launched = await fleet.add_router(pods=2, routers=2, **KEYS | {"tenants": {"one": "key-1b"}})
    await eventually(lambda: fleet.routers[0].lease.control_sync.applied == fleet.routers[2].lease.control_sync.applied)
    assert await codes([launched, routers[0]], "key-1", "key-1b") == [200, 200]


async def test_a_record_that_was_not_signed_with_the_secret_is_not_followed(fleet, routers):
    redis = leases.connect(fleet.redis_url)
    [key] = await redis.keys("*:directives:*")
    forged = bytes(32) + b"\x81\xa6number\x63"
    await redis.hset(key, mapping={"number": 99, "record": forged})

    async def is_mended():
        return await redis.hget(key, "record") != forged

    await eventually(is_mended)
    assert await codes(routers, "key-1", "other") == [200, 401] and int(await redis.hget(key, "number")) < 99


async def test_a_reload_neither_opens_the_cluster_nor_locks_its_operator_out(fleet, routers):
    fleet.runtime.config = Config(model="fake")
    refusal = await routers[0].post("/warmpod/reload?grace_s=0")
    assert refusal.status_code == 409 and "open to anyone" in refusal.text
    fleet.runtime.config = Config(model="fake", api_key="user")
    (await routers[0].post("/warmpod/reload?grace_s=0")).raise_for_status()
    assert await codes(routers, "user", "admin", "key-1", "other") == [200, 200, 401, 401]


async def test_a_purge_gives_one_tenant_a_new_salt_on_every_router(routers, pods):
    async def salts(key):
        found = set()
        for http in routers:
            pod = (await complete(http, key)).headers["x-warmpod-pod"]
            found.add(last_hints(pods["ab".index(pod)]).scheduler_hints.tenant)
        return found

    seen = await salts("key-1")
    for _ in range(2):
        (await routers[0].post("/warmpod/purge?tenant=one")).raise_for_status()
        [salt] = await salts("key-1")
        assert salt not in seen and await salts("key-2") == {"two"}
        seen.add(salt)


@pytest.mark.parametrize(
    ("path", "code", "words"),
    [
        ("purge", 400, "Name the tenant"),
        ("purge?tenant=oen", 404, "No tenant is named oen"),
        ("pods/a/reset?tenant=one", 400, "/warmpod/purge"),
        ("scale?pods=0", 400, "from 1 to"),
        ("scale?pods=2&group=x", 404, "The groups are pod"),
        ("pods/x/cordon", 404, "No pod has the id x"),
        ("warm?pod=x", 404, "has the id x"),
        ("pins/x/unpin", 404, "No pin"),
        ("reload?grace_s=nan", 400, "seconds"),
    ],
)
async def test_a_wrong_command_says_why(fleet, pods, path, code, words):
    await settled(http := await fleet.add_router(pods=2, **KEYS), **ADMIN)
    reply = await http.post(f"/warmpod/{path}", json={"prompt": "a"}, headers=ADMIN)
    assert reply.status_code == code and words in reply.json()["error"]["message"]


async def test_a_cordoned_pod_gets_no_request_and_the_cluster_stays_ready(routers, pods):
    (await routers[0].post("/warmpod/pods/a/cordon")).raise_for_status()
    replies = [await complete(http, "key-1", f"{turn} new") for turn in range(4) for http in routers]
    assert {reply.headers["x-warmpod-pod"] for reply in replies} == {"b"}
    found = await status(routers[1])
    assert (found["state"], [pod["cordoned"] for pod in found["pods"]]) == ("ready", [True, False])
    assert "the last" in (await routers[1].post("/warmpod/pods/b/cordon")).text
    (await routers[1].post("/warmpod/pods/a/uncordon")).raise_for_status()
    replies = [await complete(routers[0], "key-1", f"{turn} newer") for turn in range(4)]
    assert {reply.headers["x-warmpod-pod"] for reply in replies} == {"a", "b"}


async def test_a_planned_change_is_not_degraded_but_a_death_during_one_is(fleet, routers, pods):
    async def states():
        return {(await status(http))["state"] for http in routers}

    async def end(pod, kind):
        await add_event(leases.connect(fleet.redis_url), NAMES, kind, "It ended.", pod.id, "pod")
        pod.publisher.info = replace(pod.publisher.info, state="gone")
        await pod.publisher.flush()
        await eventually(lambda: all(pod.id not in router.fleet.mirror.pods for router in fleet.routers))

    assert (await routers[0].post("/warmpod/scale?pods=3")).json() == {"group": "pod", "pods": 3, "before": 2}
    assert await states() == {"starting"} and (await status(routers[1]))["problems"] == ["2 of 3 pods are ready."]
    await fleet.add_pod("c", **FOLLOWING)
    await settled(routers[1])
    await end(pods[0], "drained")
    assert await states() == {"starting"}
    await end(pods[1], "died")
    assert await states() == {"degraded"}
    assert [event["kind"] for event in (await status(routers[1]))["events"]] == ["died", "drained", "scaled"]


async def test_a_pod_whose_lease_runs_out_leaves_one_event(fleet, routers, pods):
    await pods[0].stop()
    pods[0].publishing.cancel()
    await asyncio.wait([pods[0].publishing])
    await leases.connect(fleet.redis_url).delete(NAMES.key("pods", "a"))
    await eventually(lambda: all("a" not in router.fleet.mirror.pods for router in fleet.routers))
    await asyncio.sleep(0.1)
    assert [(event["kind"], event["pod"]) for event in (await status(routers[0]))["events"]] == [("lost", "a")]


async def test_a_group_that_scales_by_itself_is_not_scaled(fleet, pods):
    http = await fleet.add_router(pods=2, max_pods=4)
    assert "scales by itself" in (await http.post("/warmpod/scale?pods=3")).text


def take_pins(pod, held=True):
    async def answer(request):
        if pin := last_hints(pod).scheduler_hints.pin:
            pod.publisher.info = replace(pod.publisher.info, pins={pin.name: PinState(held, 0.3, pin.version)})
        return JSONResponse({})

    pod.answer = answer
    return pod


async def test_a_pin_on_a_chosen_pod_passes_to_its_replacement_and_to_no_other(fleet, routers, pods):
    for pod in pods:
        take_pins(pod)
    body = {"messages": [{"role": "system", "content": "Help."}], "stream": True, "max_tokens": 99}
    name = (await routers[0].post("/warmpod/warm?tenant=one&pod=a&pin=true", json=body)).json()["pin"]
    [(_, sent)], hints = pods[0].received, last_hints(pods[0])
    assert json.loads(sent) == {"messages": [*body["messages"], {"role": "user", "content": "."}], "max_tokens": 1}
    assert (hints.scheduler_hints.tenant, hints.billed) == ("one", False)

    pods[0].publisher.info = replace(pods[0].publisher.info, state="gone")
    await pods[0].publisher.flush()
    successor = take_pins(await fleet.add_pod("c", **FOLLOWING))

    async def has_moved():
        return [(pin["id"], pin["pods"]) for pin in (await status(routers[1]))["pins"]] == [(name, ["c"])]

    await eventually(has_moved)
    assert [body for _, body in successor.received] == [sent] and not pods[1].received
    (await routers[1].post("/warmpod/purge?tenant=one")).raise_for_status()
    assert (await status(routers[0]))["pins"] == [] and fleet.runtime.kept[name] is None


async def test_a_pin_over_the_budget_is_refused_with_the_figures(routers, pods):
    take_pins(pods[0]), take_pins(pods[1], held=False)
    reply = await routers[0].post("/warmpod/warm?pin=true", json={"prompt": "long"})
    assert reply.status_code == 409 and "takes 30.0%" in reply.text and "may take 20.0%" in reply.text
    assert (await status(routers[1]))["pins"] == []
