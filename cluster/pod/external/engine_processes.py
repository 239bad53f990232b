"""What an external pod's engine core and workers do in place of a supervisor."""

import logging
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

import psutil

from cluster.config.patching import replace_name
from cluster.protocol.heartbeat import find_heartbeat

ERRORS_VARIABLE = "WARMPOD_ERRORS"  # the path of a file for the engine's errors, by which a failed start is told apart


def keep_errors() -> None:
    handler = logging.FileHandler(os.environ[ERRORS_VARIABLE], delay=True)
    handler.setLevel(logging.ERROR)
    heartbeat = find_heartbeat()
    handler.addFilter(lambda record: not heartbeat.serving_pid)  # only a start's errors are of use
    logging.getLogger("vllm").addHandler(handler)


def leave_sigterm_to_the_server() -> None:
    """systemd sends SIGTERM to all of a unit's processes. The engine must go on until the pod has drained."""
    heartbeat = find_heartbeat()

    def unless_serving(handler: Callable[[int, FrameType | None], Any]) -> Callable[[int, FrameType | None], None]:
        def handle(number: int, frame: FrameType | None) -> None:
            if not (heartbeat.serving_pid and psutil.pid_exists(heartbeat.serving_pid)):
                handler(number, frame)

        return handle

    def set_handler(number: int, handler: Any) -> Any:
        is_guarded = number == signal.SIGTERM and callable(handler)
        return set_plainly(number, unless_serving(handler) if is_guarded else handler)

    # A worker sets its handler before it loads plugins, and an engine core after.
    set_plainly = replace_name(signal, "signal", set_handler)
    set_handler(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
