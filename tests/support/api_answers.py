"""A stub pod's answers on the three chat APIs, with usage where each API has it."""

import json

from starlette.responses import JSONResponse, StreamingResponse

TEXT = "Hello"
PROMPT_TOKENS = 100
CACHED_TOKENS = 64


async def answer_in_kind(request):
    body = await request.json()
    forms = {"/v1/chat/completions": _chat, "/v1/messages": _message, "/v1/responses": _response}
    whole, events = forms[request.url.path](body)
    if body.get("stream"):
        return StreamingResponse(iter(events), media_type="text/event-stream")
    return JSONResponse(whole)


def _chat(body):
    usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": 1, "total_tokens": PROMPT_TOKENS + 1}
    usage["prompt_tokens_details"] = {"cached_tokens": CACHED_TOKENS}
    head = {"id": "chatcmpl-1", "created": 1, "model": body["model"]}
    message = {"role": "assistant", "content": TEXT}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    chunks = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {"content": ""}, "finish_reason": "stop"}]},
    ]
    if body.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | chunk)}\n\n" for chunk in chunks]
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, [*events, "data: [DONE]\n\n"]


def _message(body):
    usage = {"input_tokens": PROMPT_TOKENS - CACHED_TOKENS, "output_tokens": 1}
    usage["cache_read_input_tokens"] = CACHED_TOKENS
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
    start = head | {"content": [], "usage": {"input_tokens": PROMPT_TOKENS, "output_tokens": 0}}
    events = [
        _event("message_start", message=start),
        _event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        _event("content_block_delta", index=0, delta={"type": "text_delta", "text": TEXT}),
        _event("content_block_stop", index=0),
        _event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage),
        _event("message_stop"),
    ]
    return head | {"content": [{"type": "text", "text": TEXT}], "stop_reason": "end_turn", "usage": usage}, events


def _response(body):
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": 1, "total_tokens": PROMPT_TOKENS + 1}
    usage["input_tokens_details"] = {"cached_tokens": CACHED_TOKENS}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": body["model"]}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    part = {"type": "output_text", "text": TEXT, "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    whole = head | {"status": "completed", "output": [item], "usage": usage}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    events = [
        _event("response.created", sequence_number=0, response=head | {"status": "in_progress", "output": []}),
        _event("response.output_text.delta", sequence_number=1, delta=TEXT, logprobs=[], **place),
        _event("response.completed", sequence_number=2, response=whole),
    ]
    return whole, events


def _event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n"
