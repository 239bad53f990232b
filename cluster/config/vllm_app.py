"""What pods and routers both need of vLLM's API app and its renderer."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from pydantic_core import core_schema
from starlette.requests import Request

from cluster.config.patching import replace_name


def stop_at_first_bad_item() -> None:
    """Call it before vLLM's API is imported, since it holds for the models that are defined from now on.

    pydantic makes an error for each bad item of a list, against each type that the item could have had. vLLM's requests
    nest such lists: 7 KB of empty objects in a response's `input` take 3 GB.
    """
    replace_name(core_schema, "list_schema", partial(core_schema.list_schema, fail_fast=True))
    replace_name(core_schema, "dict_schema", partial(core_schema.dict_schema, fail_fast=True))


def served_models(app: Any) -> Any:
    from vllm.entrypoints.openai.models.api_router import models

    return models(Request({"type": "http", "app": app}))


def carry_context(renderer: Any) -> None:
    """Lets work on a renderer's threads know its request, which vLLM passes to none of them.

    Chats process their media on the one executor, and pooling requests on the other.
    """
    for executor in (renderer._mm_executor, renderer._executor):
        replace_name(executor, "submit", partial(_submit_in_context, executor.submit))


def _submit_in_context(submit: Callable[..., Any], work: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return submit(copy_context().run, work, *args, **options)
