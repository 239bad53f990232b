"""Writes a router's requests as a trace for `warmpod simulate`: lengths and hashes, never tokens or text."""

import time

from cluster.router.records.line_file import LineFile
from cluster.routing.plan import Plan
from cluster.routing.request import RoutedRequest


class Recorder:
    def __init__(self, path: str) -> None:
        self.file = LineFile(path)

    def add(self, request: RoutedRequest, plan: Plan) -> None:
        rendering = request.renderings.get(plan.pod.render_settings)
        answer_tokens = plan.hints.answer_tokens
        if rendering is None or not rendering.whole:
            return
        for prompt in (prompt for prompt in rendering.prompts if prompt.keys):
            scheme = min(prompt.keys, key=lambda scheme: (scheme.unit_tokens, scheme.root, scheme.tagged))
            line = {"timestamp": round(time.time() * 1000), "input_length": prompt.tokens}
            more = {"output_length": answer_tokens, "block_size": scheme.unit_tokens, "hash_ids": prompt.keys[scheme]}
            self.file.add(line | more | {"anchors": rendering.anchors})
