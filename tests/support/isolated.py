"""What a real cluster must bear without harm to its other requests. Its pods need `strain.FLAGS`."""

import json
import re
from pathlib import Path

import pytest

from cluster.index.schema import LEASE_S
from tests.support import heavy
from tests.support.passing import cmdline_of
from tests.support.prompts import tokens


def peak_bytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10


class Isolated:
    def test_many_choices_with_logprobs_are_answered_beside_ordinary_streams(self, cluster):
        members = heavy.members(cluster)
        with heavy.bystanders(cluster) as others:
            answer = cluster.post(heavy.COMPLETION, **heavy.MANY_LOGPROBS, max_tokens=30, settle=False)
        assert [len(choice["logprobs"]["tokens"]) for choice in answer.body["choices"]] == [30] * 64
        assert list(others.outcomes) == ["right"]
        assert heavy.members(cluster) == members

    def test_more_choices_than_a_pod_has_slots_are_all_answered(self, cluster):
        answer = cluster.complete(tokens(8, "choices"), n=200, max_tokens=2, ignore_eos=True, temperature=1)
        assert sorted(choice["index"] for choice in answer.body["choices"]) == list(range(200))
        assert answer.body["usage"]["completion_tokens"] == 400

    def test_a_pod_whose_loop_is_held_for_longer_than_its_lease_keeps_its_stream(self, cluster):
        members = heavy.members(cluster)
        body = {"prompt": tokens(8, "held"), "max_tokens": 600, "ignore_eos": True, "stream": True}
        with cluster.http.stream("POST", heavy.COMPLETION, json=body) as reply:
            pod, busy = reply.headers["x-warmpod-pod"], {"x-busy-s": str(LEASE_S + 3)}
            cluster.complete(tokens(8, "holding"), pod=pod, headers=busy, settle=False)
            text = reply.read().decode()
        assert text.endswith("data: [DONE]\n\n") and '"error"' not in text
        assert heavy.members(cluster) == members

    def test_a_body_of_invalid_items_costs_neither_router_nor_pod_its_memory(self, cluster):
        """With an error for each item and type, these would take 0.8 GB."""
        words = (":router", "PodMiddleware")
        servers = [each for each in cluster.command.processes() if any(map(" ".join(cmdline_of(each)).count, words))]
        assert len(servers) >= 4
        for server in servers:
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # the peak starts again
        before = list(map(peak_bytes, servers))
        reply = cluster.http.post("/v1/responses", json={"input": [{}] * 500})
        assert reply.status_code == 400 and "validation error" in reply.text
        assert max(peak_bytes(server) - peak for server, peak in zip(servers, before, strict=True)) < 100 << 20

    @pytest.mark.parametrize("role", ["user", "assistant"])
    def test_a_large_chat_that_cannot_fit_is_refused_by_the_router(self, cluster, role):
        """A user's text is counted before it is templated, and an answer's after."""
        messages = [{"role": role, "content": "A sentence. " * 30_000}, {"role": "user", "content": "Go on."}]
        reply = cluster.http.post(heavy.CHAT, content=json.dumps({"messages": messages}), headers=heavy.JSON)
        assert reply.status_code == 400 and "maximum context length is" in reply.text
        assert "x-warmpod-pod" not in reply.headers
