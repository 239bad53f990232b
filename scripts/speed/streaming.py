"""Many streams at once, from a client that only counts their chunks."""

import asyncio
import json
import time
from pathlib import Path

import httpx

from scripts.speed.common import message
from tests.support.fake import eventually

WINDOW_S = 5
STARTS_PER_S = 200
HEAD = "POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\ncontent-length: "


class CountingStream(asyncio.Protocol):
    status = None
    chunks = 0

    def data_received(self, data):
        self.status = self.status or data.split()[1]
        self.chunks += data.count(b"\n\n")


def cpu_s(processes):
    """The scheduler's own count, since the usual one samples only 100 times a second."""
    files = (file for process in processes for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


async def stream_for_a_while(url, count, *process_sets):
    """Once all have begun, it returns the chunks a second that arrive, and each set's CPU for one, in microseconds."""
    address = httpx.URL(url)
    loop = asyncio.get_running_loop()
    streams = {}
    for _ in range(count):  # each asks at once, since our proxy closes a connection that stays silent
        transport, stream = await loop.create_connection(CountingStream, address.host, address.port)
        streams[transport] = stream
        body = json.dumps({"model": "fake", "messages": [message("user", 5)], "max_tokens": 4000, "stream": True})
        transport.write(f"{HEAD}{len(body)}\r\n\r\n{body}".encode())
        await asyncio.sleep(1 / STARTS_PER_S)

    def have_begun():
        refusals = [stream.status for stream in streams.values() if stream.status not in (None, b"200")]
        assert not refusals, refusals
        return all(stream.chunks > 25 for stream in streams.values())

    await eventually(have_begun, 60)

    def read():
        return time.perf_counter(), sum(stream.chunks for stream in streams.values()), *map(cpu_s, process_sets)

    before = read()
    await asyncio.sleep(WINDOW_S)
    seconds, chunks, *used_s = (end - start for start, end in zip(before, read(), strict=True))
    for transport in streams:
        transport.abort()
    await asyncio.sleep(2)  # for the endings, lest the next proxy pay for them
    return chunks / seconds, *(1e6 * each / chunks for each in used_s)
