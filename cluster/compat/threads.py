"""Lets work on a renderer's threads know which request it is for."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from cluster.compat.presence import replace_name


def carry_context(renderer: Any) -> None:
    """Chats process their media on the one executor, and pooling requests on the other."""
    for executor in (renderer._mm_executor, renderer._executor):
        replace_name(executor, "submit", partial(_submit_in_context, executor.submit))


def _submit_in_context(submit: Callable[..., Any], work: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return submit(copy_context().run, work, *args, **options)
