"""An engine that answers at once, for the benchmarks: python -m scripts.fake_engine PORT

A request's `x-chunks` header says how many chunks to stream, a millisecond apart.
"""

import asyncio
import sys

import uvloop
from aiohttp import web

CHUNK = b'data: {"id":"chatcmpl-1","object":"chat.completion.chunk","model":"m","choices":[{"index":0,"delta":{"content":" word"}}]}\n\n'  # noqa: E501


async def answer(request):
    await request.read()
    if request.method != "POST":
        return web.json_response({"object": "list", "data": [{"id": "m", "object": "model", "owned_by": "vllm"}]})
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for number in range(int(request.headers.get("x-chunks", 1))):
        await asyncio.sleep(0.001 * bool(number))
        await response.write(CHUNK)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


async def main(port):
    await asyncio.get_running_loop().create_server(web.Server(answer), "127.0.0.1", port)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
