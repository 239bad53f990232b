import gzip
import json

import pytest

from cluster.sim import request_logs
from cluster.sim.request_logs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, read_log

HI = [{"role": "user", "content": "Hi"}]
BODY = {"model": "m", "messages": HI}
LITELLM = {
    "call_type": "acompletion",
    "status": "success",
    "cache_hit": None,
    "startTime": 1_800_000_000.25,
    "endTime": 1_800_000_002.5,
    "completion_tokens": 700,
    "model": "hosted_vllm/m",
    "model_group": "m",
    "metadata": {"user_api_key_team_id": "team"},
    "messages": HI,
    "model_parameters": {"max_tokens": 900, "tools": None},
}


def read(file, data):
    file.write_bytes(data)
    faults = []
    requests = [request for _, request in read_log(file, lambda where, fault: faults.append(f"{where}: {fault}"))]
    return requests, faults


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.fixture
def one(tmp_path):
    def one(record):
        [request], faults = read(tmp_path / "log", lines(record))
        assert faults == []
        return request

    return one


@pytest.mark.parametrize(
    ("body", "route"),
    [
        (BODY, CHAT),
        (BODY | {"system": "Help."}, MESSAGES),
        (BODY | {"tools": [{"name": "f", "input_schema": {}}]}, MESSAGES),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, MESSAGES),
        ({"input": "Hi"}, RESPONSES),
        ({"prompt": "Hi"}, COMPLETIONS),
    ],
)
def test_a_bare_body_goes_to_its_own_api(one, body, route):
    assert (one(body).route, one(body).body) == (route, body)


@pytest.mark.parametrize("time", [1_800_000_000, 1_800_000_000_000, "2027-01-15T08:00:00Z", "2027-01-15 09:00+01:00"])
def test_a_time_a_tenant_and_an_answers_length_may_stand_beside_a_body(one, time):
    beside = {"timestamp": time, "tenant": "a", "usage": {"completion_tokens": 9}}
    for request in (one(BODY | beside), one({"url": CHAT, "body": BODY} | beside)):
        assert (request.body, request.at_ms, request.tenant, request.answer_tokens) == (BODY, 1.8e12, "a", 9)


def test_litellms_payload_and_its_spend_log_give_the_same_request(one):
    row = LITELLM | {"startTime": "2027-01-15T08:00:00.250", "endTime": "2027-01-15T08:00:02.500", "team_id": "team"}
    row |= {"metadata": "{}", "cache_hit": "False", "messages": "{}"}
    row["proxy_server_request"] = json.dumps({"messages": HI, "max_tokens": 900, "metadata": {"headers": {}}})
    request = one(LITELLM)
    assert request == one(row) == one([{"standard_logging_object": LITELLM}])
    assert request.body == {"messages": HI, "max_tokens": 900}
    assert (request.model, request.tenant, request.answer_tokens) == ("m", "team", 700)
    assert (request.at_ms, request.duration_ms) == (1_800_000_000_250, 2250)


def test_a_system_prompt_that_litellm_has_moved_goes_back(one):
    messages = [{"role": "system", "content": "Help."}, *HI]
    request = one(LITELLM | {"call_type": "anthropic_messages", "messages": messages})
    assert (request.route, request.body["system"], request.body["messages"]) == (MESSAGES, "Help.", HI)


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (b'{"messages": [{"ro\n', "not JSON"),
        (b'{"prompt": "caf\xe9"}\n', "not UTF-8"),
        (b"[" * 900 + b"\n", "not JSON"),
        (b" " * 5000 + b"\n", "over 1,000 characters"),
        (b"7\n", "not a JSON object"),
        (lines({"level": "info"}), "no request"),
        (lines({"input": "Hi", "encoding_format": "float"}), "no request"),
        (lines(BODY | {"timestamp": 61.5}), "unit of its time is unclear"),
        (lines(BODY | {"output_length": -1}), "output_length"),
        (lines(LITELLM | {"status": "failure"}), "failed"),
        (lines(LITELLM | {"cache_hit": True}), "its own cache"),
        (lines(LITELLM | {"call_type": "aembedding"}), "call_type"),
        (lines(LITELLM | {"messages": "{}", "proxy_server_request": "{}"}), "no prompt"),
        (lines(LITELLM | {"messages": [{"role": "user", "content": "redacted-by-litellm"}]}), "redacted"),
        (lines(LITELLM | {"messages": [{"content": "a... (litellm_truncated skipped 9 chars."}]}), "cut its prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_the_rest_go_on(tmp_path, monkeypatch, bad, fault):
    monkeypatch.setattr(request_logs, "MAX_LINE_CHARACTERS", 1000)
    requests, [named] = read(tmp_path / "log", lines(BODY) + bad + lines(BODY))
    assert len(requests) == 2 and "log, line 2: " in named and fault in named


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("log", lambda text: 2 * ("\n" + text.replace("\n", " \r\n")).encode("utf-8-sig")),
        ("log", lambda text: (2 * text).strip().encode("utf-16")),
        ("log.gz", lambda text: gzip.compress(2 * text.encode())),
    ],
)
def test_a_log_as_people_save_it_reads_like_a_clean_one(tmp_path, name, save):
    text = json.dumps({"prompt": "é\u2028😀"}, ensure_ascii=False) + "\n"
    requests, faults = read(tmp_path / name, save(text))
    assert [each.body for each in requests] == [json.loads(text)] * 2 and faults == []
