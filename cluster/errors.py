"""Errors and messages that operators are meant to read."""

import sys


class WarmpodError(Exception):
    """Its message names the cause and stands alone: the command prints it without a traceback."""


class Unsupported(Exception):
    """Says why an engine's hits cannot be predicted, or its cache cannot be pooled. Its pod still serves."""


def say(message: str) -> None:
    """Progress goes to standard error, so that standard output holds only the result."""
    print(message, file=sys.stderr, flush=True)
