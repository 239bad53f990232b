"""The chaos run's faults at the head's endpoint. Each returns what went wrong."""

import asyncio
import resource
import time
from contextlib import suppress

import httpx
import psutil
import uvloop

from cluster.launch.proxy.haproxy_file import HEADERS_S
from tests.support.client import wait_for
from tests.support.hosts import HEAD
from tests.support.idlers import KINDS, idle_until_closed
from tests.support.passing import name_of

BACK_WITHIN_S = 5
GIVE_UP_S = 120
SILENT_CONNECTIONS = 6000
OTHERS_OF_A_KIND = 5
SILENT_FOR_S = 60
HEALTH_WITHIN_S = 2 * HEADERS_S  # at a full endpoint, it waits until silent connections are closed


def health_status(cluster):
    """On a new connection. It is None if that fails."""
    with suppress(httpx.TransportError), httpx.Client(timeout=GIVE_UP_S, trust_env=False, verify=False) as http:
        return http.get(f"{cluster.url}/health").status_code


def kill_haproxy(hosts, cluster):
    def count_events():
        return sum("HAProxy" in event["message"] for event in cluster.status()["events"])

    def is_back():
        statuses.append(health_status(cluster))
        return statuses[-1] == 200

    events_before = count_events()
    statuses = []
    victims = [process for process in hosts.processes(HEAD) if name_of(process) == "haproxy"]
    assert victims
    killed_at = time.monotonic()
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    wait_for(is_back, GIVE_UP_S)
    back_s = time.monotonic() - killed_at
    print(f"  the endpoint was back after {back_s:.1f} s")
    time.sleep(BACK_WITHIN_S)
    checks = {
        f"the endpoint was closed for over {BACK_WITHIN_S} s": back_s <= BACK_WITHIN_S,
        "the endpoint answered 404": 404 not in statuses,
        "status had not exactly one event for it": count_events() == events_before + 1,
    }
    return [name for name, passed in checks.items() if not passed]


def hold_silent_connections(cluster):
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    answers = uvloop.run(_ask_health_beside_idlers(cluster))
    slowest_s = max(seconds for _, seconds in answers)
    print(f"  beside {SILENT_CONNECTIONS} silent connections, the slowest /health took {slowest_s:.1f} s")
    checks = {
        "/health failed": {status for status, _ in answers} == {200},
        f"/health took over {HEALTH_WITHIN_S} s": slowest_s <= HEALTH_WITHIN_S,
    }
    return [name for name, passed in checks.items() if not passed]


async def _ask_health_beside_idlers(cluster):
    """Returns each answer's status and seconds."""

    async def idle_again_and_again(kind):
        while True:
            with suppress(OSError):
                await idle_until_closed(cluster.http.base_url, *kind)
            await asyncio.sleep(0.1)

    kinds = [KINDS["nothing"]] * SILENT_CONNECTIONS + list(KINDS.values()) * OTHERS_OF_A_KIND
    idlers = [asyncio.create_task(idle_again_and_again(kind)) for kind in kinds]
    answers = []
    deadline = time.monotonic() + SILENT_FOR_S
    while time.monotonic() < deadline:
        await asyncio.sleep(1)
        asked_at = time.monotonic()
        answers.append((await asyncio.to_thread(health_status, cluster), time.monotonic() - asked_at))
    for idler in idlers:
        idler.cancel()
    await asyncio.wait(idlers)
    return answers
