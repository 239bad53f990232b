"""Bounds vLLM's store of responses, which never evicts or deletes (entrypoints/openai/responses/serving.py)."""

from typing import Any

from cachetools import LRUCache
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from vllm.entrypoints.openai.responses.api_router import responses

from cluster.config.patching import replace_name

RUNNING_REQUESTS = 1024


def bound_store(app: Any, max_responses: int) -> None:
    serving = responses(Request({"type": "http", "app": app}))

    def forget(response_id: str) -> None:
        for store in (serving.msg_store, serving.event_store):
            store.pop(response_id, None)
        if task := serving.background_tasks.get(response_id):
            task.cancel()  # nobody could fetch its result

    class Responses(LRUCache[str, Any]):
        def popitem(self) -> tuple[str, Any]:
            response_id, response = super().popitem()
            forget(response_id)
            return response_id, response

    async def delete(request: Request) -> Response:
        response_id = request.path_params["id"]
        if serving.response_store.pop(response_id, None) is None:
            return JSONResponse({"error": {"message": f"{response_id} is not stored."}}, 404)
        forget(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    app.add_route("/v1/responses/{id}", delete, methods=["DELETE"])
    replace_name(serving, "response_store", Responses(max_responses))
    # A request's messages are stored before its response, which it may never get.
    for store in ("msg_store", "event_store"):
        replace_name(serving, store, LRUCache(2 * max_responses + RUNNING_REQUESTS))
