"""Stands where a dry run's API app expects an engine, and notes what it is given."""

import asyncio
import threading
from array import array
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.renderers import hf
from vllm.renderers.registry import renderer_from_config

from cluster.config.patching import replace_name
from cluster.prefix.keys import Call, Prompt, adapters_salt
from cluster.protocol.handed_ids import add_shortcut, fingerprint, plain_backend, text_digest
from cluster.protocol.pod_info import LoadedAdapter
from cluster.router.tokenize.image_capture import IMAGES_KEY, capture_images
from cluster.router.tokenize.image_sizer import ImageSizer
from cluster.router.tokenize.renderer import LARGE_THREAD
from cluster.router.tokenize.template_sandbox import speed_up_sandbox
from cluster.router.tokenize.text_pieces import TextPieces

INLINE_MESSAGES = 200
UNWIND_AFTER_S = 0.005  # by then the request is on its way, and no longer needs the interpreter


class _Tokenized(NamedTuple):
    ids: list[int]  # as vLLM is given them
    packed: "array[int]"
    text_digest: str


@dataclass
class Capture:
    """One run through vLLM's code."""

    tenant: str | None = None
    skips_template: bool = False
    conversation: list[Any] = field(default_factory=list)  # the template gets these before those that vLLM parses
    templated: list[Any] = field(default_factory=list)  # all that it got
    calls: list[Call] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    is_answering: bool = False
    refusal: str = ""
    tokenized: _Tokenized | None = None  # the last text; vLLM may try the template on others before the request's own
    add_special_tokens: bool = False
    chat_params: Any = None


current_run: ContextVar[Capture] = ContextVar("run")


class NoEngine:
    """As much of vLLM's `EngineClient` as the API app touches before it waits for a result."""

    errored = False
    input_processor = None

    def __init__(self, vllm_config: Any, trusts_templates: bool) -> None:
        self._trusts_templates = trusts_templates
        self.adapters: Mapping[str, LoadedAdapter] = {}
        self.vllm_config = vllm_config
        self.model_config = vllm_config.model_config
        self.renderer = renderer_from_config(vllm_config)
        if type(self.renderer) is hf.HfRenderer:
            speed_up_sandbox()
            # vLLM has no way to go on from messages that it has parsed, and it always templates on another thread.
            self._apply_on_thread = replace_name(self.renderer, "_apply_chat_template_async", self._apply_template)
            # Nor does it show the settings that it derives from a request, which the chat's next turn needs.
            self._render_messages = replace_name(self.renderer, "render_messages_async", self._note_params)
        backend = plain_backend(self.renderer)
        self.fingerprint = fingerprint(backend)
        if backend:
            self.pieces = TextPieces(backend, context_tokens=self.model_config.max_model_len)
            add_shortcut(self.renderer, self._tokenize)
        self.sizer = None
        # There is no processor with `--language-model-only`.
        if self.model_config.is_multimodal_model and self.renderer.mm_processor:
            capture_images(self.renderer)
            self.sizer = ImageSizer(self.renderer.mm_processor)

    async def parse(self, messages: list[Any], chat_params: Any) -> tuple[list[Any], bool]:
        """Returns the messages as a template gets them, and whether they hold media."""
        current_run.set(Capture(skips_template=True))
        conversation, prompt = await self._render_messages(messages, chat_params)
        return conversation, prompt.keys() != {"prompt"}

    async def text_of(self, conversation: list[Any], chat_params: Any) -> str:
        current_run.set(Capture(conversation=conversation))
        _, prompt = await self._render_messages([], chat_params)
        return str(prompt["prompt"])

    async def _note_params(self, messages: list[Any], chat_params: Any) -> Any:
        current_run.get().chat_params = chat_params
        return await self._render_messages(messages, chat_params)

    async def _apply_template(self, config: Any, tokenizer: Any, conversation: list[Any], **options: Any) -> Any:
        """A short chat takes less time than the change of thread would, and a large body has a thread already."""
        run = current_run.get()
        if run.skips_template:
            return ""
        conversation = run.templated = run.conversation + conversation
        blocks_others = len(conversation) > INLINE_MESSAGES and threading.current_thread().name != LARGE_THREAD
        if blocks_others or options.get("tokenize") or self._trusts_templates:
            return await self._apply_on_thread(config, tokenizer, conversation, **options)
        return hf.safe_apply_chat_template(config, tokenizer, conversation, **options)

    async def _tokenize(self, text: str, add_special_tokens: bool) -> list[int] | None:
        run = current_run.get()
        packed = await self.pieces.tokenize(text, add_special_tokens, run.tenant)
        run.add_special_tokens = add_special_tokens
        ids = packed.tolist()
        run.tokenized = _Tokenized(ids, packed, text_digest(text, add_special_tokens))
        return ids

    def check_admission(self, *args: Any) -> None:
        pass

    async def is_tracing_enabled(self) -> bool:
        return False

    async def add_lora(self, lora_request: Any) -> bool:
        return True

    def generate(self, prompt: Any, params: Any, *args: Any, lora_request: Any = None, **_: Any) -> AsyncIterator[None]:
        lora = lora_request and (lora_request.lora_name, lora_request.lora_path)
        run = current_run.get()
        ids = prompt["prompt_token_ids"]
        digest = ""
        if run.tokenized and run.tokenized.ids == ids:  # vLLM has neither cut nor extended the text's tokens
            ids = run.tokenized.packed
            digest = run.tokenized.text_digest
        reads_cache = not params.skip_reading_prefix_cache
        images = prompt.get(IMAGES_KEY, ())
        adapter = lora and self.adapters.get(lora[0])
        salt = adapters_salt(adapter.digest if adapter else None, prompt.get("cache_salt"))
        run.calls.append(Call(Prompt(ids, salt, lora), reads_cache, digest, images))
        return _no_result()

    def encode(self, prompt: Any, pooling_params: Any, **options: Any) -> AsyncIterator[None]:
        pooling_params = pooling_params.clone()
        pooling_params.verify(self.model_config)  # decides whether the task may read the cache
        return self.generate(prompt, pooling_params, **options)


async def _no_result() -> AsyncIterator[None]:
    # The app submits all of a request's prompts before it waits for the first result.
    run = current_run.get()
    run.ended.set()
    if run.is_answering:  # a stream that has begun no longer listens for its client
        await asyncio.sleep(UNWIND_AFTER_S)
        raise asyncio.CancelledError
    await asyncio.Future()
    yield
