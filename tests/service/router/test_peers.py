"""What a router tells pods about each other's host memory."""

import msgspec
import pytest

from cluster.cli.table import print_explanation, print_status
from cluster.prefix.holdings import HOST
from cluster.prefix.layout import CacheGroup, Layout
from cluster.protocol.hints import Hints
from cluster.protocol.pod_api import HINTS_HEADER
from cluster.protocol.pod_info import PoolInfo
from cluster.routing.placement import STRIDE_TOKENS
from cluster.routing.reasons import split_computed
from cluster.routing.sources import HOT_DEVICES
from tests.support.fake import LAYOUT, eventually, keys_of, settled, status

TEXT = "forty bytes that one pod has computed ...."


def add_peer(fleet, name, peer_space="same", space=None, **changes):
    return fleet.add_pod(name, pool=PoolInfo(space, False, 1 << 20, peer_space, f"{name}:1"), **changes)


def save(pod, text, first_token=0):
    pod.publisher.holdings[HOST].store(0, keys_of(text)[first_token // 4 :])
    pod.publisher.wake()


async def start(fleet, pods):
    for pod in pods:
        await pod.publisher.flush()
    http = await fleet.add_router(pods=sum(pod.publisher.info.state == "ready" for pod in pods))
    await settled(http)
    return http


async def hints_at(http, pod, prompt=TEXT, **body):
    reply = await http.post("/v1/completions", json={"prompt": prompt} | body, headers={"x-warmpod-pod": pod.id})
    assert reply.status_code == 200
    await settled(http)
    return msgspec.json.decode(pod.received[-1][0][HINTS_HEADER], type=Hints)


async def test_a_pod_is_told_to_read_the_host_memory_of_its_own_peers_alone(fleet):
    reader, first, second, busy = [await add_peer(fleet, name) for name in ("reader", "first", "second", "busy")]
    stranger, old = await add_peer(fleet, "stranger", "other"), await add_peer(fleet, "old", None)
    save(first, TEXT[:8])
    save(second, TEXT[:32], first_token=8)
    save(stranger, TEXT)
    save(old, TEXT[:36])
    busy.hold(TEXT)
    http = await start(fleet, [reader, first, second, busy, stranger, old])
    hints = await hints_at(http, reader)
    assert (hints.predicted_tokens, hints.restore, hints.scheduler_hints.sources) == (32, True, ["second:1", "first:1"])
    assert split_computed(hints.miss_bounds[0], LAYOUT, 32, True) == {"routed_by_load": 8, "never_seen": 2}
    assert split_computed(hints.miss_bounds[0], LAYOUT, 0, True, restore_failed=True)["failed_restore"] == 32
    hints = await hints_at(http, old)
    assert (hints.predicted_tokens, hints.scheduler_hints.sources, hints.scheduler_hints.holders) == (36, [], [])


async def test_a_draining_pod_is_a_source_and_a_avoided_one_is_not(fleet, monkeypatch):
    monkeypatch.setattr("cluster.router.pod_watch.AVOID_S", 600)
    pods = reader, draining, failing = [
        await add_peer(fleet, "reader"),
        await add_peer(fleet, "draining", state="draining"),
        await add_peer(fleet, "failing"),
    ]
    save(draining, TEXT[:20])
    save(failing, TEXT)
    http = await start(fleet, pods)
    assert (await hints_at(http, reader)).scheduler_hints.sources == ["failing:1"]
    fleet.routers[0].watch.avoid("failing")
    hints = await hints_at(http, reader)
    assert (hints.predicted_tokens, hints.scheduler_hints.sources, hints.scheduler_hints.holders) == (
        20,
        ["draining:1"],
        ["draining:1"],
    )


async def test_a_pod_that_joins_later_becomes_a_source(fleet):
    reader = await add_peer(fleet, "reader")
    http = await start(fleet, [reader])
    assert (await hints_at(http, reader)).predicted_tokens == 0
    late = await add_peer(fleet, "late")
    save(late, TEXT)
    await late.publisher.flush()
    await eventually(lambda: "late" in fleet.routers[0].fleet.mirror.pods)
    await settled(http)
    assert (await hints_at(http, reader)).scheduler_hints.sources == ["late:1"]


@pytest.mark.parametrize(("peer_tokens_per_s", "hit_tokens", "sources"), [(600, 40, ["source:1"]), (400, 12, [])])
async def test_slow_peers_are_not_named_and_the_pods_own_memory_still_serves(
    fleet, peer_tokens_per_s, hit_tokens, sources
):
    pods = reader, source = [await add_peer(fleet, name) for name in ("reader", "source")]
    reader.publisher.engine.prefill_tokens_per_s = 1000
    reader.publisher.engine.peer_tokens_per_s = peer_tokens_per_s
    save(reader, TEXT[:12])
    save(source, TEXT)
    http = await start(fleet, pods)
    hints = await hints_at(http, reader)
    assert (hints.predicted_tokens, hints.restore, hints.scheduler_hints.sources) == (hit_tokens, True, sources)
    speeds = (await status(http))["pods"][0]["pool"]["restore_tokens_per_s"]
    assert speeds == {"host": None, "disk": None, "peer": peer_tokens_per_s, "store": None}


async def test_other_holders_are_named_on_a_device_hit_and_when_reading_is_skipped_but_not_for_a_hot_start(fleet):
    pods = [await add_peer(fleet, f"pod{number}") for number in range(HOT_DEVICES)]
    for pod in pods:
        pod.hold(TEXT[:16])
        save(pod, TEXT[:16])
    pods[0].hold(TEXT)
    save(pods[1], TEXT[:24])
    http = await start(fleet, pods)
    for skip in (False, True):
        scheduler_hints = (await hints_at(http, pods[0], skip_reading_prefix_cache=skip)).scheduler_hints
        assert (scheduler_hints.sources, scheduler_hints.holders, scheduler_hints.hot_tokens) == ([], ["pod1:1"], 16)


async def test_in_a_large_fleet_an_idle_pod_restores_from_sources_that_are_not_on_the_shortlist(fleet):
    pods = [await add_peer(fleet, f"pod{number}") for number in range(20)]
    sources = [await add_peer(fleet, name, state="draining") for name in ("start", "rest")]
    save(sources[0], TEXT[:12])
    save(sources[1], TEXT, first_token=12)
    http = await start(fleet, pods + sources)
    headers = (await http.post("/v1/completions", json={"prompt": TEXT})).headers
    assert (headers["x-warmpod-predicted-tokens"], headers["x-warmpod-reason"]) == ("40", "restore")
    [(sent, _)] = (request for pod in pods for request in pod.received)
    assert msgspec.json.decode(sent[HINTS_HEADER], type=Hints).scheduler_hints.sources == ["rest:1", "start:1"]


async def test_status_lists_the_pods_that_restore_from_each_other_by_either_path(fleet):
    spaces = {"a": ("x", None), "b": ("x", None), "c": ("y", "y"), "d": ("y", "y"), "old": (None, "y"), "off": (None,)}
    http = await start(fleet, [await add_peer(fleet, name, *each) for name, each in spaces.items()])
    assert (await status(http))["restore_groups"] == [["a", "b"], ["c", "d", "old"]]


async def test_explain_and_the_terminal_say_where_a_restore_is_read_from(fleet, capsys):
    reader, source = await add_peer(fleet, "reader"), await add_peer(fleet, "source", state="draining")
    reader.publisher.engine.peer_tokens_per_s = 123_456
    save(reader, TEXT[:12])
    save(source, TEXT)
    http = await start(fleet, [reader, source])
    answer = (await http.post("/warmpod/explain", json={"prompt": TEXT})).json()
    [pod] = answer["pods"]
    assert (answer["sources"], pod["restored_tokens"]) == (["source"], {"host": 12, "peer": 28, "store": 0})
    assert (pod["hit_tokens"], pod["limiting_group"]) == (40, None)
    print_explanation(answer)
    print_status(await status(http))
    lines = capsys.readouterr().out.splitlines()
    assert "Restored: 12 from host memory; 28 from source" in lines
    assert "Restores, in tokens/s: 123,456 from other pods" in lines


@pytest.mark.parametrize(("peer_space", "setting"), [("same", None), (None, "peer_restore: true")])
async def test_peer_restores_are_advised_only_where_they_are_off(fleet, peer_space, setting):
    pod = await add_peer(fleet, "pod", peer_space)
    pod.publisher.counters.computed = {"routed_by_load": 1000}
    [advice] = (await status(await start(fleet, [pod])))["advice"]
    assert (advice["cause"], advice["setting"]) == ("routed_by_load", setting)


async def test_only_a_pod_with_host_memory_is_asked_for_checkpoints_along_a_long_text(fleet):
    hybrid = {
        "layout": Layout(LAYOUT.scheme, (*LAYOUT.groups, CacheGroup("mamba", 4, (1,))), 4, 4),
        "context_tokens": 9999,
    }
    pods = [await add_peer(fleet, "pooled", **hybrid), await fleet.add_pod("plain", **hybrid)]
    http = await start(fleet, pods)
    asked = [(await hints_at(http, pod, pod.id.ljust(9000))).scheduler_hints.checkpoints for pod in pods]
    assert [STRIDE_TOKENS in each for each in asked] == [True, False]
