"""One request, and what it cost."""

import asyncio
import json
import time
from dataclasses import dataclass

from scripts.speed.streaming import cpu_s

CHAT_ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
ENDING_S = 0.01  # a server has work left when the answer has arrived


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    headers: dict
    answer: bytes


async def ask(bench, url, body, processes=(), headers=()):
    """The CPU time is that of the `processes`."""
    raw = json.dumps(body).encode()
    headers = dict(headers) | {"content-type": "application/json"}
    before_s = cpu_s(processes)
    started = time.perf_counter()
    async with bench.http.post(url, data=raw, headers=headers) as reply:
        answer = await reply.read()
    wall_s = time.perf_counter() - started
    assert reply.status == 200, f"{url}: {reply.status} {answer[:500]}"
    await asyncio.sleep(ENDING_S)
    return Cost(wall_s, cpu_s(processes) - before_s, reply.headers, answer)
