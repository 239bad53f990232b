"""Tells an engine that raised an error, which a request may have caused, from one that was killed."""

from typing import Any

from cluster.config.patching import replace_name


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
