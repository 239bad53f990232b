"""For the loops that work when they are woken, and now and then if they are not."""

import asyncio
from contextlib import suppress


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):  # `wait_for` can swallow a cancellation
            await event.wait()
