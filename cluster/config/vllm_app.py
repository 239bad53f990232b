"""What pods and routers both need of vLLM's API app and its renderer."""

import sys
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_core import core_schema
from starlette.requests import Request

from cluster.config.patching import replace_name


def stop_at_first_bad_item() -> None:
    """It holds for all of pydantic's models that are defined from now on, and for those of vLLM's API.

    pydantic makes an error for each bad item of a list, against each type that the item could have had. vLLM's requests
    nest such lists: 7 KB of empty objects in a response's `input` take 3 GB.
    """
    replace_name(core_schema, "list_schema", partial(core_schema.list_schema, fail_fast=True))
    replace_name(core_schema, "dict_schema", partial(core_schema.dict_schema, fail_fast=True))
    # `vllm serve` has imported some before it loads a plugin. In this order, a model comes after those inside it.
    for module in [module for name, module in list(sys.modules.items()) if name.startswith("vllm.entrypoints.")]:
        for model in list(vars(module).values()):
            if isinstance(model, type) and issubclass(model, BaseModel) and model.__module__ == module.__name__:
                model.model_rebuild(force=True, raise_errors=False)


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
