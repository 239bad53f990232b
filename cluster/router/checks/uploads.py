"""Bounds the memory that bodies take while they are read, and gives it back afterwards."""

import asyncio
import ctypes
import gc
import gzip
import io
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from cluster.config.settings import Limits
from cluster.router.refusal import Refusal
from cluster.router.tokenize.renderer import LARGE_BODY_BYTES

READING_BYTES = 512 << 20
INLINE_JOIN_BYTES = 2 << 20  # an agent's usual turn is joined without a change of thread
UNPACKED_AT_ONCE = 2  # a small upload can grow to the limit before it is counted
TRIM_AFTER_BYTES = 4 << 20
TRIM_AFTER_S = 3.0


class Uploads:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._reading_bytes = self._untrimmed_bytes = 0
        self._unpacking = asyncio.Semaphore(UNPACKED_AT_ONCE)
        self._trimming: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        """The body counts towards the bound until the block ends."""
        declared = request.headers.get("content-length", "")
        self._check_size(int(declared[:20]) if declared.isdecimal() else 0)
        size_bytes = 0
        chunks = []
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                size_bytes += len(chunk)
                self._reading_bytes += len(chunk)
                self._check_size(size_bytes)
                self._check_room(size_bytes)
            raw = await asyncio.to_thread(b"".join, chunks) if size_bytes > INLINE_JOIN_BYTES else b"".join(chunks)
            chunks.clear()
            if _is_gzipped(request):
                async with self._unpacking:
                    raw = await asyncio.to_thread(_unpack, raw, self._limits.body + 1)
                self._reading_bytes += len(raw)
                size_bytes += len(raw)
                self._check_size(len(raw))
                self._check_room(size_bytes)
            yield raw
        finally:
            self._reading_bytes -= size_bytes
            self.give_back(size_bytes)

    def give_back(self, size_bytes: int) -> None:
        """Call it when a body is done with."""
        if size_bytes > LARGE_BODY_BYTES:
            self._untrimmed_bytes += size_bytes
        if self._untrimmed_bytes > TRIM_AFTER_BYTES and self._trimming is None:
            self._trimming = asyncio.create_task(self._trim())

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._limits.body:
            raise Refusal(413, f"The body is over the limit of {self._limits.body.human_readable()}.")

    def _check_room(self, size_bytes: int) -> None:
        if size_bytes > LARGE_BODY_BYTES and self._reading_bytes > max(READING_BYTES, self._limits.body):
            raise Refusal(429, "Too many large bodies are being read at once. Try again shortly.")

    async def _trim(self) -> None:
        await asyncio.sleep(TRIM_AFTER_S)
        self._trimming = None
        self._untrimmed_bytes = 0
        gc.collect(generation=1)  # an error holds its request in a cycle; older objects would take long to walk
        await asyncio.to_thread(ctypes.CDLL(None).malloc_trim, 0)  # glibc keeps freed memory unless it is asked


def _is_gzipped(request: Request) -> bool:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        raise Refusal(415, f"The Content-Encoding {encoding[:40]} is not supported. Send the body plain, or as gzip.")
    return encoding.endswith("gzip")


def _unpack(packed: bytes, max_bytes: int) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(packed)).read(max_bytes)
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(400, f"The body is not valid gzip, as its Content-Encoding says: {error}") from None
