"""What is predicted for a request that names its pod, and how its misses are counted."""

import pytest
from starlette.responses import Response

from cluster.prefix.keys import probes_of
from cluster.prefix.layout import CacheGroup, Layout, Scheme
from cluster.protocol.reports import EndedPrefill, Report
from tests.service.router.test_peers import TEXT, add_peer, hints_at, save, start
from tests.support.fake import digest, settled


async def test_a_cordoned_pods_hit_is_predicted(fleet):
    pods = [await fleet.add_pod("a"), await fleet.add_pod("b")]
    pods[0].hold(TEXT)
    http = await start(fleet, pods)
    fleet.routers[0].fleet.cordon({"a"})
    hints = await hints_at(http, pods[0])
    assert (hints.predicted_tokens, hints.exact) == (40, True)


async def test_a_cordoned_pod_is_told_to_restore_from_its_peer(fleet):
    pods = [await add_peer(fleet, "a"), await add_peer(fleet, "b")]
    save(pods[1], TEXT)
    http = await start(fleet, pods)
    fleet.routers[0].fleet.cordon({"a"})
    hints = await hints_at(http, pods[0])
    assert (hints.predicted_tokens, hints.scheduler_hints.sources) == (40, ["b:1"])


@pytest.mark.parametrize("is_cordoned", [False, True])
async def test_a_prediction_is_scored_only_if_the_prompt_was_hashed_for_that_pod(fleet, is_cordoned):
    layout = Layout(Scheme(8, b"root"), (CacheGroup("full", 8, (0,)),), 8, 8)
    pods = [await fleet.add_pod("a", layout=layout, probes=probes_of(layout.scheme, digest)), await fleet.add_pod("b")]
    http = await start(fleet, pods)
    fleet.routers[0].fleet.cordon({"a"} if is_cordoned else ())
    assert (await hints_at(http, pods[0])).exact == (not is_cordoned)


@pytest.mark.parametrize(("has_failed", "reason"), [(True, "failed_restore"), (False, "evicted")])
async def test_an_expected_restore_that_did_not_come_has_failed_only_if_the_engine_says_so(fleet, has_failed, reason):
    pods = [await add_peer(fleet, "a"), await add_peer(fleet, "b")]
    save(pods[1], TEXT)

    async def compute_all(request):
        name = (await pods[0].engine.submit()).request_id
        ended = EndedPrefill(name, len(TEXT), local_tokens=0, external_tokens=0)
        report = Report([], [ended], pods[0].publisher.engine, failed_restores=[name] if has_failed else [])
        pods[0]._trackers[0].apply(report)
        return Response()

    pods[0].answer = compute_all
    http = await start(fleet, pods)
    assert (await hints_at(http, pods[0])).predicted_tokens == 40
    computed = (await settled(http))["totals"]["computed"]
    assert {name: tokens for name, tokens in computed.items() if tokens} == {reason: 40, "never_seen": 2}
