"""What docs/litellm.md says, with that page's own files. test_litellm.py runs this in a network namespace."""

import asyncio
import json
import os
import re
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from string import Template
from types import SimpleNamespace

import httpx
import pytest
import pytest_asyncio
import yaml
from starlette.responses import JSONResponse

from cluster.launch.processes import free_port
from cluster.launch.redis_server import ensure_redis, start_redis
from tests.support.api_answers import CACHED_TOKENS, TEXT, answer_in_kind
from tests.support.fake import FakeCluster, eventually, settled

PAGE = (Path(__file__).parents[2] / "docs/litellm.md").read_text()
ONE_KEY, TENANTS, TEAMS, CALLBACK = re.findall(r"^```\w+\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
KEYS = {"WARMPOD_API_KEY": "all", "SUPPORT_KEY": "support", "EVALS_KEY": "evals", "LITELLM_MASTER_KEY": "sk-made-up"}
# LiteLLM would download each of these.
DOWNLOADS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
ADMIN = {"authorization": "Bearer admin"}
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    CHAT: {"messages": HELLO, "user": "user-1"},
    MESSAGES: {"messages": HELLO, "max_tokens": 5, "metadata": {"user_id": "user-1"}},
    RESPONSES: {"input": "Hello", "user": "user-1"},
}

pytestmark = pytest.mark.asyncio(loop_scope="module")
each_route = pytest.mark.parametrize("route", BODIES)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@asynccontextmanager
async def litellm_before(router, folder):
    (folder / "litellm.yaml").write_text(ONE_KEY + TEAMS)
    (folder / "retry_after.py").write_text(CALLBACK)
    environment = KEYS | {"HOME": str(folder), "WARMPOD_URL": str(router.base_url.join("/v1"))}
    environment |= {f"LITELLM_LOCAL_{name}": "True" for name in DOWNLOADS}
    port = free_port()
    command = [os.environ["WARMPOD_TEST_LITELLM"], "--config=litellm.yaml", "--host=127.0.0.1", f"--port={port}"]
    process = await asyncio.create_subprocess_exec(*command, cwd=folder, env=environment)
    key = {"authorization": f"Bearer {KEYS['LITELLM_MASTER_KEY']}"}
    proxy = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", headers=key, timeout=60, trust_env=False)

    async def answers():
        assert process.returncode is None
        await asyncio.sleep(0.2)
        with suppress(httpx.ConnectError):
            return await proxy.get("/health/liveliness")

    try:
        async with proxy:
            await eventually(answers, timeout_s=180)
            yield proxy
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    url, redis = start_redis(ensure_redis(print), folder)
    async with AsyncExitStack() as stack:
        stack.callback(redis.wait)
        stack.callback(redis.kill)
        fleet = await stack.enter_async_context(FakeCluster(url))
        pod = await fleet.add_pod("a", names=("local",), slots=256)
        tenants = yaml.safe_load(Template(TENANTS).substitute(KEYS))["tenants"]
        log = folder / "access.log"
        router = await fleet.add_router(api_key="all", admin_key="admin", tenants=tenants, access_log=str(log))
        await settled(router, **ADMIN)
        proxy = await stack.enter_async_context(litellm_before(router, folder))
        yield SimpleNamespace(pod=pod, router=router, proxy=proxy, log=log, tenants=tenants)


@pytest.fixture(autouse=True)
def _pod_answers(site):
    site.pod.answer = answer_in_kind


def records(site):
    return [json.loads(line) for line in site.log.read_text().splitlines()] if site.log.exists() else []


async def ask(site, route, model, headers=None, **fields):
    """Returns LiteLLM's reply, and the access log's record of the one request that it has sent."""
    before = len(records(site))
    reply = await site.proxy.post(route, json=BODIES[route] | {"model": model} | fields, headers=headers)
    [record] = await eventually(lambda: records(site)[before:])
    assert record["route"] == route
    return reply, record


async def class_of(*request, **fields):
    reply, record = await ask(*request, **fields)
    assert reply.status_code == 200
    return record["class"]


@each_route
async def test_with_one_key_the_class_comes_from_the_models_name_or_the_header(site, route):
    assert await class_of(site, route, "local") == "standard"
    assert await class_of(site, route, "local-chat") == "interactive"
    assert await class_of(site, route, "local-batch") == "batch"
    assert await class_of(site, route, "local", {"x-warmpod-class": "batch"}) == "batch"


@pytest.mark.parametrize(("route", "expected"), [(CHAT, "batch"), (RESPONSES, "batch"), (MESSAGES, "standard")])
async def test_service_tier_arrives_except_on_messages(site, route, expected):
    assert await class_of(site, route, "local", service_tier="flex") == expected


@each_route
async def test_only_a_tenant_keeps_a_client_from_raising_its_class(site, route):
    raised = {"x-warmpod-class": "interactive"}
    assert await class_of(site, route, "local-batch", extra_headers=raised) == "interactive"
    assert await class_of(site, route, "evals", extra_headers=raised) == "batch"


@each_route
async def test_a_team_gets_its_tenants_class_and_its_user_is_logged(site, route):
    _, record = await ask(site, route, "support")
    assert (record["tenant"], record["class"], record["user"]) == ("support", "interactive", "user-1")


@each_route
@streamed_or_not
async def test_cached_tokens_come_back(site, route, stream):
    options = {"stream_options": {"include_usage": True}} if stream and route == CHAT else {}
    reply, _ = await ask(site, route, "local", stream=stream, **options)
    assert TEXT in reply.text
    assert re.findall(r'"(?:cached_tokens|cache_read_input_tokens)": ?(\d+)', reply.text)[-1] == str(CACHED_TOKENS)


@each_route
@streamed_or_not
async def test_a_tenant_at_its_limit_is_asked_once_and_stops_no_other(site, route, stream):
    release = asyncio.Event()

    async def answer_later(request):
        await release.wait()
        return await answer_in_kind(request)

    site.pod.answer = answer_later
    limit = site.tenants["evals"]["max_requests"]
    body = BODIES[CHAT] | {"model": "local"}
    held = asyncio.gather(*(site.router.post(CHAT, json=body, headers={"x-api-key": "evals"}) for _ in range(limit)))
    try:
        await eventually(lambda: site.pod.open_requests == limit)
        site.pod.answer = answer_in_kind
        refused, record = await ask(site, route, "evals", stream=stream)
        assert (refused.status_code, record["status"]) == (429, 429)
        assert ("retry-after" in refused.headers) == (route != MESSAGES)
        assert await class_of(site, route, "support") == "interactive"
    finally:
        release.set()
        await held
        await settled(site.router, **ADMIN)
    assert await class_of(site, route, "evals") == "batch"


async def test_one_clients_404_stops_no_other_client(site):
    async def not_found(request):
        return JSONResponse({"error": {"message": "Not found."}}, 404)

    site.pod.answer = not_found
    reply, _ = await ask(site, CHAT, "local")
    assert reply.status_code == 404
    site.pod.answer = answer_in_kind
    assert await class_of(site, CHAT, "local") == "standard"


@each_route
async def test_a_request_that_times_out_is_sent_once_and_stops(site, route):
    site.pod.answer = lambda request: asyncio.Future()
    before = len(site.pod.received)
    reply = await site.proxy.post(route, json=BODIES[route] | {"model": "local-batch", "timeout": 1})
    assert reply.status_code == 408
    await eventually(lambda: not site.pod.open_requests)
    assert len(site.pod.received) == before + 1
