"""The models and adapters that vLLM's API app serves."""

from typing import Any

from starlette.requests import Request


def served_models(app: Any) -> Any:
    from vllm.entrypoints.openai.models.api_router import models

    return models(Request({"type": "http", "app": app}))
