"""The one way in which warmpod patches vLLM. Each patch says which gap upstream it fills."""

from typing import Any


def replace_name(holder: Any, attribute: str, replacement: Any) -> Any:
    """Returns what was there. A plain assignment to a name that is gone would succeed, and change nothing."""
    original = getattr(holder, attribute)
    setattr(holder, attribute, replacement)
    return original
