"""External groups, as the routers see them."""

from pathlib import Path

import pytest
from starlette.responses import Response

from cluster.pod.external.left_out import report_left_out
from cluster.pod.spec import from_variable
from cluster.prefix.keys import clients_salt, tenants_salt
from tests.service.router.test_command_line import warmpod
from tests.support.fake import eventually, settled, status
from tests.support.stub_engine import SECRET

GROUPS = [{"name": "own"}, {"name": "old", "external": True, "pods": 2, "host_memory": "1GiB"}]


@pytest.fixture
async def http(fleet):
    await fleet.add_pod("own-0a0a0a", group="own")
    http = await fleet.add_router(pod_groups=GROUPS, admin_key="admin", view_key="view", tenants={"one": "one"})
    http.headers["authorization"] = "Bearer admin"
    return http


async def variables_of(http):
    output, said, _ = await warmpod("join", "--url", http.base_url, "--key", "admin")
    assert said == ["Only servers on the cluster's machine can reach its Redis. For others, start it with --redis."]
    return dict(line.split("=", 1) for line in output.splitlines())


async def test_join_prints_variables_that_need_no_quotes_and_only_for_the_admin(fleet, http):
    variables = await variables_of(http)
    assert (
        variables["WARMPOD_REDIS_URL"] == fleet.redis_url and variables["WARMPOD_JOIN"].replace("-", "_").isidentifier()
    )
    spec = from_variable(variables["WARMPOD_JOIN"])
    assert (spec.info.group, spec.info.model, spec.secret, spec.pool.host_bytes) == ("old", "fake", SECRET, 1 << 30)
    for key in ("view", "one"):
        assert (await http.post("/warmpod/join", headers={"authorization": f"Bearer {key}"})).status_code == 403
    assert "The external groups are old." in (await http.post("/warmpod/join?group=own")).text


async def test_a_cluster_that_is_open_to_the_network_gives_its_secret_to_nobody(fleet):
    http = await fleet.add_router(external=True, host="0.0.0.0", allow_no_key=True)
    assert (await http.post("/warmpod/join")).status_code == 403


async def test_status_counts_the_servers_that_have_joined_beside_the_clusters_own_pods(fleet, http):
    await fleet.add_pod("old-000001", group="old", external=True)
    waiting = await eventually(lambda: awaiting(http, pods=2))
    assert waiting["state"] == "starting" and waiting["problems"][0].startswith("1 of 2 servers have joined")
    await fleet.add_pod("old-000002", group="old", external=True)
    ready = await settled(http)
    assert [pod["is_external"] for pod in ready["pods"]] == [True, True, False] and not ready["awaits_external"]


async def awaiting(http, pods):
    answer = await status(http)
    return answer["awaits_external"] and len(answer["pods"]) == pods and answer


async def test_a_cluster_with_only_external_pods_has_launched_before_any_has_joined(fleet):
    http = await fleet.add_router(external=True)
    assert len((await eventually(lambda: awaiting(http, pods=0)))["problems"]) == 1
    assert "does not supervise" in (await http.post("/warmpod/scale?pods=2")).text


async def test_commands_that_need_a_supervisor_say_so(fleet, http):
    await fleet.add_pod("old-000001", group="old", external=True)
    replies = [
        await http.post("/warmpod/scale?pods=3&group=old"),
        await http.post("/warmpod/pods/old-000001/drain"),
        await http.get("/warmpod/pods/old-000001/log"),
        await http.get("/warmpod/pods/old-00000f-r1/log"),
    ]
    assert [(reply.status_code, "does not supervise" in reply.text) for reply in replies] == [(409, True)] * 4


async def test_a_server_that_is_no_pod_is_named_with_its_reason(fleet, http):
    spec = from_variable((await variables_of(http))["WARMPOD_JOIN"])
    spec.redis_url = fleet.redis_url
    report_left_out(spec, "--grpc replaces the API server")

    async def is_named():
        return "is no pod, since --grpc replaces the API server." in " ".join((await status(http))["problems"])

    await eventually(is_named)


async def test_an_old_clients_request_counts_as_load_and_is_salted_as_the_api_keys(fleet):
    pod, http = await fleet.add_pod("a"), await fleet.add_router()
    await settled(http)
    loads = []

    async def app(scope, receive, send):
        await pod.prefill(prompt_tokens=5)
        loads.append((await eventually(lambda: busy_row(http)))["in_flight"])
        await Response()(scope, receive, send)

    async def ignore(message):
        pass

    await pod.front.serve_direct(app, "", {"type": "http", "method": "POST", "path": "/", "headers": []}, None, ignore)
    assert loads == [1] and pod.engine.requests[0].cache_salt == "@"
    assert (await settled(http))["totals"]["requests"] == 0


async def busy_row(http):
    return next((row for row in (await status(http))["pods"] if row["in_flight"]), None)


def test_no_clients_salt_passes_for_a_tenants():
    assert tenants_salt(None, clients_salt("one@")) != tenants_salt("one", None)
    assert clients_salt("plain") == "plain"


def test_the_variable_of_the_first_release_still_opens():
    """Operators keep it in their own Secrets and unit files."""
    spec = from_variable(Path(__file__).with_name("join_variable.txt").read_text())
    assert (spec.cluster, spec.secret, spec.info.group, spec.info.external) == ("default", "secret", "old", True)
    assert spec.pool.host_bytes == 1 << 30 and spec.pool.peer_host and spec.info.render_settings.model == "fake"
