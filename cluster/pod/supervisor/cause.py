"""Finds an engine's own error in its log."""

import re
import signal

from cluster.errors import WarmpodError
from cluster.pod.supervisor.further_nodes import Ending

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r"(?:\(\w+ pid=\d+\) )*(?:(?P<level>[A-Z]+) [\d-]+ [\d:]+ \[[^\]]*\] ?)?")
_ERROR = re.compile(r"[\w.]*(?:Error|Exception)\w*: .|[\w. ]+: error: ")
# Each process on the way up from the real error adds one of these. So does a worker that has lost another.
_ECHOES = re.compile(
    r"See (root cause|stack trace)|check the stack trace|initialization failed|Error: cancelled"
    r"|gloo.*Connection (closed|reset) by peer|DistNetworkError: (Failed to recv|Connection reset)"
)
_OUR_ERROR = f"{WarmpodError.__module__}.{WarmpodError.__name__}: "
MAX_LINES = 6
CHECK_FAILED = "in its self-test, "  # how the cause begins if a check failed, and nothing crashed


def cause_of_end(log: str, exit_code: int | None, further: Ending | None) -> str:
    """`exit_code` is that of the pod's first node, if that has ended. `log` has the lines of all nodes."""
    if exit_code is not None and (further is None or exit_code < 0):
        return find_cause(log, exit_code)
    assert further
    if further.exit_code is None:
        return f"it lost its node {further.node}, or its Ray actor there"
    return f"{find_cause(log, further.exit_code)} (its part on {further.node} ended)"


def find_cause(log: str, exit_code: int) -> str:
    if exit_code < 0:
        hint = ", as happens when memory runs out" if exit_code == -signal.SIGKILL else ""
        return f"killed by {signal.Signals(-exit_code).name}{hint}"
    cause = _last_error(log)
    if not cause:
        return f"exit code {exit_code} with no error of its own; a worker may have been killed for lack of memory"
    return " ".join(cause[:MAX_LINES]).removeprefix(_OUR_ERROR)


def is_fault_of_code(cause: str) -> bool:
    """A pod that was killed, or ran out of memory, shows no switch to be broken."""
    return not cause.startswith(("killed by ", "exit code ", "it lost its node ")) and "OutOfMemoryError" not in cause


def _last_error(log: str) -> list[str]:
    cause: list[str] = []
    is_open = False  # further lines may belong to the cause
    for line in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(line)
        assert prefix  # it also matches nothing
        text = line[prefix.end() :]
        if prefix["level"] not in (None, "ERROR", "CRITICAL"):
            is_open = False
        elif _ERROR.match(text):
            is_open = not _ECHOES.search(text)
            if is_open:
                cause = [text]
        elif is_open and text.startswith(" ") and not text.lstrip().startswith('File "'):
            cause.append(text.strip())
        else:
            is_open = False
    return cause
