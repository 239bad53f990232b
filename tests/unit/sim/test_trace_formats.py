import json
import subprocess
import sys

import pytest

from cluster.errors import WarmpodError
from cluster.sim.agents import Conversation
from cluster.sim.arrivals import arrivals
from cluster.sim.policies import NAMED
from cluster.sim.replay import replay
from cluster.sim.setup import Setup
from cluster.sim.traces import read_trace
from tests.support.real import WARMPOD

MOONCAKE = {"timestamp": 0, "input_length": 2000, "output_length": 5, "hash_ids": [1, 2, 3, 4]}


@pytest.fixture
def write(tmp_path):
    def write(*lines):
        (tmp_path / "trace.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return tmp_path / "trace.jsonl"

    return write


def bailian(chat, parent, at_s, ids):
    lengths = {"input_length": 16 * len(ids) - 3, "output_length": 20}
    return {"chat_id": chat, "parent_chat_id": parent, "timestamp": at_s, "type": "text", "hash_ids": ids} | lengths


def hit_tokens(trace, policy="warmpod"):
    return replay(NAMED[policy], arrivals(trace, 0.01, 0), Setup(pods=1), trace.unit_tokens).hit_tokens


def test_bailians_trace_has_seconds_blocks_of_16_and_sessions_by_parent(write):
    trace = read_trace(
        write(bailian(7, -1, 0.5, [1, 2, 3]), bailian(8, -1, 2, [9, 2, 3]), bailian(9, 7, 61.114, [1, 2, 4, 5, 6]))
    )
    first, other, second = trace.requests
    assert (trace.unit_tokens, first.at_s, second.at_s) == (16, 0.5, 61.114)
    assert first.session == second.session != other.session
    assert not set(first.keys) & set(other.keys)  # its ids name a block, and not what comes before it
    assert hit_tokens(trace) == 32


def test_aiperfs_turns_add_to_their_session_and_wait_their_delay(write):
    trace = read_trace(
        write(
            {"session_id": "a", "input_length": 1100, "output_length": 100, "hash_ids": [1, 2, 3]},
            {"session_id": "b", "input_length": 1100, "output_length": 100, "hash_ids": [1, 2, 4]},
            {"session_id": "a", "delay": 2500, "input_length": 600, "output_length": 9, "hash_ids": [5, 6]},
        )
    )
    first, other, second = trace.requests
    assert [each.tokens for each in trace.requests] == [1100, 1100, 1800]
    assert first.session == second.session != other.session
    assert Conversation([first, second]).pause_s(0, 1) == pytest.approx(2.5)
    assert hit_tokens(trace) == 2 * 1024
    assert len(trace.assumptions) == 3


def test_a_turn_whose_ids_begin_as_its_sessions_do_is_a_whole_prompt(write):
    later = MOONCAKE | {"timestamp": 9000, "input_length": 2500, "hash_ids": [1, 2, 3, 5, 6]}
    trace = read_trace(write(MOONCAKE | {"session_id": "a"}, later | {"session_id": "a"}))
    assert [(each.at_s, each.tokens) for each in trace.requests] == [(0, 2000), (9, 2500)]
    assert trace.assumptions == []


def test_sessions_with_no_ids_hit_only_their_own_history(write):
    turns = [{"session_id": name, "input_length": 330, "output_length": 40} for name in "abab"]
    assert hit_tokens(read_trace(write(*turns))) == 2 * 320


@pytest.mark.parametrize("policy", ["warmpod", "ceiling"])
@pytest.mark.parametrize("field", ["tenant", "model"])
def test_tenants_and_models_share_no_prefix(write, field, policy):
    owners = [{}, {field: "a"}, {field: "b"}, {field: None}, {field: "a"}]
    lines = [MOONCAKE | owner | {"timestamp": at} for at, owner in enumerate(owners)]
    assert hit_tokens(read_trace(write(*lines[:3])), policy) == 0
    assert hit_tokens(read_trace(write(*lines)), policy) == 2 * 1536


def test_a_recorded_duration_is_no_part_of_an_agents_pause(write):
    trace = read_trace(write(MOONCAKE | {"duration_ms": 7000}, MOONCAKE | {"timestamp": 9000}))
    assert Conversation(trace.requests).pause_s(0, 1) == 2


@pytest.mark.parametrize(
    ("times", "cause"), [((0.5, 1.25, 4), "fractions"), ((1_700_000_000, 1_700_000_009), "seconds since 1970")]
)
def test_times_that_look_like_seconds_are_refused_until_their_unit_is_given(write, times, cause):
    file = write(*(MOONCAKE | {"timestamp": time} for time in times))
    with pytest.raises(WarmpodError, match=f"unclear: .*{cause}.*--trace-time-unit"):
        read_trace(file)
    assert tuple(each.at_s for each in read_trace(file, time_unit_s=1).requests) == times


def test_milliseconds_with_fractions_are_read_at_a_likely_rate(write):
    trace = read_trace(write(MOONCAKE, MOONCAKE | {"timestamp": 1500.5}))
    assert trace.requests[1].at_s == 1.5005


def test_blocks_of_another_size_are_refused_until_it_is_given(write):
    file = write(MOONCAKE | {"input_length": 256}, MOONCAKE | {"input_length": 256, "timestamp": 9.5})
    command = [WARMPOD, "simulate", file, "--policy", "warmpod", "--json"]
    assert "--trace-block-tokens" in subprocess.run(command, capture_output=True, text=True).stderr
    [row] = json.loads(subprocess.check_output([*command, "--trace-block-tokens", "64", "--trace-time-unit", "s"]))
    assert row["hit_tokens"] == 192 and row["turns_per_s"] < 1


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([bailian(1, -1, 1.7e12, [1])], "look like milliseconds"),
        ([MOONCAKE, bailian(1, -1, 0, [1])], "line 2: .*different units"),
        ([MOONCAKE, {"session_id": "a", "input_length": 9}], "line 2: it has no timestamp"),
        ([{"messages": [], "session_id": "a"}], "`warmpod trace`"),
        ([{"session_id": "a", "input_length": 1 << 24, "block_size": 1 << 20}] * 2, "line 2: .*grown past"),
    ],
)
def test_lines_that_cannot_be_read_together_are_refused_with_the_cause(write, lines, message):
    with pytest.raises(WarmpodError, match=message):
        read_trace(write(*lines))


def test_a_habit_is_named_with_the_tokens_that_it_made_look_new(write):
    changed = MOONCAKE | {"timestamp": 9000, "hash_ids": [1, 7, 8, 9], "habit": "changing_system_prompt"}
    command = [WARMPOD, "simulate", write(MOONCAKE, changed | {"habit_end": 1912}), "--policy", "warmpod"]
    [row] = json.loads(subprocess.check_output([*command, "--json"]))
    assert row["habits"] == {"changing_system_prompt": 1912 - 512}
    assert "35.0% of all prompt tokens" in subprocess.check_output(command, text=True)


def test_the_commands_import_no_heavy_library_until_they_run():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, cluster.cli.simulate; print(*sys.modules)"])
    heavy = {"msgspec", "pydantic", "numpy", "vllm", "huggingface_hub", "cluster.sim.replay"}
    assert heavy.isdisjoint(loaded.decode().split())
