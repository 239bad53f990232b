"""Finds an engine's own error in its log."""

import re
import signal

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r"(?:\(\w+ pid=\d+\) )*(?:(?P<level>[A-Z]+) [\d-]+ [\d:]+ \[[^\]]*\] ?)?")
_ERROR = re.compile(r"[\w.]*(?:Error|Exception)\w*: .|vLLM: error: ")
# Each process on the way up from the real error adds one of these.
_ECHOES = re.compile(r"See (root cause|stack trace)|check the stack trace|initialization failed|Error: cancelled")
MOST_LINES = 6


def find_cause(log: str, exit_code: int) -> str:
    if exit_code < 0:
        hint = ", as happens when memory runs out" if exit_code == -signal.SIGKILL else ""
        return f"killed by {signal.Signals(-exit_code).name}{hint}"
    cause: list[str] = []
    continuing = False
    for line in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(line)
        assert prefix  # it also matches nothing
        text = line[prefix.end() :]
        if prefix["level"] not in (None, "ERROR", "CRITICAL"):
            continuing = False
        elif _ERROR.match(text):
            if continuing := not _ECHOES.search(text):
                cause = [text]
        elif continuing := continuing and text.startswith(" ") and not text.startswith("  File "):
            cause.append(text.strip())
    if not cause:
        return f"exit code {exit_code} with no error of its own; a worker may have been killed for lack of memory"
    return " ".join(cause[:MOST_LINES])
