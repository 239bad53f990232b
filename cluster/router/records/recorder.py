"""Writes a router's requests as a trace for `warmpod simulate`: lengths and hashes, never tokens or text."""

import time
from array import array
from typing import Any

from cluster.index.schema import RequestRecord
from cluster.router.records.line_file import LineFile
from cluster.routing.plan import Plan
from cluster.routing.request import RoutedRequest


class Recorder:
    def __init__(self, path: str) -> None:
        self.file = LineFile(path)

    def note(self, request: RoutedRequest, plan: Plan) -> None:
        """Keeps the request's lines with it, until the length of its answer is known."""
        rendering = request.renderings.get(plan.pod.render_settings)
        if rendering is None or not rendering.whole or not request.billed:
            return
        arrived_ms = round(1000 * (time.time() - (time.monotonic() - request.arrived_at)))
        bounds = next(iter((plan.prefill or plan).hints.miss_bounds), None)  # a chat has one prompt
        habit = {"habit": bounds.habit, "habit_end": bounds.habit_end} if bounds and bounds.habit else {}
        for prompt in (prompt for prompt in rendering.prompts if prompt.keys):
            scheme = min(prompt.keys, key=lambda scheme: (scheme.unit_tokens, scheme.root, scheme.tagged))
            line = {"timestamp": arrived_ms, "input_length": prompt.tokens, "block_size": scheme.unit_tokens}
            request.trace_lines.append(
                line | habit | {"hash_ids": array("Q", prompt.keys[scheme]), "anchors": rendering.anchors}
            )

    def add(self, lines: list[dict[str, Any]], record: RequestRecord) -> None:
        """A request that no engine computed is left out. Several prompts share their answers' tokens equally."""
        if not (lines and record.prompt_tokens):
            return
        output_tokens = max((record.output_tokens or 0) // len(lines), 1)
        for line in lines:
            more = {"output_length": output_tokens, "tenant": record.tenant, "model": record.model}
            more["duration_ms"] = round(1000 * record.total_s)
            self.file.add(line | more | {"hash_ids": line["hash_ids"].tolist()})
