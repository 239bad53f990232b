"""An engine that computes nothing, for the benchmarks: python -m scripts.fake_engine PORT SLOTS

It streams as many chunks as the request's `x-chunks` header says, 20 ms apart, to SLOTS requests at a time.
"""

import asyncio
import json
import sys

import uvloop
from aiohttp import web

FIELDS = {"id": "chatcmpl-0123456789abcdef", "object": "chat.completion.chunk", "created": 1, "model": "fake"}
CHUNK = b"data: %s\n\n" % json.dumps(FIELDS | {"choices": [{"index": 0, "delta": {"content": " word"}}]}).encode()
GAP_S = 0.02


async def main(port, slots):
    async def answer(request):
        await request.content.read()
        if request.method != "POST":
            return web.json_response(
                {"object": "list", "data": [{"id": "fake", "object": "model", "owned_by": "vllm"}]}
            )
        async with free_slots:
            hints = request.headers.get("x-warmpod-hints", "")
            response = web.StreamResponse(headers={"content-type": "text/event-stream", "x-hints": hints})
            await response.prepare(request)
            for number in range(int(request.headers.get("x-chunks", 1))):
                if number:
                    await asyncio.sleep(GAP_S)
                await response.write(CHUNK)
            await response.write_eof(b"data: [DONE]\n\n")
            return response

    free_slots = asyncio.Semaphore(slots)
    await asyncio.get_running_loop().create_server(web.Server(answer, handler_cancellation=True), "127.0.0.1", port)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(*map(int, sys.argv[1:])))
