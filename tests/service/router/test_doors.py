"""What a caller without the right key can reach, through Serve's own HAProxy, a real router and a pod's real front."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from urllib.parse import quote

import pytest

from cluster.protocol import pod_api
from cluster.protocol.pod_info import Cors
from cluster.protocol.stream_handoff import PROXY_HEADER, REST_PATH
from cluster.router.checks.routes import OTHER_ROUTES, RENDERED_ROUTES
from tests.support.carrying import proxy_before
from tests.support.fake import settled

REQUESTS = 600
SETTINGS = {"admin_key": "admin", "view_key": "view", "tenants": {"one": "tenant"}, "stored_responses": 4}
METHODS = ["OPTIONS", "OPTIONS", "POST", "POST", "GET", "HEAD", "PUT", "DELETE", "PATCH", "TRACE", "options"]
STARTS = ["", "/v1/models", "/v1/models", "/v1/models/x", "/v1/responses", "/v1/responses/x", "/v1/completions"]
STARTS += ["/v1/chat/completions", "/dashboard", "/health", "/warmpod", "http://pod/v1/models"]
STEPS = ["/..", "/..", "/..", "/.", "/", "/%2e%2e", "/.%2E", "%2f..", "/%252e%252e", "\\..", "/..;", "/x", "%00", "%0a"]
CONTROL = [path for name, path in vars(pod_api).items() if name.endswith("_PATH")]
ENDS = [*CONTROL, *CONTROL, REST_PATH + "0", "/ranks/0/warmpod/drain", "/warmpod/pods/a/drain", "/metrics", "", "", ""]
TAILS = ["", "", "", "/", "?x=/../warmpod/drain", "#/../../warmpod/drain", "?", "%3f", "/cancel"]
PREFLIGHT = {"origin": "https://a.test", "access-control-request-method": "POST"}
HEADERS = [
    {"x-warmpod-pod": "a"},
    {pod_api.TOKEN_HEADER: "secret"},
    {pod_api.HINTS_HEADER: "{}"},
    {PROXY_HEADER: "1"},
    {"x-http-method-override": "POST"},
    {"x-original-url": pod_api.DRAIN_PATH, "x-forwarded-prefix": "/warmpod"},
    {"connection": "upgrade, authorization", "upgrade": "websocket"},
    {"authorization": "Bearer "},
    {"x-api-key": "wrong"},
]


def odd_request(rng, key):
    path = rng.choice(STARTS)
    if rng.random() < 0.8:
        path += "".join(rng.choices(STEPS, k=rng.randrange(4)))
        end = rng.choice(ENDS)
        path += rng.choice([end, end, end, quote(end, safe=""), end.replace("/", "//"), end.upper()])
    headers = {"host": "a", "connection": "close", "content-length": "2"}
    for more in rng.sample(HEADERS, rng.choice([0, 0, 1, 2])) + [PREFLIGHT] * (rng.random() < 0.6):
        headers |= more
    if key:
        headers["authorization"] = f"Bearer {key}"
    lines = [f"{rng.choice(METHODS)} {path or '/'}{rng.choice(TAILS)} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", "{}"]).encode()


async def status_of(proxy, request):
    """It is sent as it is. A client's library would resolve the dots."""
    reader, writer = await asyncio.open_connection(proxy.base_url.host, proxy.base_url.port)
    writer.write(request)
    with suppress(ConnectionError):
        line = await reader.readline()
        writer.close()
        return int(line.split()[1]) if line else None


@pytest.mark.parametrize("key", [None, "view", "tenant"])
async def test_only_the_admin_key_reaches_a_pods_controls_and_only_a_clients_key_reaches_a_pod(fleet, key, monkeypatch):
    monkeypatch.setattr("cluster.router.pod_watch.SILENT_S", 1000)  # so that the router asks nothing of its own
    pod = await fleet.add_pod("a", cors=Cors(("*",)))
    router = await fleet.add_router(behind_our_proxy=True, **SETTINGS)
    await settled(router, authorization="Bearer admin")
    proxy = await fleet.enter_async_context(proxy_before(router.base_url))
    rng, statuses = random.Random(f"doors {key}"), Counter()
    reported = "OPTIONS /v1/models/../../warmpod/drain HTTP/1.1\r\nhost: a\r\norigin: https://a.test\r\n"
    reported += "access-control-request-method: POST\r\n\r\n"
    for request in [reported.encode(), *(odd_request(rng, key) for _ in range(REQUESTS))]:
        pod.arrived.clear()
        statuses[await status_of(proxy, request)] += 1
        paths = {arrival.scope["path"] for arrival in pod.arrived}
        assert paths <= (RENDERED_ROUTES | OTHER_ROUTES if key == "tenant" else set()), request
    assert (pod.publisher.info.state, pod.engine.calls) == ("ready", [])
    assert bool(pod.received) == (key == "tenant")
    assert statuses.keys() >= {200, 404, 401 if key is None else 403}, "the requests got past the proxy"

    assert (await proxy.post("/warmpod/pods/a/drain", headers={"authorization": "Bearer admin"})).is_success
    assert pod.publisher.info.state == "draining"


async def test_a_pods_controls_take_one_method_and_no_request_that_came_from_a_client(fleet):
    pod, http = await fleet.add_pod("a"), await fleet.add_router()
    url = pod.url + pod_api.DRAIN_PATH
    assert (await http.post(url)).status_code == 401
    assert (await http.post(url, headers={pod_api.TOKEN_HEADER: "secret"})).status_code == 401
    assert (await http.post(url, headers=pod.token | {pod_api.HINTS_HEADER: "{}"})).status_code == 403
    for method in ("GET", "OPTIONS", "PUT"):
        assert (await http.request(method, url, headers=pod.token)).status_code == 404
    assert (pod.publisher.info.state, pod.received) == ("ready", [])
