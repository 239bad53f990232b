"""Lets a router spare vLLM's renderer its tokenizing, and lets a pod take the router's result."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import Any

import tokenizers

from cluster.config.patching import replace_name

# A text's ids, given whether special tokens are added; or None, to leave it to vLLM.
Shortcut = Callable[[str, bool], Awaitable[list[int] | None]]
_ENCODING_METHODS = {"__call__", "_encode_plus", "_batch_encode_plus", "_call_one"}
_PLAIN_FIELDS = {"prompt", "cache_salt", "multi_modal_data", "multi_modal_uuids"}  # media goes in after tokenizing
_PLAIN_CLASSES = {"TokenizerPool", "TokenizersBackend", "PreTrainedTokenizerFast", "PreTrainedTokenizerBase"}


def plain_backend(renderer: Any) -> Any:
    """A copy of the Rust tokenizer, if its output is all there is to vLLM's: no Python of the model's takes part."""
    tokenizer = renderer.tokenizer
    own_code = (each for each in type(tokenizer).__mro__ if _ENCODING_METHODS & vars(each).keys())
    if type(renderer).__name__ != "HfRenderer" or not hasattr(tokenizer, "backend_tokenizer"):
        return None
    if not all(each.__name__.startswith(tuple(_PLAIN_CLASSES)) for each in own_code) or tokenizer.split_special_tokens:
        return None
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    return None if getattr(backend.model, "dropout", None) else backend


def fingerprint(backend: Any) -> str:
    return hashlib.sha256(f"{tokenizers.__version__} {backend.to_str()}".encode()).hexdigest() if backend else ""


def text_digest(text: str, add_special_tokens: bool) -> str:
    """A pod still applies its own template, and takes ids only for the very text that it gives."""
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{digest}+" if add_special_tokens else digest


def add_shortcut(renderer: Any, shortcut: Shortcut) -> None:
    """vLLM skips the tokenizer for a prompt that has ids beside its text, and checks them as it would its own."""

    async def tokenize_unless_known(prompt: Any, params: Any, *args: Any, **options: Any) -> Any:
        text = prompt.get("prompt")
        changes_ids = params.truncate_prompt_tokens is not None or params.pad_prompt_tokens is not None
        wants_more = getattr(params, "return_token_offsets", False) or prompt.keys() - _PLAIN_FIELDS
        if type(text) is str and not (changes_ids or wants_more):
            unchanged = params.apply_pre_tokenization(renderer.tokenizer, dict(prompt))["prompt"] == text
            if unchanged and (ids := await shortcut(text, bool(params.add_special_tokens))):
                prompt = prompt | {"prompt_token_ids": ids}
        return await tokenize(prompt, params, *args, **options)

    tokenize = replace_name(renderer, "_tokenize_singleton_prompt_async", tokenize_unless_known)
