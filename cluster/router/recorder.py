"""Writes a router's requests as a trace for `warmpod simulate`: lengths and hashes, never tokens or text."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import json

from cluster.routing.plan import Plan
from cluster.routing.request import RoutedRequest

MOST_WAITING = 1000


class Recorder:
    def __init__(self, path: str) -> None:
        self.problem: str | None = None
        self._path, self._thread = Path(path).expanduser(), ThreadPoolExecutor(1, "warmpod-record")
        self._handed = self._written = 0

    def add(self, request: RoutedRequest, plan: Plan) -> None:
        rendering, answer_tokens = request.renderings.get(plan.pod.render_settings), plan.hints.answer_tokens
        if rendering is None or not rendering.whole:
            return
        for prompt in (prompt for prompt in rendering.prompts if prompt.keys):
            if self._handed - self._written >= MOST_WAITING:
                self.problem = f"A router leaves requests out of {self._path}, which is too slow to write."
                return
            scheme = min(prompt.keys, key=lambda scheme: (scheme.unit_tokens, scheme.root, scheme.tagged))
            line = {"timestamp": round(time.time() * 1000), "input_length": prompt.tokens}
            more = {"output_length": answer_tokens, "block_size": scheme.unit_tokens, "hash_ids": prompt.keys[scheme]}
            self._handed += 1
            self._thread.submit(self._write, line | more | {"anchors": rendering.anchors})

    def _write(self, line: object) -> None:
        try:
            with self._path.open("ab", buffering=0) as file:  # one call a line, so that routers can share the file
                file.write(json.encode(line) + b"\n")
            self.problem = None
        except OSError as error:
            self.problem = f"A router cannot record to {self._path}: {error.strerror}."
        self._written += 1
