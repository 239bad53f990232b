"""Usage on disk, its route and its command, and its agreement with the access log and the totals."""

import asyncio
import csv
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.pod import records
from cluster.router import pod_watch
from cluster.router.records import carry_over, usage
from cluster.router.records.ledger import parse_days
from tests.service.router.test_faults import chunk
from tests.service.router.test_split import LONG, add_role
from tests.support.agreement import billed, check_agreement, read_log
from tests.support.carrying import proxy_before
from tests.support.fake import FakeCluster, eventually, settled, status
from tests.support.real import WARMPOD
from tests.support.stub_engine import cut, cut_connections

KEYS = {"tenants": {"one": "key-one", "two": "key-two"}, "admin_key": "admin", "view_key": "view", "api_key": "api"}
ONE, ADMIN = {"authorization": "Bearer key-one"}, {"authorization": "Bearer admin"}
PLAIN, STREAM = {"prompt": "Once upon"}, {"prompt": "Once upon", "stream": True}
ONE_ANSWER = [1, 100, 60, 3]


def answering(hit_tokens=60, prompt_tokens=100, go_on=None):
    """An answer of three tokens, which waits for `go_on` before the third."""

    async def events(request):
        async with request.state.pod.generating(prompt_tokens + len(request.state.tracked.answered), hit_tokens) as out:
            out += [1, 2]
            yield chunk("ab", [1, 2])
            if go_on:
                await go_on.wait()
            out.append(3)
        yield chunk("c", [3], "stop")

    async def answer(request):
        if (await request.json()).get("stream"):
            return StreamingResponse(events(request), media_type="text/event-stream")
        return JSONResponse(len([event async for event in events(request)]))

    return answer


def without_metrics(answer):
    async def or_nothing(request):
        return await answer(request) if request.method == "POST" else Response()

    return or_nothing


@pytest.fixture
def books(fleet, tmp_path):
    log = tmp_path / "access.log"

    async def add_pod(name, answer=None, model="chat"):
        pod = await fleet.add_pod(name, names=(model,))
        pod.answer = without_metrics(answer or answering())
        return pod

    async def add_router(carried=False, **settings):
        http = await fleet.add_router(behind_our_proxy=carried, access_log=str(log), **KEYS | settings)
        await settled(http, **ADMIN)
        return await fleet.enter_async_context(proxy_before(http.base_url)) if carried else http

    async def agreed(http):
        async def is_settled():
            found = await status(http, **ADMIN)
            return found["settled"] and found

        found = await eventually(is_settled)
        metrics = (await http.get("/metrics", headers=ADMIN)).text
        return check_agreement(await rows(http), found, metrics, read_log(log))

    return SimpleNamespace(add_pod=add_pod, add_router=add_router, agreed=agreed, lines=lambda: read_log(log))


def ask(http, body=PLAIN, headers=ONE, path="/v1/completions"):
    return http.post(path, json=body, headers=headers)


async def rows(http, headers=ADMIN, **query):
    return (await http.get("/warmpod/usage", headers=headers, params=query)).raise_for_status().json()


async def command(http, *arguments):
    pipes = dict.fromkeys(["stdout", "stderr"], asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(WARMPOD, "usage", "--url", str(http.base_url), *arguments, **pipes)
    output, errors = await process.communicate()
    return process.returncode, (errors if process.returncode else output).decode()


async def test_every_router_gives_the_sums_of_all_and_a_key_gets_the_rows_that_it_may_see(books):
    await books.add_pod("a", model='a "b" ü 模')
    routers = [await books.add_router(), await books.add_router()]
    for place, key in enumerate(["key-one", "key-one", "key-two", "api"]):
        await ask(routers[place % 2], STREAM if place % 3 else PLAIN, {"x-api-key": key})
    assert [await books.agreed(http) for http in routers] == [[4, 400, 240, 12]] * 2
    everyone = ["(default)", "one", "two"]
    wanted = {"admin": everyone, "view": everyone, "key-one": ["one"], "key-two": ["two"], "api": ["(default)"]}
    for key, tenants in wanted.items():
        assert [row["tenant"] for row in await rows(routers[0], {"x-api-key": key}, tenant="two")] == tenants
    for headers in ({}, {"x-api-key": "wrong"}):
        assert (await routers[0].get("/warmpod/usage", headers=headers)).status_code == 401
    [row] = await rows(routers[0], ONE)
    assert list(row) == ["day", "tenant", "model", "requests", "prompt_tokens", "cached_tokens", "output_tokens"]
    assert await rows(routers[0], to="2020-01-01") == await rows(routers[0], **{"from": "9000-01-01"}) == []
    overview = (await routers[0].get("/warmpod/overview", headers=ADMIN)).json()
    assert [{"day": row["day"]} | each for each in overview["usage"]] == await rows(routers[0])


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"from": "yesterday"}, "`from` must be a day such as"),
        ({"to": "20261201"}, "`to` must be a day such as"),
        ({"to": "2026-02-30"}, "no day of the calendar"),
        ({"from": "2026-12-02", "to": "2026-12-01"}, "is after"),
    ],
)
async def test_a_bad_day_is_named(fleet, query, words):
    reply = await (await fleet.add_router()).get("/warmpod/usage", params=query)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


async def test_the_command_prints_a_table_json_and_csv_that_runs_no_formula(books):
    await books.add_pod("a", model='=cmd("a,b")[bold]')
    http = await books.add_router()
    await ask(http)
    await books.agreed(http)
    [row] = await rows(http)
    forms = [["--json"], ["--csv", "--from", row["day"]], [], ["--json", "--csv"], ["--to", "2026-13-01"]]
    as_json, as_csv, table, *refused = await asyncio.gather(
        *(command(http, "--key", "key-one", *each) for each in forms)
    )
    assert json.loads(as_json[1]) == [row]
    cells = {name: str(value) for name, value in row.items()} | {"model": "'" + row["model"]}
    assert list(csv.DictReader(as_csv[1].splitlines())) == [cells]
    assert row["model"] in table[1]
    assert [(code, len(text.splitlines())) for code, text in refused] == [(1, 1)] * 2


@pytest.mark.parametrize("kind", ["plain", "relayed", "carried"])
async def test_a_request_that_its_client_left_counts_the_same_everywhere(books, kind):
    pod = await books.add_pod("a", answering(go_on=asyncio.Event()))
    http = await books.add_router(carried=kind == "carried")
    if kind == "plain":
        asking = asyncio.create_task(ask(http))
        await eventually(lambda: pod.engine.requests)
        asking.cancel()
    else:
        async with http.stream("POST", "/v1/completions", json=STREAM, headers=ONE) as reply:
            await anext(chunks := reply.aiter_raw())
            await eventually(lambda: len(pod.collections) == (kind == "carried"))
            await chunks.aclose()
    assert await books.agreed(http) == [1, 100, 60, 2]
    assert [line["error"] for line in books.lines()] == ["The client left."]


async def test_a_request_that_is_slow_to_stop_counts_once_it_has(books, monkeypatch):
    async def answer(request):
        running.append(asyncio.create_task(answering(go_on=go_on)(request)))
        await asyncio.Future()

    monkeypatch.setattr(records, "END_WAIT_S", 0.05)
    running, go_on = [], asyncio.Event()
    pod, http = await books.add_pod("a", answer), await books.add_router()
    asking = asyncio.create_task(ask(http))
    await eventually(lambda: pod.engine.requests)
    asking.cancel()
    assert await books.agreed(http) == [0] * 4
    go_on.set()
    await eventually(lambda: billed(books.lines()))
    assert await books.agreed(http) == ONE_ANSWER


@pytest.mark.parametrize("body", [PLAIN, STREAM], ids=["retried", "resumed"])
@pytest.mark.parametrize("fault", ["killed", "cut off"])
async def test_a_request_that_moves_counts_once_even_if_its_first_pod_finishes_it(books, monkeypatch, body, fault):
    monkeypatch.setattr(pod_watch, "SILENT_S", 0)
    monkeypatch.setattr(pod_watch, "LOST_TICKS", 2 if fault == "cut off" else 100)
    no_replay = SimpleNamespace(replay_answer=lambda *arguments: None)  # the stub gives the whole answer again
    monkeypatch.setitem(sys.modules, "cluster.pod.answer_replay", no_replay)
    go_on = asyncio.Event()
    first, _ = await books.add_pod("a", answering(90, go_on=go_on)), await books.add_pod("b")
    first.hold(PLAIN["prompt"])
    http = await books.add_router(pods=2, resume_streams=True)
    asking = asyncio.create_task(ask(http, body))
    await eventually(lambda: first.engine.requests)
    await asyncio.sleep(0.1)
    if fault == "killed":
        await first.stop()
    else:
        first.thawed.clear()
    assert (await asking).status_code == 200
    go_on.set()
    first.thawed.set()
    assert await books.agreed(http) == ONE_ANSWER
    assert [line["pod"] for line in books.lines()] == ["b"]


async def test_a_pod_that_dies_before_it_can_tell_redis_loses_nothing(books):
    pod, http = await books.add_pod("a"), await books.add_router()
    pod.publishing.cancel()
    await ask(http)
    await pod.stop()
    assert await books.agreed(http) == ONE_ANSWER


async def test_a_stream_that_outlives_its_router_is_counted_and_logged_by_one_other(fleet, books):
    pod = await books.add_pod("a", answering(go_on=(go_on := asyncio.Event())))
    proxy, other, _ = await books.add_router(carried=True), await books.add_router(), await books.add_router()
    async with proxy.stream("POST", "/v1/completions", json=STREAM, headers=ONE | {"x-request-id": "mine"}) as reply:
        await eventually(lambda: pod.collections)
        fleet.routers[0]._journal.end = lambda entry: None  # a dead router writes nothing
        cut_connections(fleet.servers[0])
        await eventually(lambda: not fleet.routers[0].fleet.load("a").weight)
        await asyncio.sleep(0.1)
        go_on.set()
        await reply.aread()
    await eventually(lambda: any(router._journal.shared.progress.number for router in fleet.routers))
    assert await books.agreed(other) == ONE_ANSWER
    assert [(line["request_id"], line["tenant"], line["pod"]) for line in books.lines()] == [("mine", "one", "a")]


async def test_a_background_response_counts_when_it_ends(books):
    async def answer(request):
        async def work():
            await go_on.wait()
            await answering()(request)

        running.append(asyncio.create_task(work()))
        return JSONResponse({})

    running, go_on = [], asyncio.Event()
    await books.add_pod("a", answer)
    http = await books.add_router(stored_responses=1)
    await ask(http, PLAIN | {"background": True}, path="/v1/responses")
    assert await books.agreed(http) == [0] * 4
    go_on.set()
    await eventually(lambda: billed(books.lines()))
    assert await books.agreed(http) == ONE_ANSWER


@pytest.mark.parametrize(("restored_tokens", "cached_tokens"), [(400, 200), (40, 40), (None, None)])
async def test_a_split_request_counts_once_with_the_hit_that_its_client_saw(
    fleet, books, restored_tokens, cached_tokens
):
    async def prefilled(request):
        await request.state.pod.prefill(len(LONG), 200)
        return Response()

    prefill, decode = await add_role(fleet, "p", "prefill"), await add_role(fleet, "d", "decode")
    prefill.answer = without_metrics(prefilled)
    decode.answer = without_metrics(answering(restored_tokens, len(LONG)) if restored_tokens else cut)
    http = await books.add_router(pods=2, split_tokens=100)
    reply = await ask(http, {"prompt": LONG})
    if restored_tokens:
        assert await books.agreed(http) == [1, len(LONG), cached_tokens, 3]
        assert books.lines()[0]["miss"] and prefill.publisher.served.hit_tokens == 200
    else:  # the prefill pod answers in its place
        assert (reply.headers["x-warmpod-pod"], await books.agreed(http)) == ("p", [1, len(LONG), 200, 0])


async def test_a_hit_counts_once_although_its_answer_overtakes_the_engines_report(books):
    async def answer(request):
        tracker = request.state.pod._trackers[0]
        tracker.has_hook, apply = True, tracker.apply
        tracker.apply = lambda report: asyncio.get_running_loop().call_later(delay_s, apply, report)
        try:
            return await answering()(request)
        finally:
            tracker.apply = apply

    await books.add_pod("a", answer)
    http = await books.add_router()
    for delay_s in (0.05, records.REPORT_WAIT_S + 0.1):  # noqa: B007
        await ask(http)
    await asyncio.sleep(0.2)
    assert await books.agreed(http) == [2 * count for count in ONE_ANSWER]


async def test_warming_counts_nowhere(books):
    await books.add_pod("a")
    http = await books.add_router()
    (await ask(http, headers=ADMIN, path="/warmpod/warm")).raise_for_status()
    await ask(http)
    assert await books.agreed(http) == ONE_ANSWER
    assert (await status(http, **ADMIN))["pods"][0]["cached_tokens"] == 60


@pytest.mark.parametrize("fault", ["emptied", "full", "read-only"])
async def test_usage_needs_no_redis_and_the_totals_catch_up(fleet, books, fault):
    await books.add_pod("a")
    http, other, redis = await books.add_router(), await books.add_router(), leases.connect(fleet.redis_url)
    await ask(http)
    await books.agreed(other)
    start, end = {
        "emptied": ("FLUSHALL", "PING"),
        "full": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        "read-only": ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
    }[fault]
    await redis.execute_command(*start.split())
    await ask(http)

    async def has_both():
        return [row["requests"] for row in await rows(other)] == [2]

    await eventually(has_both)
    await redis.execute_command(*end.split())
    await settled(other, **ADMIN)
    assert await books.agreed(http) == [2 * count for count in ONE_ANSWER]


async def test_usage_outlasts_its_cluster_and_another_name_has_its_own(redis_server):
    for launches in (1, 2):
        async with FakeCluster(redis_server.url) as fleet:
            (await fleet.add_pod("a")).answer = answering()
            http = await fleet.add_router()
            await settled(http)
            assert sum(row["requests"] for row in await rows(http)) == 2 * (launches - 1)
            assert await rows(await fleet.add_router(name="other")) == []
            for _ in range(2):  # the second waits for its turn to be saved
                await ask(http)
        await leases.connect(redis_server.url).flushall()


async def test_a_folder_that_cannot_be_written_is_named_and_loses_nothing(books, tmp_path):
    (blocker := tmp_path / "state").touch()
    await books.add_pod("a")
    http = await books.add_router(state_dir=str(blocker))
    assert (await ask(http)).status_code == 200

    async def problems():
        return " ".join((await status(http, **ADMIN))["problems"])

    async def has_recovered():
        return not await problems()

    await eventually(lambda: rows(http))
    assert await books.agreed(http) == ONE_ANSWER
    assert f"Usage cannot be written to {blocker}" in await problems()
    blocker.unlink()
    await eventually(has_recovered)
    assert await rows(await books.add_router(state_dir=str(blocker))) == await rows(http)


async def test_a_save_whose_answer_is_lost_counts_once_and_each_day_has_its_own_sums(tmp_path):
    async def loses_answer(*arguments):
        answer = await call(*arguments)
        if losing:
            raise WarmpodError("No answer.")
        return answer

    call, losing = usage.in_this_process(str(tmp_path / "usage")), True
    sums, midnight = usage.Usage(loses_answer), 1798761600
    for at in (midnight - 1, midnight, midnight - 1, midnight + 1):  # a clock can be set back
        sums.add(at, "one", "chat", (1, 1, 1, 1))
        await sums.save()
    assert "No answer." in sums.problem
    losing = False
    await sums.save()
    found = [(row["day"], row["requests"]) for row in await sums.rows(parse_days(None, None), None)]
    assert found == [("2026-12-31", 2), ("2027-01-01", 2)] and not (sums.problem or sums.busy)


async def test_what_an_earlier_release_left_in_redis_is_carried_over_once(fleet, books, monkeypatch):
    """The file has the bytes that commit 2e12418 wrote for a live pod, a folded one, and one that came back."""
    redis = leases.connect(fleet.redis_url)
    for key, value in json.loads(Path(__file__).with_name("usage_in_redis.json").read_text()).items():
        if isinstance(value, dict):
            await redis.hset(key, mapping={pod: bytes.fromhex(record) for pod, record in value.items()})
        else:
            await redis.set(key, bytes.fromhex(value))
    await books.add_pod("a")
    http = await books.add_router()
    first = await eventually(lambda: rows(http))
    assert [list(row.values())[1:] for row in first] == [
        ["(default)", "my model", 2, 30, 0, 8],
        ["one", "chat", 1111, 111100, 55550, 5555],
    ]
    monkeypatch.setattr(carry_over, "time", SimpleNamespace(time=lambda: time.time() + 24 * 3600))
    assert await rows(await books.add_router()) == first
    await redis.flushall()
    assert await rows(await books.add_router()) == first
