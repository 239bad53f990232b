"""Refuses a large request that cannot fit, before it is templated, and without tokenizing more than would fit."""

from collections.abc import Callable, Iterator
from typing import Any

from cluster.config.settings import Limits
from cluster.router.checks.routes import ANSWERING_ROUTES
from cluster.router.checks.weight import BATCH_FIELDS, Body
from cluster.router.refusal import Refusal

CountTokens = Callable[[str], int]
TEXT_FIELDS = ("messages", "system", "instructions", "query", *BATCH_FIELDS)
# Few texts have this many characters for each token. Shorter ones are left to rendering, which tokenizes them once.
DENSE_CHARACTERS = 8
SLICE_CHARACTERS = 1 << 15
MARGIN = 1.05  # a slice can end inside a token, and a template can trim


def check_lists(path: str, body: Body, limits: Limits) -> None:
    messages = body.get("input" if path == "/v1/responses" else "messages")
    if isinstance(messages, list) and _count_items(messages) > limits.messages:
        raise Refusal(400, f"The request is over the limit of {limits.messages} messages.")
    if isinstance(body.get("tools"), list) and len(body["tools"]) > limits.tools:
        raise Refusal(400, f"The request is over the limit of {limits.tools} tools.")


def may_not_fit(body: Body, body_bytes: int, context_tokens: int, limits: Limits) -> bool:
    """Whether `check_fit` could refuse it. A text has no more characters than bytes, but a prompt may be token ids."""
    return "prompt" in body or body_bytes > min(DENSE_CHARACTERS * context_tokens, limits.tokens)


def check_fit(path: str, body: Body, context_tokens: int, limits: Limits, count_tokens: CountTokens) -> None:
    """It blocks, so call it on a thread."""
    fields = [body.get(name) for name in TEXT_FIELDS]
    truncates = body.get("truncate_prompt_tokens") is not None or body.get("truncation") == "auto"
    if path in ANSWERING_ROUTES and not truncates:  # the others may cut or split a prompt unasked
        prompts = _completion_prompts(body.get("prompt")) if path == "/v1/completions" else [fields]
        if any(_overflows(prompt, context_tokens, count_tokens) for prompt in prompts):
            raise Refusal(
                400,
                f"This model's maximum context length is {context_tokens} tokens, and the prompt is longer than that. "
                "Please reduce the length of the input prompt.",
            )
        if len(prompts) == 1:
            return
    if _has_more_tokens(list(_texts(fields)), limits.tokens, count_tokens):
        raise Refusal(400, f"The request's text is over the limit of {limits.tokens} tokens.")


def _count_items(messages: list[Any]) -> int:
    """A batch of chats has a list for each."""
    return sum(len(each) if isinstance(each, list) else 1 for each in messages)


def _completion_prompts(prompt: Any) -> list[Any]:
    return prompt if isinstance(prompt, list) and not _is_token_ids(prompt) else [prompt]


def _overflows(prompt: Any, context_tokens: int, count_tokens: CountTokens) -> bool:
    if _is_token_ids(prompt):
        return len(prompt) > context_tokens
    texts = list(_texts(prompt))
    is_long = sum(map(len, texts)) > DENSE_CHARACTERS * context_tokens
    return is_long and _has_more_tokens(texts, context_tokens, count_tokens)


def _has_more_tokens(texts: list[str], max_tokens: int, count_tokens: CountTokens) -> bool:
    if sum(map(len, texts)) <= max_tokens:
        return False
    tokens = 0
    for text in texts:
        for start in range(0, len(text), SLICE_CHARACTERS):
            tokens += count_tokens(text[start : start + SLICE_CHARACTERS])
            if tokens > MARGIN * max_tokens:
                return True
    return False


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def _texts(value: Any) -> Iterator[str]:
    """Only what is sure to reach the model: not media, and not answers, whose reasoning a template may drop."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) and not _is_token_ids(value):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict) and value.get("role") != "assistant" and value.get("type") != "reasoning":
        for name in ("content", "text", "output"):
            yield from _texts(value.get(name))
