import asyncio
from contextlib import AsyncExitStack, suppress

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from cluster.index import control_state, leases, mirror, publisher
from cluster.index.mirror import Mirror
from cluster.index.publisher import Publisher
from cluster.index.redis_client import async_client
from cluster.index.schema import Names, Update
from cluster.prefix.holdings import Change
from cluster.protocol.images import HeldImage
from tests.support.fake import LAYOUT, NAMES, eventually, info, keys_of, running

PROMPTS = [f"prompt number {number:02}, to its end" for number in range(50)]


class Index(AsyncExitStack):
    def __init__(self, url):
        super().__init__()
        self.redis = leases.connect(url)

    async def pod(self, pod_id):
        pod = Publisher(self.redis, NAMES, info(pod_id))
        pod.task = await self.enter_async_context(running(pod.run()))
        return pod

    async def router(self, names=NAMES):
        router = Mirror(self.redis, names, lambda ticket: None)
        await self.enter_async_context(running(router.run()))
        return router


@pytest.fixture
async def index(redis_server):
    async with Index(redis_server.url) as started:
        yield started


async def store(pod, text):
    pod.holdings[0].store(0, keys_of(text))
    number = pod.wake()
    await eventually(lambda: pod.number >= number)


def hit(router, text):
    return router.holders[LAYOUT].hits(keys_of(text), len(text) + 1).get("a") if LAYOUT in router.holders else None


def finds_all(router, prompts):
    return all(hit(router, prompt) == 28 for prompt in prompts)


async def test_a_router_follows_stores_and_removals(index):
    pod, router = await index.pod("a"), await index.router()
    await store(pod, PROMPTS[0])
    await eventually(lambda: hit(router, PROMPTS[0]) == 28)
    pod.holdings[0].remove(0, keys_of(PROMPTS[0])[3:4])
    pod.wake()
    await eventually(lambda: hit(router, PROMPTS[0]) == 12)


async def test_a_pods_new_info_and_a_command_are_heard_of_without_a_poll(index, redis_server, monkeypatch):
    monkeypatch.setattr(mirror, "POLL_S", 60)
    monkeypatch.setattr(control_state, "RENEW_S", 60)
    index.redis = async_client(redis_server.url, 120)
    pod = await index.pod("a")
    await pod.flush()
    router = await index.router()
    await eventually(lambda: "a" in router.pods and router.pods["a"].synced)
    new_infos = router.watch_infos()
    pod.info = replace(pod.info, state="draining")
    pod.wake()
    await eventually(new_infos.is_set)
    assert router.pods["a"].info.state == "draining"

    leader, follower = (control_state.ControlCopy(index.redis, NAMES, "secret") for _ in range(2))
    for number in (1, 2):
        waiting = asyncio.create_task(follower.wait_for_news())
        await asyncio.sleep(0.1)
        assert not waiting.done()
        await leader.change(lambda control: None)
        await eventually(waiting.done)
        await follower.read()
        assert follower.current.number == number


async def test_a_late_router_catches_up_although_the_stream_is_capped(index, monkeypatch):
    monkeypatch.setattr(publisher, "SNAPSHOT_EVERY", 10)
    pod = await index.pod("a")
    for prompt in PROMPTS * 6:
        await store(pod, prompt)
    assert await index.redis.xlen(NAMES.updates("a")) < 100 < pod.number
    router = await index.router()
    await eventually(lambda: finds_all(router, PROMPTS))


async def test_an_emptied_redis_is_refilled_and_routers_forget_nothing_meanwhile(index):
    pod, old = await index.pod("a"), await index.router()
    for prompt in PROMPTS:
        await store(pod, prompt)
    await eventually(lambda: finds_all(old, PROMPTS))
    await index.redis.flushall()
    new = await index.router()
    await eventually(lambda: finds_all(new, PROMPTS) or not finds_all(old, PROMPTS))
    assert finds_all(old, PROMPTS)


async def test_a_lost_update_is_recovered_from_a_snapshot(index):
    pod, router = await index.pod("a"), await index.router()
    await store(pod, PROMPTS[0])
    await eventually(lambda: finds_all(router, PROMPTS[:1]))
    pod.holdings[0].remove(0, keys_of(PROMPTS[0])[-1:])
    pod.holdings[0].store(0, keys_of(PROMPTS[1]))
    pod._next_update()  # numbered, but it never reaches Redis
    await store(pod, PROMPTS[2])
    await eventually(lambda: finds_all(router, PROMPTS[1:3]))
    assert hit(router, PROMPTS[0]) == 24


@pytest.mark.parametrize("entry", [b"\xc1 noise", msgpack.encode(Update(changes=[Change(9, [1], [])]))])
async def test_an_unreadable_update_is_counted_and_that_pod_is_resynchronised(index, entry):
    pod, router = await index.pod("a"), await index.router()
    await store(pod, PROMPTS[0])
    await eventually(lambda: finds_all(router, PROMPTS[:1]))
    await index.redis.xadd(NAMES.updates("a"), {"update": entry})  # with an id far beyond the pod's own
    await eventually(lambda: router.unreadable_updates)
    await store(pod, PROMPTS[1])
    await eventually(lambda: finds_all(router, PROMPTS[:2]) and router.pods["a"].synced)


async def test_a_pod_whose_lease_ends_is_forgotten_and_its_successor_starts_empty(index, monkeypatch):
    monkeypatch.setattr(mirror, "GRACE_S", 0.1)
    first, _, router = await index.pod("first"), await index.pod("other"), await index.router()
    await store(first, PROMPTS[0])
    await eventually(lambda: "first" in router.pods and router.pods["first"].latest.number == first.number)
    first.task.cancel()
    await asyncio.sleep(0.05)
    await index.redis.pexpire(NAMES.key("pods", "first"), 1)
    await eventually(lambda: "first" not in router.pods)
    await index.pod("a")  # it takes over the first one's bit
    await eventually(lambda: hit(router, PROMPTS[0]) is not None)
    assert hit(router, PROMPTS[0]) == 0


async def test_a_pod_that_says_it_is_gone_is_dropped(index):
    pod, router = await index.pod("a"), await index.router()
    await eventually(lambda: router.holders)
    pod.info = replace(pod.info, state="gone")
    await eventually(lambda: not router.pods)
    assert not router.holders


async def test_every_key_expires_and_belongs_to_one_cluster_and_schema_version(index):
    pod, other_cluster = await index.pod("a"), await index.router(Names("other"))
    await store(pod, PROMPTS[0])
    await eventually(lambda: other_cluster.error is None)
    keys = await eventually(index.redis.keys)
    assert all(key.startswith(b"warmpod:v1:default:") for key in keys)
    assert min([await index.redis.ttl(key) for key in keys]) > 0
    assert not other_cluster.pods


async def test_a_publisher_ends_although_its_client_swallowed_the_cancellation(redis_server):
    publisher, writing = Publisher(leases.connect(redis_server.url), NAMES, info("a")), asyncio.Event()

    async def swallowing():
        writing.set()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(1)

    publisher._write = swallowing
    task = asyncio.create_task(publisher.run())
    await writing.wait()
    task.cancel()
    await eventually(task.cancelled, 5)


async def test_a_pods_images_reach_a_running_router_and_its_latest_reach_a_new_one(index, monkeypatch):
    monkeypatch.setattr(publisher, "SNAPSHOT_EVERY", 2)
    monkeypatch.setattr(publisher, "SNAPSHOT_IMAGES", 3)
    pod, running_router, heard, loaded = await index.pod("a"), await index.router(), {}, {}
    running_router.on_images = heard.update
    await eventually(lambda: "a" in running_router.pods and running_router.pods["a"].synced)
    images = {f"source {number}": HeldImage(f"name {number}", b"placeholder") for number in range(5)}
    pod.add_images(images)
    await eventually(lambda: heard == images)
    for _ in range(3):  # until a snapshot has passed the report
        await pod.flush()
    (await index.router()).on_images = loaded.update
    await eventually(lambda: loaded)
    assert loaded == dict(list(images.items())[2:])
