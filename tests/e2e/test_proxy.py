"""Ray Serve's proxy fails under `warmpod serve`: at the start, where it gets no routes, and then by being killed."""

import asyncio
import shlex
import time
from contextlib import suppress

import httpx
import pytest

from cluster.launch.proxy.haproxy_file import HEADERS_S
from cluster.launch.proxy.launcher import BINARY_VARIABLE, LAUNCHER_NAME, write_launcher
from tests.support.client import wait_for
from tests.support.idlers import KINDS, idlers
from tests.support.passing import cmdline_of, name_of
from tests.support.prompts import tokens
from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]
# Under the first proxy actor every reload fails. Serve gives up after three, and still takes that proxy for healthy.
FAILING_LAUNCHER = """#!/bin/sh
[ -e "$0.first" ] || echo $PPID >"$0.first"
case "$PPID $*" in "$(cat "$0.first") "*-sf*) echo "This reload fails." >&2; exit 1;; esac
exec {launcher} "$@"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("proxy")


@pytest.fixture(scope="module")
def cluster(folder, tiny_model):
    failing = folder / f"failing-{LAUNCHER_NAME}"
    failing.write_text(FAILING_LAUNCHER.format(launcher=shlex.quote(str(write_launcher(folder)))))
    failing.chmod(0o755)
    environment = {BINARY_VARIABLE: str(failing)}
    with real_cluster(folder, tiny_model("gdn"), environment=environment, pods=1, admin_key="admin") as client:
        yield client


def events_of(cluster):
    return [event["message"] for event in cluster.status()["events"] if event["kind"] == "proxy_restarted"]


def statuses_until(cluster, has_happened):
    """Of /health, from now until it has happened. A failed connection has none."""
    statuses, started = set(), time.monotonic()

    def check():
        with suppress(httpx.TransportError):
            reply = cluster.http.get("/health")
            statuses.add(reply.status_code)
            return reply.is_success and has_happened()

    wait_for(check, 120, 0.05)
    print(f"It took {time.monotonic() - started:.1f} s")
    return statuses


def test_a_proxy_that_gets_no_routes_is_replaced_and_its_log_is_kept(cluster, folder):
    assert "HTTP Error 503" in cluster.command.output
    assert "Replacing Ray Serve's proxy" in cluster.command.output
    assert "This reload fails." in min(folder.glob("proxy-*.log")).read_text()
    wait_for(lambda: events_of(cluster) == ["Ray Serve's proxy on 127.0.0.1 failed, and was replaced."])


def test_a_killed_haproxy_comes_back_with_no_404_and_with_an_event(cluster):
    for deaths in (1, 2):
        before = len(events_of(cluster))
        for process in cluster.command.processes():
            if name_of(process) == "haproxy":
                process.kill()
        assert statuses_until(cluster, lambda: len(events_of(cluster)) > before) == {200}  # noqa: B023
        died = "HAProxy on 127.0.0.1 died, and was started again."
        assert events_of(cluster)[:deaths] == [died] * deaths


def test_a_killed_proxy_actor_is_replaced_with_no_404_and_with_an_event(cluster):
    before = len(events_of(cluster))
    [actor] = [each for each in cluster.command.processes() if cmdline_of(each)[0].startswith("ray::HAProxyManager")]
    actor.kill()
    assert statuses_until(cluster, lambda: len(events_of(cluster)) > before) <= {200, 503}
    assert events_of(cluster)[0].endswith("was replaced.")
    cluster.complete(tokens(20, "afterwards"))


async def test_serves_own_server_keeps_no_connection_without_a_key(cluster):
    async with idlers(cluster.http.base_url, KINDS.values()) as tasks:
        await asyncio.wait(tasks, timeout=4 * HEADERS_S)
        assert [kind for kind, task in zip(KINDS, tasks, strict=True) if not task.done()] == []
