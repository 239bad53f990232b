"""vLLM has one manager for each cache group."""

from typing import Any


def is_mamba(manager: Any) -> bool:
    """By its class's name, since a platform's plugin may bring a class of its own."""
    return "Mamba" in type(manager).__name__
