"""Why an engine failed a request, in our own words. The engine's message can quote the prompt, so it is not kept."""

import re
from dataclasses import dataclass

from msgspec import DecodeError, Struct, json

MAX_ERROR_BYTES = 1 << 16
# OpenAI's form and Anthropic's. JSON escapes its quotes, so no text in an answer can pass for either.
ERROR_EVENT = re.compile(rb'data: (\{"(?:error":|type": ?"error").*)')
# By how vLLM's messages begin. What they quote comes later.
KNOWN_CAUSES = {
    r"This model's maximum context length|Input length \(|The \w+ prompt \(length": (
        "The request is longer than the model's context."
    ),
    r"max_\w*tokens=\d+ ?cannot be greater than": "The request asks for more output than the model's context holds.",
    r"The \w+ prompt cannot be empty": "The prompt is empty.",
    r"The model `": "The engine serves no model of this name.",
    r"The model does not support": "The model does not support this route.",
    r'"auto" tool choice requires|tool_choice=.* requires --tool-call-parser': (
        "Tool calls need `--enable-auto-tool-choice` and `--tool-call-parser`."
    ),
    r"As of transformers v4\.44": "The model has no chat template.",
    r"At most \d+ \w+\(s\) may be provided": "The prompt has more media than the model takes.",
    r"Token id -?\d+ is out of vocabulary": "A token id is not in the model's vocabulary.",
}
# An error's `param` is a path into the body, which can hold a client's own keys.
FIELDS = {
    *("model", "messages", "prompt", "input", "instructions", "system", "query", "documents", "suffix", "user"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "truncate_prompt_tokens"),
    *("temperature", "top_p", "top_k", "min_p", "n", "seed", "stop", "stop_sequences", "stop_token_ids"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "allowed_token_ids", "bad_words"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "echo", "stream", "stream_options", "priority", "cache_salt"),
    *("tools", "tool_choice", "response_format", "structured_outputs", "text", "reasoning", "reasoning_effort"),
    *("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message", "thinking"),
    *("dimensions", "encoding_format", "previous_response_id", "background", "store", "metadata", "service_tier"),
    *("image_url", "audio_url", "video_url"),
}


@dataclass
class EngineError:
    status: int  # a stream's error has one of its own, though the stream began with 200
    cause: str


class _Details(Struct):
    message: str = ""
    param: str | None = None
    code: int | None = None


class _Body(Struct):
    error: _Details


def error_in_body(status: int, body: bytes) -> EngineError:
    return EngineError(status, _cause(status, _details(body)))


def error_in_events(events: bytes) -> EngineError | None:
    if not (event := ERROR_EVENT.search(events)):
        return None
    details = _details(event[1])
    status = details.code or 500
    return EngineError(status, _cause(status, details))


def _details(body: bytes) -> _Details:
    try:
        return json.decode(body[:MAX_ERROR_BYTES], type=_Body).error
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return _Details()


def _cause(status: int, details: _Details) -> str:
    for start, cause in KNOWN_CAUSES.items():
        if re.match(start, details.message):
            return cause
    if status >= 500:
        return f"The engine failed with {status}. See `warmpod logs`."
    field = (details.param or "").removeprefix("body.").partition(".")[0]
    first_word = details.message.partition(" ")[0].strip("`'")  # Anthropic's form has no `param`
    for name in (field, first_word):
        if name in FIELDS:
            return f"The engine refused the request's `{name}`."
    if re.match(r"\d+ validation errors?:", details.message):
        return "The body does not have the form that this route takes."
    return f"The engine refused the request with {status}. Only the client has its message."
