"""Notices an engine's death, and tells one that raised an error, which a request may have caused, from a kill."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from cluster.config.patching import replace_name

T = TypeVar("T")
POLL_S = 0.1


async def unless_it_dies(engine: Any, work: Awaitable[T]) -> T:
    """A dead engine leaves some calls unanswered, so this looks for its death."""
    task = asyncio.ensure_future(work)
    try:
        while not (task.done() or engine.errored):
            await asyncio.wait([task], timeout=POLL_S)
        if task.done() and task.exception():
            await asyncio.sleep(POLL_S)  # a request can hear of the death first
        if engine.errored:
            raise engine.dead_error
        return task.result()
    finally:
        task.cancel()


class Crashes:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._core_raised = False

        # A core that raises says so in a last message, of which vLLM keeps no trace (v1/engine/core_client.py).
        def validate_and_note(resources: Any, frames: Any) -> None:
            try:
                validate(resources, frames)
            except Exception:
                self._core_raised = True
                raise

        validate = replace_name(type(engine.engine_core.resources), "validate_alive", validate_and_note)

    @property
    def raised(self) -> bool:
        output_handler_raised = self._engine.errored and not self._engine.engine_core.resources.engine_dead
        return self._core_raised or bool(output_handler_raised)
