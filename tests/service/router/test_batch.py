"""`warmpod batch` against real routers."""

import asyncio
import json
import random
import subprocess
import sys
import tracemalloc

import pytest
from starlette.responses import JSONResponse

from cluster.cli.batch import client, job
from cluster.errors import WarmpodError
from cluster.prefix.layout import CacheGroup, Layout
from tests.support.agreement import read_log
from tests.support.fake import LAYOUT, eventually, settled, status
from tests.support.real import ROOT

ADMIN = {"authorization": "Bearer admin"}
HYBRID = Layout(LAYOUT.scheme, (CacheGroup("full", 64, (0,)), CacheGroup("mamba", 64, (1,))), 64, 4)


def line(custom_id, prompt, **body):
    body = {"max_tokens": 1, "prompt": prompt, "model": "fake"} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body})


def text(seed, words):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(1000):03}" for _ in range(words))


class Setup:
    """The pod answers with the end of the prompt, and notes the order in which prompts begin and end."""

    def __init__(self, fleet, folder):
        self.fleet, self.input, self.output = fleet, folder / "in.jsonl", folder / "out.jsonl"
        self.events, self.failures, self.most_at_once, self.turn = [], {}, 0, asyncio.Event()
        self.turn.set()

    async def start(self, slots=8, **settings):
        self.pod = await self.fleet.add_pod("a", slots=slots, context_tokens=1 << 20, layout=HYBRID, model="fake")
        self.pod.answer = self._answer
        self.http = await self.fleet.add_router(admin_key="admin", **{"api_key": "key"} | settings)
        await settled(self.http, **ADMIN)
        return self

    async def _answer(self, request):
        if request.method == "GET":
            return JSONResponse({})
        body = await request.json()
        prompt = body["prompt"]
        if failures := self.failures.get(prompt):
            return JSONResponse({"error": {"message": "no good"}}, failures.pop(0))
        self.events.append(("began", prompt[:500], request.state.tracked.hints.scheduler_hints))
        self.most_at_once = max(self.most_at_once, self.pod.open_requests)
        await self.turn.wait()
        await asyncio.sleep(0.01)
        self.events.append(("ended", prompt[:500], None))
        return JSONResponse({"text": prompt[-8:], "stream": body.get("stream")})

    def write(self, *lines):
        self.input.write_text("\n".join(lines))

    async def run(self, key="key"):
        await asyncio.to_thread(job.run_batch, self.input, self.output, str(self.http.base_url), key)
        return {row["custom_id"]: row for row in read_log(self.output)}

    def began(self):
        return [prompt for event, prompt, _ in self.events if event == "began"]


@pytest.fixture
def setup(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "RETRY_S", 0.01)
    return Setup(fleet, tmp_path)


async def test_a_large_file_fills_the_fleet_in_the_class_batch_and_is_never_refused(setup):
    await setup.start(slots=24, limits={"queue": 8})
    setup.write(*(line(f"id-{number}", f"prompt {number:08}", stream=True) for number in range(400)))
    setup.turn.clear()
    running = asyncio.create_task(setup.run())
    await eventually(lambda: setup.pod.open_requests == 30)
    setup.turn.set()
    rows = await running
    assert len(read_log(setup.output)) == 400
    assert all(rows[f"id-{n}"]["response"]["body"] == {"text": f"{n:08}", "stream": None} for n in range(400))
    assert rows["id-0"]["error"] is None and rows["id-0"]["response"]["status_code"] == 200
    [row] = (await settled(setup.http, **ADMIN))["service"]
    assert (row["class"], row["requests"], row["refusals"]) == ("batch", 400, 0)


async def test_each_prefix_is_computed_first_by_one_request_which_leaves_a_checkpoint_there(setup):
    await setup.start()
    prefixes = [text(seed, 140) for seed in range(8)]
    prompts = [f"{prefix} {text(f'{prefix}{n}', 100)}" for prefix in prefixes for n in range(30)]
    random.Random(0).shuffle(prompts)
    setup.write(*(line(str(number), prompt) for number, prompt in enumerate(prompts)))
    await setup.run()
    for prefix in prefixes:
        events = [(event, hints) for event, prompt, hints in setup.events if prefix.startswith(prompt)]
        assert [event for event, _ in events[:3]] == ["began", "ended", "began"]
        assert any(len(prefix) - 12 <= position <= len(prefix) + 1 for position in events[0][1].checkpoints)
        assert len(prefix) - 12 <= events[0][1].reused_tokens <= len(prefix) + 1
    began = setup.began()
    spans = [(began.index(each), len(began) - began[::-1].index(each)) for each in set(began)]
    assert max(sum(start <= place < end for start, end in spans) for place in range(len(began))) <= 3


async def test_killed_and_run_again_it_sends_only_what_is_left(setup):
    await setup.start()
    setup.write(*(line(number, f"prompt {number:08}") for number in range(300)))
    arguments = ["batch", setup.input, "--output", setup.output, "--url", str(setup.http.base_url), "--key", "key"]
    command = [sys.executable, "-c", "from cluster.cli.main import main; main()", *arguments]
    with subprocess.Popen(command, cwd=ROOT) as process:
        await eventually(lambda: len(setup.events) > 200)
        setup.turn.clear()
        with pytest.raises(WarmpodError, match="Another `warmpod batch` is writing"):
            await setup.run()
        process.kill()
    await eventually(lambda: not setup.pod.open_requests)
    setup.turn.set()
    setup.output.write_bytes(setup.output.read_bytes()[:-20])  # as if it died in a write
    done = setup.output.read_text().count("\n")
    setup.events.clear()
    assert sorted(await setup.run()) == list(range(300)) and len(read_log(setup.output)) == 300
    assert 50 < done == 300 - len(setup.began())


async def test_a_bad_line_gets_an_error_row_that_names_it_and_is_tried_again_once_mended(setup, capsys):
    await setup.start()
    good = line("good", "fine")
    lines = [
        good,
        "{not json",
        "",
        "[]",
        good,
        '{"body": {}}',
        line("url", "a").replace("/v1/completions", "/warmpod/purge"),
    ]
    lines += ['{"custom_id": "body", "url": "/completions"}', line("refused", "wrong"), line("flaky", "flaky")]
    setup.input.write_bytes("\r\n".join([*lines, '{"custom_id": "é"}']).encode("cp1252"))
    setup.failures = {"wrong": [400], "flaky": [500, 429]}
    await setup.run()
    errors = sorted((row["error"]["message"], row["custom_id"]) for row in read_log(setup.output) if row["error"])
    assert [(message.split(" (")[0], custom_id) for message, custom_id in errors] == [
        ("Line 11: it is not UTF-8.", None),
        ("Line 2: it is not JSON", None),
        ("Line 4: it is not a JSON object.", None),
        ("Line 5: it has the custom_id of line 1.", "good"),
        ("Line 6: it needs a custom_id, as text.", None),
        ("Line 7: its url must be an inference route, such as /v1/chat/completions.", "url"),
        ("Line 8: it needs a body, as a JSON object.", "body"),
        ("Line 9: no good", "refused"),
    ]
    assert "2 of 10 requests are answered" in capsys.readouterr().out
    setup.write(good, line("refused", "mended"), line("flaky", "flaky"))
    rows = await setup.run()
    assert len(read_log(setup.output)) == 3 and rows["refused"]["error"] is None
    assert sorted(setup.began()) == ["fine", "flaky", "mended"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_from_windows_reads_like_a_clean_one(setup, encoding):
    await setup.start()
    setup.input.write_bytes(f"{line('é', 'one')}\r\n\r\n{line('b', 'two')}\r\n".encode(encoding))
    assert {name: row["response"]["body"]["text"] for name, row in (await setup.run()).items()} == {
        "é": "one",
        "b": "two",
    }


async def test_an_output_that_belongs_to_something_else_is_left_alone(setup):
    await setup.start()
    setup.write(line("1", "first"))
    await setup.run()
    answered = setup.output.read_bytes()
    setup.write(line("1", "second"))
    with pytest.raises(WarmpodError, match="custom_id of line 1, but to another request"):
        await setup.run()
    assert setup.output.read_bytes() == answered
    setup.output = setup.input
    with pytest.raises(WarmpodError, match=r"Line 1 of .* is not a batch's answer"):
        await setup.run()
    assert setup.input.read_text() == line("1", "second")


async def test_it_keeps_to_its_tenants_requests_at_once(setup):
    await setup.start(tenants={"jobs": {"keys": "jobs", "max_requests": 3}})
    setup.write(*(line(number, f"prompt {number}") for number in range(40)))
    assert len(await setup.run("jobs")) == 40
    assert setup.most_at_once <= 3 and (await status(setup.http, **ADMIN))["routers"][0]["refused"] == {}


async def test_a_wrong_key_or_a_long_outage_stops_it_with_no_error_row(setup, monkeypatch):
    await setup.start()
    setup.write(line("1", "first"))
    with pytest.raises(WarmpodError, match="answered 401: give the API key"):
        await setup.run("wrong")
    monkeypatch.setattr(client, "MAX_OUTAGE_S", 0.1)
    setup.failures = {"first": [503] * 1000}
    with pytest.raises(WarmpodError, match="Run it again to go on"):
        await setup.run()
    assert setup.output.read_bytes() == b""


def test_memory_does_not_hold_the_bodies(tmp_path):
    shared = text(0, 10_000)
    (tmp_path / "in").write_text("\n".join(line(n, f"{shared} {n % 10}{shared} {n}") for n in range(300)))
    tracemalloc.start()
    try:
        with pytest.raises(WarmpodError, match="No warmpod cluster answers"):
            job.run_batch(tmp_path / "in", tmp_path / "out", "127.0.0.1:1", None)
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "in").stat().st_size / 10
    finally:
        tracemalloc.stop()
