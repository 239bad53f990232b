"""`warmpod trace`, with vLLM's real renderer."""

import json
import subprocess
from random import Random

import pytest

from cluster.cli.tracing.run import trace_logs
from cluster.errors import WarmpodError
from cluster.router.tokenize.text_pieces import TextPieces
from cluster.routing.expect import shared_units
from cluster.sim.habits import habit_costs
from cluster.sim.traces import read_trace
from tests.support.real import WARMPOD

RULES = "You are the airline's agent. Never give a refund without a booking. Ask for the passenger's name first. " * 4


def words(seed, characters):
    return "".join(Random(seed).choices("abcdefgh ", k=characters))


def chat(turns, name="a", system=RULES, **fields):
    messages = [{"role": "system", "content": system}]
    for turn in range(turns):
        messages.append({"role": "user", "content": words(f"{name}{turn}", 200)})
        messages.append({"role": "assistant", "content": words(f"{turn}{name}", 100 * (turn + 1))})
    return {"model": "secret-model", "messages": messages[:-1]} | fields


def write(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


@pytest.fixture
def trace(tmp_path, tiny_model):
    def trace(records, *flags):
        output = tmp_path / "trace.jsonl.gz"
        trace_logs([write(tmp_path / "log.jsonl", records)], tiny_model("attention"), list(flags), output)
        return read_trace(output)

    return trace


def test_the_command_prints_only_a_trace_with_no_text_and_names_each_bad_line(tmp_path, tiny_model):
    refused = {"messages": [{"role": "user", "content": 5}]}
    log = write(tmp_path / "log", [chat(1, tenant="secret-team"), refused, {"prompt": "x" * 20_000}, chat(2)])
    run = subprocess.run([WARMPOD, "trace", log, "--model", tiny_model("attention")], capture_output=True, text=True)
    lines = list(map(json.loads, run.stdout.splitlines()))
    assert run.returncode == 0 and len(lines) == 2
    assert {value for line in lines for value in line.values() if isinstance(value, str)} == {"tenant-1", "model-1"}
    assert lines[0]["input_length"] == len(RULES) + 200 + len("system\n\nuser\n\nassistant\n") + 5  # 5 marks
    assert "line 2: vLLM would refuse it" in run.stderr and "line 3: vLLM would refuse it" in run.stderr
    assert "Traced 2 requests" in run.stderr and "Traceback" not in run.stderr


def test_tracing_a_guessed_prompt_gives_none_of_its_hashes(trace):
    [first], [guess] = (trace([chat(1)]).requests for _ in range(2))
    assert first.tokens == guess.tokens and not set(first.keys) & set(guess.keys)


def test_only_the_same_tenant_model_and_salt_share_a_prefix_in_any_api(trace):
    system, *messages = chat(1)["messages"]
    same = [
        {"model": "secret-model", "system": system["content"], "messages": messages, "max_tokens": 9},
        {"model": "secret-model", "instructions": system["content"], "input": messages},
    ]
    others = [{"tenant": "b"}, {"model": "other"}, {"cache_salt": "salt"}, {"prompt_logprobs": 1}]
    first, *rest = trace([chat(1), *same, *(chat(1) | other for other in others)]).requests
    assert [shared_units(first.keys, each.keys) for each in rest] == [len(first.keys)] * 2 + [0] * 4


def test_an_answers_length_is_the_logs_or_else_that_in_the_next_turn(trace):
    logged = chat(1, "c", usage={"completion_tokens": 900})
    records = [chat(1), chat(2, system="Other."), chat(3, max_tokens=5000), chat(1, "b", max_tokens=7), logged]
    assert [each.answer_tokens for each in trace(records).requests] == [100, 200, (100 + 200 + 900) / 3, 7, 900]


def test_a_time_at_the_start_of_the_system_prompt_is_named_as_a_habit(trace):
    turns = range(1, 5)
    changing = trace([chat(turn, system=f"It is 10:0{turn}. {RULES}") for turn in turns])
    costs = habit_costs(changing)
    assert costs.requests == {"changing_system_prompt": 3}
    assert costs.tokens["changing_system_prompt"] > 0.6 * costs.prompt_tokens
    assert not habit_costs(trace(list(map(chat, turns)))).tokens


def test_merged_reminders_are_named_and_vllms_flags_show_the_remedy(trace):
    strict = "{% for m in messages %}{{ refuse() if m.role == 'system' and loop.index0 else m.content }}{% endfor %}"
    records = [chat(turn) for turn in (1, 2, 3)]
    for turn, record in enumerate(records):
        record["messages"].insert(-1, {"role": "developer", "content": f"Reminder {turn}."})
    assert "merged_reminders" in habit_costs(trace(records, "--chat-template", strict)).tokens
    assert not habit_costs(trace(records, "--chat-template", strict, "--keep-system-messages")).tokens


def test_a_sessions_history_is_tokenized_once(trace, monkeypatch):
    encode = TextPieces._encode
    encoded = []

    def counting(self, texts, *rest):
        encoded.extend(texts)
        return encode(self, texts, *rest)

    monkeypatch.setattr(TextPieces, "_encode", counting)
    requests = trace([chat(turn, name) for turn in range(1, 13) for name in "ab"]).requests
    assert sum(map(len, encoded)) < 1.2 * (requests[-1].tokens + requests[-2].tokens)


def test_a_run_that_cannot_work_is_refused_and_overwrites_nothing(trace, tmp_path):
    trace([chat(1)])
    before = (tmp_path / "trace.jsonl.gz").read_bytes()
    with pytest.raises(WarmpodError, match="no request that can be traced"):
        trace([{"level": "info"}])
    with pytest.raises(WarmpodError, match="vLLM refuses --chat-tmplate"):
        trace([chat(1)], "--chat-tmplate", "x")
    with pytest.raises(WarmpodError, match="Cannot load the tokenizer"):
        trace_logs([tmp_path / "log.jsonl"], str(tmp_path), [], None)
    with pytest.raises(WarmpodError, match="would overwrite the log"):
        trace_logs([tmp_path], "model", [], tmp_path / "log.jsonl")
    assert (tmp_path / "trace.jsonl.gz").read_bytes() == before
