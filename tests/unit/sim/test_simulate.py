import json
import subprocess
from xml.etree import ElementTree

import pytest

from cluster.errors import WarmpodError
from cluster.routing import cost
from cluster.sim.arrivals import arrivals
from cluster.sim.policies import NAMED
from cluster.sim.replay import replay
from cluster.sim.setup import Setup
from cluster.sim.study import Study
from cluster.sim.traces import read_trace
from tests.support.real import WARMPOD


def line(at_ms, ids, tokens=None, answer_tokens=20):
    return {
        "timestamp": at_ms,
        "input_length": tokens or 512 * len(ids) - 9,
        "output_length": answer_tokens,
        "hash_ids": ids,
    }


def chats(count=12, turns=6):
    """Over one system prompt."""
    own = [[0, 1, 2, 3, *range(100 * chat + 100, 100 * chat + 200)] for chat in range(count)]
    return [
        line(400 * (turn * count + chat), own[chat][: 8 + 3 * turn]) for turn in range(turns) for chat in range(count)
    ]


def write(folder, lines, name="trace.jsonl"):
    (folder / name).write_text("".join(json.dumps(each) + "\n" for each in lines))
    return folder / name


def conversation(*turns):
    return {"block_size": 64, "tool_tokens": 64, "system_tokens": 10, "requests": list(turns)}


def turn(t, blocks):
    return {"t": t, "type": "n", "in": 64 * blocks + 5, "out": 7, "hash_ids": list(range(blocks))}


def simulate(*arguments):
    return subprocess.run([WARMPOD, "simulate", *map(str, arguments)], capture_output=True, text=True)


def test_the_command_gives_a_row_for_each_policy_the_same_each_time(tmp_path):
    arguments = write(tmp_path, chats()), "--pods", 3, "--pages", 80, "--plot", tmp_path / "plot.svg"
    first, second = (simulate(*arguments, "--json").stdout for _ in range(2))
    rows = {row["policy"]: row for row in json.loads(first)}
    assert first == second and list(rows) == list(NAMED)
    hits = [rows[name]["hit_rate"] for name in ("ceiling", "warmpod", "hybrid-index+host", "round-robin")]
    assert hits[0] >= hits[1] > hits[2] > hits[3]
    assert all(row["ttft_mean_s"] > 0 and row["ttft_p90_s"] <= row["ttft_p99_s"] for row in rows.values())
    assert "text-tree+host" in {each.text for each in ElementTree.parse(tmp_path / "plot.svg").iter()}
    assert f"{rows['warmpod']['hit_rate']:.1%}" in simulate(*arguments).stdout


def test_a_lone_request_takes_its_steps_and_its_prefill(tmp_path):
    trace = read_trace(write(tmp_path, [line(0, list(range(20)), tokens=10_000)]))
    result = replay(NAMED["round-robin"], arrivals(trace, 1, 0), Setup(), 512)
    prefill_s = 10_000 / 20_000 * (1 + 5000 / 131_072)
    assert result.ttft_mean_s == pytest.approx(prefill_s + 3 * 0.01025)  # to 8192, to 9728, and to the end
    assert result.tbt_mean_s == pytest.approx(0.01025 + 10_010 / 512 * 12 * 2**20 * 8 / 20_000e9, abs=1e-5)


@pytest.mark.parametrize("name", NAMED)
def test_every_request_ends_although_answers_outgrow_the_cache(tmp_path, name):
    lines = [each | {"output_length": 3000, "timestamp": each["timestamp"] // 20} for each in chats(turns=3)]
    trace = read_trace(write(tmp_path, lines))
    assert 0 < replay(NAMED[name], arrivals(trace, 50, 0), Setup(pods=2, pages=45), 512).ttft_p99_s < 1000


@pytest.mark.parametrize(("pods", "max_costed"), [(16, 16), (40, 12)])
def test_a_large_fleet_is_routed_by_the_routers_own_shortlist(tmp_path, monkeypatch, pods, max_costed):
    costed = []

    def choose(candidates, *rest):
        costed.append(len(candidates))
        return cost.choose(candidates, *rest)

    monkeypatch.setattr("cluster.routing.plan.choose", choose)
    requests = arrivals(read_trace(write(tmp_path, chats())), 2, 0)
    ours, ceiling = (replay(NAMED[name], requests, Setup(pods=pods), 512) for name in ("warmpod", "ceiling"))
    assert len(costed) == len(requests) and max(costed) <= max_costed
    assert ours.hit_rate > 0.9 * ceiling.hit_rate


@pytest.mark.parametrize("name", ["warmpod", "hybrid-index+store", "attention-index"])
def test_a_model_with_attention_alone_resumes_at_any_page(tmp_path, name):
    """The second prompt leaves the first where a hybrid would have no checkpoint."""
    lines = [line(0, list(range(20))), line(9000, [*range(7), 50, 51])]
    arguments = write(tmp_path, lines), "--policy", name, "--pods", 1, "--json"
    [row] = json.loads(simulate(*arguments, "--mamba-groups", 0, "--page-tokens", 1024).stdout)
    assert row["hit_tokens"] == 3 * 1024


def test_capacity_and_size_agree(tmp_path):
    lines = [line(1000 * number, list(range(50 * number, 50 * number + 40))) for number in range(200)]
    study = Study(read_trace(write(tmp_path, lines)), Setup(pods=3))
    capacity = study.capacity(NAMED["warmpod"], 1)
    assert 2.7 < capacity < 3.4  # each takes a pod about a second
    assert [study.pods_needed(4, share * capacity) for share in (1, 1.2)] == [3, 4]
    assert json.loads(simulate(tmp_path, "--size", "--rate", capacity, "--json").stdout)[0] == {
        "host_ratio": 0,
        "pods": 3,
    }


def test_conversations_share_nothing_and_a_subagents_requests_are_timed_from_its_start(tmp_path):
    helper = {"t": 50, "type": "subagent", "requests": [turn(2, 20)]}
    for name in "ab":
        write(tmp_path, [conversation(turn(0, 10), helper, turn(9000, 30))], f"{name}.json")
    trace = read_trace(tmp_path)
    assert [request.at_s for request in trace.sessions[0]] == [0, 52, 9000]
    stream = arrivals(trace, 0.1, 0)
    assert len({request.keys[0] for request in stream}) == len(stream) / 3 == 20


SAVED = {
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "no last newline": lambda text: text.strip().encode(),
    "a list": lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=1).encode(),
    "out of order": lambda text: "\n".join(reversed(text.splitlines())).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_trace_as_people_save_it_reads_like_a_clean_one(tmp_path, way):
    clean = write(tmp_path, chats(2, 2))
    (tmp_path / "saved").write_bytes(SAVED[way](clean.read_text()))
    assert read_trace(tmp_path / "saved") == read_trace(clean)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('{"timestamp": 1, "inp', "line 2: not JSON"),
        ('{"timestamp": 1}', "line 2: .*input_length"),
        (json.dumps(line(1, [1], tokens=-4)), "line 2: .*input_length"),
        (json.dumps(line(1, [1], tokens=5000)), "line 2: 1 hash_ids do not fit 5000 tokens"),
        (json.dumps(line(1, [1], tokens=16) | {"block_size": 16}), "line 2: block_size differs"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, last, message):
    (tmp_path / "trace").write_text(f"{json.dumps(line(0, [1]))}\n{last}")
    with pytest.raises(WarmpodError, match=message):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--link-gbit-per-s", "inf"], "--link-gbit-per-s must be a finite"),
        (["--pages", 9], "needs --pages"),
        (["--page-tokens", 100], "multiple"),
        (["--sessions", 4, "--rate", 1], "not both"),
        (["--ttft-goal-s", "inf"], "--ttft-goal-s must be a finite"),
        (["--policy", "x"], "round-robin"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, arguments, message):
    run = simulate(write(tmp_path, chats()), *arguments)
    assert run.returncode == 1 and message in run.stderr and "Traceback" not in run.stderr
