"""The error that operators are meant to read."""


class WarmpodError(Exception):
    """Its message names the cause and stands alone: the command prints it without a traceback."""
