"""Heavy, large and sudden load, and the ordinary clients that it must not harm."""

import asyncio
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count

import aiohttp
import httpx

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
JSON = {"content-type": "application/json"}
MANY_LOGPROBS = {"prompt": "hello", "n": 64, "logprobs": 20, "ignore_eos": True}
PATIENCE_S = 900


def many_messages(messages, text=b"A short message."):
    message = b'{"role":"user","content":"%s"}' % text
    return CHAT, b'{"messages": [%s], "max_tokens": 1}' % b",".join([message] * messages)


def many_tools(tools):
    tool = b'{"type":"function","function":{"name":"tool_%d","description":"It does one thing well.",'
    tool += b'"parameters":{"type":"object","properties":{}}}}'
    listed = b",".join(tool % number for number in range(tools))
    return CHAT, b'{"messages": [{"role": "user", "content": "hi"}], "tools": [%s], "max_tokens": 1}' % listed


def many_ids(ids):
    return COMPLETION, b'{"prompt": [%s7], "max_tokens": 1}' % (b"101," * (ids - 1))


def plain_text(size_bytes):
    text = (b"A plain sentence, with nothing odd. " * (size_bytes // 36))[:size_bytes]
    return CHAT, b'{"messages": [{"role": "user", "content": "%s"}], "max_tokens": 1}' % text


def stream(cluster, **body):
    """Returns the outcome, and the longest wait for a chunk."""
    body = {"prompt": "An ordinary stream", "stream": True, "ignore_eos": True} | body
    last_line, last_at, longest_s = "", time.monotonic(), 0
    try:
        with cluster.http.stream("POST", COMPLETION, json=body, timeout=PATIENCE_S) as reply:
            for line in filter(None, reply.iter_lines()):
                longest_s = max(longest_s, time.monotonic() - last_at)
                last_line, last_at = line, time.monotonic()
                if '"error"' in line:
                    break
    except httpx.HTTPError as error:
        return repr(error), longest_s
    return "right" if last_line == "data: [DONE]" else last_line[:200], longest_s


@dataclass
class Bystanders:
    outcomes: Counter = field(default_factory=Counter)
    max_wait_s: float = 0


@contextmanager
def bystanders(cluster):
    """Four ordinary streams, and a small request twice a second, for as long as the block runs."""
    seen, ended = Bystanders(), threading.Event()

    def send(client, answer_tokens, pause_s):
        for turn in count():
            outcome, wait_s = stream(cluster, prompt=f"{client} {turn} An ordinary client", max_tokens=answer_tokens)
            seen.outcomes[outcome] += 1
            seen.max_wait_s = max(seen.max_wait_s, wait_s)
            if ended.wait(pause_s):
                return

    with ThreadPoolExecutor(5) as threads:
        clients = [threads.submit(send, client, 100, 0) for client in range(4)] + [threads.submit(send, 4, 2, 0.5)]
        try:
            yield seen
        finally:
            ended.set()
        for client in clients:
            client.result()


def members(cluster):
    status = cluster.status()
    return sorted(each["id"] for each in status["pods"] + status["routers"])


@dataclass
class Burst:
    statuses: Counter = field(default_factory=Counter)
    slowest_s: Counter = field(default_factory=Counter)  # by the route or status
    max_waiting: int = 0
    problems: set = field(default_factory=set)
    drain_s: float = 0


async def _post_plainly(cluster, path, body):
    """Returns the whole reply. A full client would take half as much of the machine as the router that it measures."""
    url = httpx.URL(cluster.url)
    headers = dict(cluster.http.headers) | JSON | {"host": url.host, "content-length": len(body), "connection": "close"}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", body]
    reader, writer = await asyncio.open_connection(url.host, url.port)
    with closing(writer):
        writer.write("\r\n".join(lines).encode())
        return await asyncio.wait_for(reader.read(), PATIENCE_S)


async def burst(cluster, connections, answer_tokens):
    """Opens them all at once, and asks for health and status until the last has ended."""
    seen, started = Burst(), time.monotonic()
    options = {"headers": dict(cluster.http.headers), "timeout": aiohttp.ClientTimeout(PATIENCE_S)}

    async def send(number):
        body = {"prompt": f"Burst {number}", "max_tokens": answer_tokens, "ignore_eos": True, "stream": True}
        reply = await _post_plainly(cluster, COMPLETION, json.dumps(body))
        status = int(reply.split(maxsplit=2)[1])
        seen.statuses[status if status != 200 or b"data: [DONE]" in reply else "broken"] += 1
        if status == 429:
            seen.slowest_s["429"] = time.monotonic() - started

    async def ask(path):
        while not sending.done():
            asked_at = time.monotonic()
            async with http.get(path, raise_for_status=True) as reply:
                answer = json.loads(await reply.read())
            seen.slowest_s[path] = max(seen.slowest_s[path], time.monotonic() - asked_at)
            seen.max_waiting = max(seen.max_waiting, sum(each["waiting"] for each in answer.get("routers", ())))
            seen.problems.update(answer.get("problems", ()))
            await asyncio.sleep(0.2)

    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(cluster.url, connector=connector, **options) as http:
        sending = asyncio.gather(*map(send, range(connections)))
        await asyncio.gather(sending, ask("/health"), ask("/warmpod/status"))
    seen.drain_s = time.monotonic() - started
    return seen
