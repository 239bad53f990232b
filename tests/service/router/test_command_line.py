"""The commands that only call a cluster, each in a process of its own, against a real router."""

import asyncio
import json
import subprocess
import sys

import pytest

from tests.support.fake import eventually, settled
from tests.support.real import ROOT

# Each of these takes a large share of what such a command may take in all.
SLOW_IMPORTS = {"aiohttp", "numpy", "ray", "redis", "starlette", "torch", "vllm", "yaml", "cluster.config.settings"}
PROGRAM = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from cluster.cli.main import main
main()
"""


async def warmpod(*arguments, stdin="", exit_code=0):
    """Returns its output, its lines of progress or error, and the modules that it imported."""
    command = [sys.executable, "-c", PROGRAM, *map(str, arguments)]
    run = await asyncio.to_thread(subprocess.run, command, input=stdin, capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == exit_code, run.stderr
    *said, modules = run.stderr.splitlines()
    return run.stdout, said, set(modules.split())


@pytest.fixture
async def pod(fleet):
    return await fleet.add_pod("a", control_number=0)


@pytest.fixture
async def cluster(fleet, pod, tmp_path):
    """The options with which a command reaches it."""
    (tmp_path / "a.log").write_text("a line\n")
    http = await fleet.add_router(admin_key="admin", tenants={"one": "key"}, log_dir=str(tmp_path))
    await settled(http, authorization="Bearer admin")
    return ["--url", http.base_url, "--key", "admin"]


async def test_help_imports_nothing_slow():
    output, _, modules = await warmpod("--help")
    assert "simulate" in output
    assert modules & SLOW_IMPORTS == set()


async def test_a_command_that_only_calls_a_cluster_imports_nothing_slow(cluster):
    for command in ("status", "usage", "explain", "warm -", "logs a", "uncordon a", "purge --tenant one"):
        output, _, modules = await warmpod(*command.split(), *cluster, stdin='{"prompt": "a prompt"}')
        assert output
        assert modules & SLOW_IMPORTS == set(), command


async def test_a_command_that_has_to_wait_says_what_for(cluster, pod):
    async def slow(request):
        await asyncio.sleep(1.5)
        return await type(pod).answer(pod, request)

    pod.answer = slow
    output, said, _ = await warmpod("warm", "-", "--tenant", "one", *cluster, stdin="{company} helper.")
    assert said == ["Computing the prompt on the pods"]
    assert "is warm in the cache of the tenant one." in output


async def test_explain_looks_in_the_tenants_cache_and_says_whose_it_is(fleet, cluster, pod):
    body = '{"prompt": "12345678 and more"}'
    request = await fleet.routers[0].handler.reader.parse("/v1/completions", body.encode(), "one")
    await fleet.routers[0].handler.reader.tokenize(request)
    [prompt] = request.prompts(pod.info.render_settings)
    pod.publisher.holdings[0].store(0, prompt.keys[pod.info.layout.scheme])
    pod.publisher.wake()

    async def explained(*options):
        answer = json.loads((await warmpod("explain", "--json", *options, *cluster, stdin=body))[0])
        return answer["tenant"], answer["predicted_tokens"]

    async def hits_for_the_tenant():
        return await explained("--tenant", "one") == ("one", 16)

    await eventually(hits_for_the_tenant)
    assert await explained() == ("(default)", 0)
    output, _, _ = await warmpod("explain", *cluster, stdin=body)
    assert output.startswith("This looks in the default tenant's cache.")
    _, [error], _ = await warmpod("explain", "--tenant", "a&b", *cluster, stdin=body, exit_code=1)
    assert error.endswith("No tenant is named a&b.")
