"""Routers in front of pods whose vLLM is of another release."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import pytest

from cluster.config.vllm_releases import release_of
from cluster.errors import WarmpodError
from cluster.router.checks.routes import (
    FIRST_RELEASES,
    INPUT_TOKENS_ROUTE,
    OTHER_ROUTES,
    RENDERED_ROUTES,
    pods_with_route,
)
from cluster.router.response_ids import STORED_PATH
from cluster.routing.fleet_view import ReadyPods
from tests.support.fake import ByteRenderer, eventually, info, settled, status
from tests.support.releases import FOLDERS

SOURCES = [
    Path(importlib.util.find_spec("vllm").origin).parent,
    *(folder / "vllm" for folder in FOLDERS.values()),
]
ROUTE = re.compile(r"@\w+\.(?:get|post|put|delete|api_route|websocket)\(\s*\"([^\"]+)\"")
CONTROL = """
/abort_requests /checkpoint/prepare /checkpoint/restore /checkpoint/status /collective_rpc /docs /fault_tolerance/apply
/fault_tolerance/status /finish_weight_update /get_world_size /health /health_generate /init_weight_transfer_engine
/is_paused /is_scaling_elastic_ep /is_sleeping /kv_event_sources /load /pause /ping /ready /readyz
/release_kv_cache_memory /reset_encoder_cache /reset_mm_cache /reset_prefix_cache /resume /scale_elastic_ep /server_info
/shutdown_weight_transfer_engine /sleep /start_draft_weight_update /start_profile /start_weight_update /stop_profile
/update_weight_version /update_weights /v1/fault_tolerance/apply /v1/fault_tolerance/status /v1/load_lora_adapter
/v1/unload_lora_adapter /version /wake_up /weight_checker /weight_info
"""
# The parts of vLLM's own split front end, SageMaker's second door to the served routes, and a WebSocket.
NOT_SERVED = re.compile(r".*/(de)?render|/inference/v1/.*|/invocations|/v1/realtime")
SERVED_BY_VLLM = (RENDERED_ROUTES | OTHER_ROUTES) - {INPUT_TOKENS_ROUTE}


@cache
def routes_by_release():
    routes = {}
    for source in SOURCES:
        release = release_of(re.search(r"__version__ = version = '(.+)'", (source / "_version.py").read_text())[1])
        files = (source / "entrypoints").rglob("*.py")
        routes[release] = {path for file in files for path in ROUTE.findall(file.read_text())}
    return routes


def test_every_route_of_every_release_is_served_or_left_out_on_purpose():
    routes = set().union(*routes_by_release().values())
    left_out = {path for path in routes if path in CONTROL.split() or NOT_SERVED.fullmatch(path)}
    stored = {path for path in routes if STORED_PATH.fullmatch(path.replace("{response_id}", "resp_1"))}
    assert routes - left_out - stored == SERVED_BY_VLLM


def test_each_route_that_an_older_release_lacks_is_known_with_its_first_release():
    routes = routes_by_release()
    first = {path: min(release for release in routes if path in routes[release]) for path in SERVED_BY_VLLM}
    assert {path: release for path, release in first.items() if release > min(routes)} == FIRST_RELEASES


async def test_decisions_reach_a_pod_that_has_the_route(fleet):
    await fleet.add_pod("a", vllm_version="0.35.0")
    await fleet.add_pod("wider", vllm_version="0.30.0", context_tokens=2000)
    http = await fleet.add_router(pods=2)
    await settled(http)
    answer = await http.post("/v1/decisions", json={"model": "fake", "input": "hello", "questions": []})
    assert answer.json() == {"pod": "a"}


@pytest.mark.parametrize(
    ("path", "versions", "chosen"),
    [
        ("/v1/decisions", ["0.30.0", "0.32.0+cpu", "0.35.0", ""], ["0.35.0"]),
        ("/v1/systemone", ["0.30.0", "0.32.0+cpu", "0.35.0"], ["0.32.0+cpu", "0.35.0"]),
        ("/v1/decisions", ["0.30.0", ""], ["0.30.0", ""]),
        ("/v1/completions", ["0.30.0", "0.35.0"], ["0.30.0", "0.35.0"]),
    ],
)
def test_a_newer_route_is_kept_to_the_pods_that_have_it(path, versions, chosen):
    ready = ReadyPods([info(f"pod-{version}", vllm_version=version) for version in versions], {}, load=None)
    assert [pod.vllm_version for pod in pods_with_route(path, ready, load=None).infos] == chosen


async def test_status_names_both_releases_when_a_flag_stops_a_router_from_rendering(fleet, monkeypatch):
    async def refuse(renderer, *arguments):
        renderer.vllm_version = "0.32.0"
        raise WarmpodError("its vLLM does not know the pods' --novel.")

    async def problems():
        return (await status(http))["problems"]

    monkeypatch.setattr(ByteRenderer, "_load", refuse)
    await fleet.add_pod("a", vllm_version="0.35.0")
    http = await fleet.add_router()
    await settled(http)
    assert await eventually(problems) == [
        "A router cannot render, and routes by load: its vLLM does not know the pods' --novel. "
        "The router has vLLM 0.32.0, and the pods `pod` have vLLM 0.35.0."
    ]
    assert (await http.post("/v1/completions", json={"prompt": "hello"})).status_code == 200
