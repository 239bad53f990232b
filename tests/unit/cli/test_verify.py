"""`warmpod verify` against a stand-in for a cluster of one pod."""

import io
import json
from contextlib import contextmanager

import pytest

from cluster.cli.verify import verify
from cluster.errors import WarmpodError

POD = {"id": "a", "state": "ready", "names": ["m"], "tasks": ["generate"], "block_tokens": 16, "context_tokens": 999}


class LoneCluster:
    """Its pod hits only a prompt that it has seen whole."""

    def __init__(self, fault=None):
        self.fault, self.on_device, self.on_host = fault, set(), set()

    def status(self):
        pool = None if self.fault == "no pool" else {"enable_partial_hash_hits": False}
        return {"pods": [POD | {"pool": pool}], "restore_groups": [], "settled": True}

    def json(self, path, body):
        return {"tokens": list(range(50))}

    def command(self, path):
        assert path == "/warmpod/pods/a/reset" and self.fault != "no pool"
        if self.fault == "busy":
            raise WarmpodError("Pod a is running or storing requests")
        self.on_device.clear()

    @contextmanager
    def open(self, path, body, pod, timeout_s):
        key = (body["cache_salt"], *body["prompt"])
        restores = key in self.on_host - self.on_device and self.fault != "no restore"
        cached = (len(body["prompt"]) - 1) // 16 * 16 if restores or key in self.on_device else 0
        self.on_device.add(key)
        self.on_host.add(key)
        token = "wrong" if restores and self.fault == "wrong bytes" else "right"
        logprobs = {"tokens": [token] * 16, "top_logprobs": [{token: -0.1, "other": -3}] * 16}
        answer = {"usage": {"prompt_tokens_details": {"cached_tokens": cached}}, "choices": [{"logprobs": logprobs}]}
        reply = io.StringIO(json.dumps(answer))
        reply.headers = {"x-warmpod-predicted-tokens": cached}
        yield reply


@pytest.mark.parametrize(
    ("fault", "outcomes"),
    [
        (None, [True, True]),
        ("wrong bytes", [True, False]),
        ("no restore", [False, False]),
        ("no pool", [None]),
        ("busy", [None]),
    ],
)
def test_a_lone_pod_has_its_restore_and_the_output_after_it_checked(fault, outcomes):
    assert [result.passed for result in verify(LoneCluster(fault))] == [True, True, *outcomes]
