"""Bounds vLLM's store of responses, which never evicts (entrypoints/openai/responses/serving.py)."""

from typing import Any

from cachetools import LRUCache

STORE_VARIABLE = "VLLM_ENABLE_RESPONSES_API_STORE"
RUNNING_REQUESTS = 1024


def bound_store(serving: Any, most_responses: int) -> None:
    class Responses(LRUCache[str, Any]):
        def popitem(self) -> tuple[str, Any]:
            response_id, response = super().popitem()
            for store in (serving.msg_store, serving.event_store):
                store.pop(response_id, None)
            if task := serving.background_tasks.get(response_id):
                task.cancel()  # nobody could fetch its result
            return response_id, response

    serving.response_store = Responses(most_responses)
    # A request's messages are stored before its response, which it may never get.
    serving.msg_store, serving.event_store = (LRUCache(2 * most_responses + RUNNING_REQUESTS) for _ in range(2))
