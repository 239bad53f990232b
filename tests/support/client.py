"""A client of a cluster's public HTTP interface."""

import secrets
import time
from dataclasses import dataclass

import httpx

from cluster.cli import verify


def wait_for(condition, timeout_s=30, pause_s=0.02):
    """The deadline only stops a hang: no test depends on speed."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause_s)
    return result


@dataclass
class Answer:
    body: dict
    pod: str
    predicted: int
    reason: str
    prefill_pod: str | None = None

    @property
    def cached(self):
        usage = self.body["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


class Client:
    def __init__(self, url, model="tiny", key=None):
        self.url, self.model = url, model
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False)

    def status(self):
        return self.http.get("/warmpod/status").raise_for_status().json()

    def settle(self):
        return wait_for(lambda: (status := self.status())["settled"] and status)

    def pods(self):
        return [pod for pod in self.status()["pods"] if pod["state"] == "ready"]

    def reset(self):
        for pod in self.settle()["pods"]:
            self.http.post(f"/warmpod/pods/{pod['id']}/reset").raise_for_status()
        self.settle()

    def post(self, path, pod=None, headers=(), settle=True, **body):
        if settle:
            self.settle()
        headers = dict(headers) | ({"x-warmpod-pod": pod} if pod else {})
        reply = self.http.post(path, json={"model": self.model} | body, headers=headers)
        assert reply.status_code == 200, reply.text
        pod, predicted, reason = (reply.headers[f"x-warmpod-{name}"] for name in ("pod", "predicted-tokens", "reason"))
        return Answer(reply.json(), pod, int(predicted), reason, reply.headers.get("x-warmpod-prefill-pod"))

    def complete(self, prompt, **options):
        return self.post("/v1/completions", **{"prompt": prompt, "max_tokens": 1, "temperature": 0} | options)

    def greedy(self, prompt, **options):
        settings = {"max_tokens": 16, "ignore_eos": True, "logprobs": 2, "return_tokens_as_token_ids": True}
        return self.complete(prompt, **settings | options)

    def cold(self, prompt, **options):
        answer = self.greedy(prompt, cache_salt=secrets.token_hex(8), **options)
        assert answer.cached == 0
        return answer


def compared_tokens(cold):
    return verify.compared_tokens(cold.body["choices"][0]["logprobs"])


def same_output(cold, other):
    expected = compared_tokens(cold)
    return other.body["choices"][0]["logprobs"]["tokens"][: len(expected)] == expected
