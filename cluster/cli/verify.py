"""Checks a live cluster's hits, restores and output. Each check has a salt of its own, so it meets no other traffic."""

import json
import random
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

from cluster.cli.remote import Remote
from cluster.errors import WarmpodError

# Logprobs after a hit differ from a cold run's by rounding. Two tokens this close may then swap places.
TIE_LOGPROB = 0.15
GREEDY: dict[str, Any] = {"max_tokens": 16, "ignore_eos": True, "logprobs": 2, "return_tokens_as_token_ids": True}
SETTLE_S = 5  # a cluster with other traffic never settles, and this is ample for our own requests
ATTEMPTS = 12
TEXT = (
    "A harbour pilot boards the ship at dawn, reads the tide, and names each buoy in turn. The crew counts 24 crates "
    "of tea, 17 of rope and 9 of glass, while a clerk writes down the weather, the cargo and the hour of arrival."
)


class CheckResult(NamedTuple):
    pod: str
    check: str
    passed: bool | None  # None if it does not apply
    detail: str


@dataclass
class Answer:
    predicted: int
    cached: int
    logprobs: Any


def compared_tokens(logprobs: Any) -> list[str]:
    """A cold run's tokens, up to the first place where its two best are tied."""
    for place, top in enumerate(logprobs["top_logprobs"]):
        best, second = sorted(top.values(), reverse=True)[:2]
        if best - second < TIE_LOGPROB:
            return list(logprobs["tokens"][:place])
    return list(logprobs["tokens"])


def verify(remote: Remote) -> Iterator[CheckResult]:
    status = remote.status()
    pods = [pod for pod in status["pods"] if pod["state"] == "ready"]
    if not pods:
        raise WarmpodError(" ".join(["No pod is ready.", *status["problems"]]))
    for pod in pods:
        peers = [peer for members in status["restore_groups"] if pod["id"] in members for peer in members]
        source = next((each["id"] for each in pods if each["id"] in peers and each is not pod), None)
        try:
            yield from _Checks(remote, pod).run(source)
        except WarmpodError as error:
            yield CheckResult(pod["id"], "requests", False, str(error))


class _Checks:
    def __init__(self, remote: Remote, pod: dict[str, Any]) -> None:
        self._remote = remote
        self._pod = pod
        self._id = pod["id"]
        self._random = random.Random(0)
        # Room for a branch, an extension and an answer.
        self._span = min(max(pod["block_tokens"], 128), (pod["context_tokens"] - 128) // 3)

    def run(self, source: str | None) -> Iterator[CheckResult]:
        if "generate" not in self._pod["tasks"] or not self._pod["block_tokens"]:
            yield CheckResult(self._id, "all", None, "its model does not generate, or it is routed by load")
            return
        self._words = self._remote.json("/tokenize", {"model": self._pod["names"][0], "prompt": TEXT})["tokens"]
        yield self._exact_hits()
        prompt, expected = self._decisive_prompt()
        salt = secrets.token_hex(8)
        self._ask(prompt, salt)
        local = self._ask(prompt, salt, **GREEDY)
        yield self._same_output("same output after a hit", local, expected)
        if source:
            salt = secrets.token_hex(8)
            self._ask(prompt, salt, pod=source)
        elif obstacle := self._empty_device_cache():
            yield CheckResult(self._id, "restore", None, obstacle)
            return
        restored = self._ask(prompt, salt, **GREEDY)
        unit = 1 if self._pod["pool"]["enable_partial_hash_hits"] else self._pod["block_tokens"]
        whole = restored.predicted == restored.cached == local.cached // unit * unit > 0
        origin = source or "its own tiers"
        detail = f"{restored.cached} of {local.cached} tokens from {origin}, {restored.predicted} predicted"
        yield CheckResult(self._id, "restore", whole, detail)
        yield self._same_output("same output after a restore", restored, expected)

    def _empty_device_cache(self) -> str | None:
        """So that a pod with no peer has to restore. Returns why that cannot be done, if it cannot."""
        if not self._pod["pool"]:
            return "it has no pooled cache"
        self._settle()
        try:
            self._remote.command(f"/warmpod/pods/{quote(self._id, safe='')}/reset")
        except WarmpodError as error:
            return f"its device cache could not be emptied: {error}"
        return None

    def _exact_hits(self) -> CheckResult:
        span = self._span
        salt = secrets.token_hex(8)
        first = self._tokens(2 * span + 40)
        branches = [first[: span + 8] + self._tokens(span) for _ in range(3)]
        prompts = [first, first, first + self._tokens(span // 2), *branches, first[:span], first[: span + 1], first]
        answers = [self._ask(prompt, salt) for prompt in prompts]
        exact = sum(each.predicted == each.cached for each in answers)
        hits = sum(each.cached for each in answers)
        detail = f"{exact} of {len(answers)} predictions exact, {hits} tokens hit"
        return CheckResult(self._id, "exact hits", exact == len(answers) and hits > 0, detail)

    def _decisive_prompt(self) -> tuple[list[int], list[str]]:
        """Of a few prompts, the one whose cold run goes furthest before a tie."""
        tried: list[tuple[list[int], list[str]]] = []
        while len(tried) < ATTEMPTS and not any(len(expected) >= 8 for _, expected in tried):
            prompt = self._tokens(2 * self._span + 72)
            tried.append((prompt, compared_tokens(self._ask(prompt, secrets.token_hex(8), **GREEDY).logprobs)))
        return max(tried, key=lambda pair: len(pair[1]))

    def _same_output(self, check: str, answer: Answer, expected: list[str]) -> CheckResult:
        equal = sum(ours == theirs for ours, theirs in zip(answer.logprobs["tokens"], expected, strict=False))
        detail = f"{equal} of {len(expected)} tokens equal a cold run's, with {answer.cached} cached"
        return CheckResult(self._id, check, equal == len(expected) > 0 and answer.cached > 0, detail)

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(self._words, k=count)

    def _settle(self) -> None:
        deadline = time.monotonic() + SETTLE_S
        while not self._remote.status()["settled"] and time.monotonic() < deadline:
            time.sleep(0.05)

    def _ask(self, prompt: list[int], salt: str, pod: str | None = None, **options: object) -> Answer:
        self._settle()
        body = {"model": self._pod["names"][0], "prompt": prompt, "cache_salt": salt, "temperature": 0, "max_tokens": 1}
        with self._remote.open("/v1/completions", body | options, pod or self._id, timeout_s=600) as reply:
            answer = json.load(reply)
        cached = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Answer(int(reply.headers["x-warmpod-predicted-tokens"]), cached, answer["choices"][0]["logprobs"])
