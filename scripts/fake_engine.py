"""An engine that computes nothing, for the benchmarks: python -m scripts.fake_engine PORT SLOTS [GAP_S]

It streams `max_tokens` chunks, GAP_S apart, to SLOTS requests at a time. When a router asks, it holds a stream for the
proxy, as a pod does. A request for no stream is answered at once. Every route's answer has the form of a chat's. It
uses no web framework, so that one core can send 50,000 chunks a second.
"""

import asyncio
import json
import secrets
import sys

import httptools
import msgspec
import uvloop

from cluster.protocol.hints import decode_hints
from cluster.protocol.pod_api import HINTS_HEADER
from cluster.protocol.stream_handoff import HELD_HEADER, REST_PATH

FIELDS = {"id": "chatcmpl-0123456789abcdef", "object": "chat.completion.chunk", "created": 1, "model": "fake"}
EVENT = b"data: %s\n\n" % json.dumps(FIELDS | {"choices": [{"index": 0, "delta": {"content": " word"}}]}).encode()
MODELS = json.dumps({"object": "list", "data": [{"id": "fake", "object": "model", "owned_by": "vllm"}]}).encode()
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
GAP_S = 0.02


def chunk_of(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


CHUNK = chunk_of(EVENT)
DONE = chunk_of(b"data: [DONE]\n\n")
END = chunk_of(b"")


def whole_answer(body):
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


class Asked(msgspec.Struct):
    max_tokens: int = 0
    max_output_tokens: int = 0
    stream: bool = False


class Connection(asyncio.Protocol):
    def __init__(self, free_slots, held, gap_s):
        self._gap_s = gap_s
        self._free_slots = free_slots
        self._held = held
        self._answering = None

    def connection_made(self, transport):
        self._transport = transport
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def connection_lost(self, error):
        if self._answering:
            self._answering.cancel()

    def on_message_begin(self):
        self._path = ""
        self._hints = b""
        self._body = []

    def on_url(self, url):
        self._path += url.decode()

    def on_header(self, name, value):
        if name.decode().lower() == HINTS_HEADER:
            self._hints = value

    def on_body(self, body):
        self._body.append(body)

    def on_message_complete(self):
        if self._path.startswith(REST_PATH):
            self._transport.write(STREAM_HEAD + b"\r\n")
            self._held.pop(self._path.removeprefix(REST_PATH)).set_result(self._transport)
        elif self._body:
            self._answering = asyncio.create_task(self._answer())
        else:
            self._transport.write(whole_answer(MODELS))

    async def _answer(self):
        hints = decode_hints(self._hints.decode()) if self._hints else None
        body = b"".join(self._body)[4 * hints.prompt_tokens if hints else 0 :]
        asked = msgspec.json.decode(body, type=Asked)
        chunks = asked.max_tokens or asked.max_output_tokens
        if not asked.stream:
            choice = {"index": 0, "message": {"role": "assistant", "content": " word" * chunks}}
            return self._transport.write(whole_answer(json.dumps(FIELDS | {"choices": [choice]}).encode()))
        head = STREAM_HEAD + (b"x-routing-s: %f\r\n" % hints.routing_s if hints else b"")
        async with self._free_slots:
            if hints and hints.hold_rest and chunks > 1:
                ticket = secrets.token_hex(16)
                collected = self._held[ticket] = asyncio.Future()
                self._transport.write(head + f"{HELD_HEADER}: {len(EVENT)} {ticket}\r\n\r\n".encode() + CHUNK)
                await send_rest(await collected, chunks - 1, self._gap_s)
                self._transport.write(END)
            else:
                self._transport.write(head + b"\r\n" + CHUNK)
                await send_rest(self._transport, chunks - 1, self._gap_s)


async def send_rest(transport, chunks, gap_s):
    """A chunk that is late does not make the next one later."""
    loop = asyncio.get_running_loop()
    ended = asyncio.Event()

    def send(left, due_at):
        if transport.is_closing():
            return ended.set()
        transport.write(CHUNK)
        if left == 1:
            return ended.set()
        loop.call_at(due_at + gap_s, send, left - 1, due_at + gap_s)

    if chunks:
        loop.call_later(gap_s, send, chunks, loop.time() + gap_s)
        await ended.wait()
    if not transport.is_closing():
        transport.write(DONE + END)


async def main(port, slots, gap_s=GAP_S):
    free_slots = asyncio.Semaphore(int(slots))
    held = {}
    loop = asyncio.get_running_loop()
    await loop.create_server(lambda: Connection(free_slots, held, float(gap_s)), "127.0.0.1", int(port), backlog=4096)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
