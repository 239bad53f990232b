"""Runs a request through vLLM's own API app, with no engine behind it, to see what the engine would be given.

So every route is converted, rendered and tokenized by the code that the pod runs, with the pod's flags. vLLM's
render server cannot take this place: it has no routes for pooling, knows no adapters, and fetches and processes images.
"""

import asyncio
import copy
import json
import re
import sys
import threading
from array import array
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.types import Message
from vllm import platforms

if platforms.current_platform.is_unspecified():  # an accelerator's build on a node that has none
    from vllm.platforms.cpu import CpuPlatform

    platforms.current_platform = CpuPlatform()

from vllm.config import DeviceConfig, VllmConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.api_server.routers import register_api_routers
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers import hf
from vllm.renderers.registry import renderer_from_config

from cluster.config.flag_trial import flags_for_rendering
from cluster.config.patching import replace_name
from cluster.config.vllm_app import served_models
from cluster.config.vllm_args import new_parser, parse_flags
from cluster.prefix.keys import Call, Prompt, adapters_salt
from cluster.protocol.handed_ids import add_shortcut, fingerprint, plain_backend, text_digest
from cluster.protocol.pod_info import LoadedAdapter
from cluster.router.checks.weight import answer_limit
from cluster.router.tokenize.anchors import Anchors
from cluster.router.tokenize.image_capture import IMAGES_KEY, NO_DOMAINS, capture_images
from cluster.router.tokenize.image_sizer import ImageSizer
from cluster.router.tokenize.known_chats import KnownChat, KnownChats, names_of
from cluster.router.tokenize.renderer import LARGE_THREAD, Body, TooLong
from cluster.router.tokenize.text_pieces import TextPieces


class _Tokenized(NamedTuple):
    ids: list[int]  # as vLLM is given them
    packed: "array[int]"
    text_digest: str


@dataclass
class _Capture:
    calls: list[Call] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    is_answering: bool = False
    refusal: str = ""
    tenant: str | None = None
    tokenized: _Tokenized | None = None  # the request's first text
    add_special_tokens: bool = False
    chat_params: Any = None
    conversation: list[Any] = field(default_factory=list)  # the template gets these before those that vLLM parses
    templated: list[Any] | None = None  # all that it got


_run: ContextVar[_Capture] = ContextVar("run")
INLINE_MESSAGES = 200
UNWIND_AFTER_S = 0.005  # by then the request is on its way, and no longer needs the interpreter
# Under an older one, Starlette watches a stream's client from a task group, which leaves the request in a cycle.
ASGI = {"spec_version": "2.4"}
CHAT_ROUTE = "/v1/chat/completions"
MAX_TOKEN_CHARACTERS = 16  # on average; vLLM refuses far longer texts without tokenizing them
SELF_TEST = b'{"prompt": [0], "max_tokens": 1}'
TOO_LONG = re.compile(r"This model's maximum context length is [^\"]*")  # renderers/params.py
_CACHED = type(cache(int))


class _NoEngine:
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
            # vLLM has no way to go on from messages that it has parsed, and it always templates on another thread.
            self._apply_on_thread = replace_name(self.renderer, "_apply_chat_template_async", self._apply_template)
            # Nor does it show the settings that it derives from a request, which the chat's next turn needs.
            self.render_messages = replace_name(self.renderer, "render_messages_async", self._note_params)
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

    async def _note_params(self, messages: list[Any], chat_params: Any) -> Any:
        _run.get().chat_params = chat_params
        return await self.render_messages(messages, chat_params)

    async def _apply_template(self, config: Any, tokenizer: Any, conversation: list[Any], **options: Any) -> Any:
        """A short chat takes less time than the change of thread would, and a large body has a thread already."""
        run = _run.get()
        conversation = run.templated = run.conversation + conversation
        blocks_others = len(conversation) > INLINE_MESSAGES and threading.current_thread().name != LARGE_THREAD
        if blocks_others or options.get("tokenize") or self._trusts_templates:
            return await self._apply_on_thread(config, tokenizer, conversation, **options)
        return hf.safe_apply_chat_template(config, tokenizer, conversation, **options)

    async def _tokenize(self, text: str, add_special_tokens: bool) -> list[int] | None:
        run = _run.get()
        packed = await self.pieces.tokenize(text, add_special_tokens, run.tenant)
        run.add_special_tokens = add_special_tokens
        ids = packed.tolist()
        if run.tokenized is None:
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
        run = _run.get()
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
    run = _run.get()
    run.ended.set()
    if run.is_answering:  # a stream that has begun no longer listens for its client
        await asyncio.sleep(UNWIND_AFTER_S)
        raise asyncio.CancelledError
    await asyncio.Future()
    yield


async def _refuse_briefly(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own answer repeats the bad value for each error in it: 4 KB of bad items give 23 MB."""
    first = error.errors()[0]
    place = ".".join(str(step) for step in first["loc"][1:] if isinstance(step, int) or step.isidentifier())
    return Response(f"{place}: {first['msg']}".removeprefix(": "), 400)


@contextmanager
def _without_platform_checks() -> Iterator[None]:
    """vLLM cannot build a config for rendering alone. It checks for an engine, and 0.35 asks a CPU for triton-cpu."""
    platform = type(platforms.current_platform)
    check = replace_name(platform, "check_and_update_config", staticmethod(lambda config: None))
    try:
        yield
    finally:
        replace_name(platform, "check_and_update_config", check)


def _forget_files() -> None:
    """vLLM remembers tokenizers and templates by their paths, and a rollout may have put new ones there."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("vllm.tokenizers", "vllm.renderers", "vllm.transformers_utils", "vllm.entrypoints.chat")):
            if name.endswith(".metrics"):  # a metric can be registered only once
                continue
            for value in list(vars(module).values()):
                if isinstance(value, _CACHED) and value.__module__ == name:
                    value.cache_clear()


class DryRun:
    def __init__(self, app: FastAPI, engine: _NoEngine) -> None:
        self.tokenizer = engine.fingerprint
        self._tokenizer = engine.renderer.tokenizer
        self.merges: dict[tuple[str, str], bool] = {}  # by route and role, for the renderer
        self.sizer = engine.sizer if engine.sizer and engine.sizer.usual else None  # if it can follow images
        self.adapts_tower = app.state.args.enable_tower_connector_lora
        self.processor_options = app.state.args.mm_processor_kwargs
        self.context_tokens = engine.model_config.max_model_len
        self.anchors = Anchors(self.calls)
        self._app = app
        self._engine = engine
        self._adapter_names = {adapter.name for adapter in app.state.args.lora_modules or ()}
        self._known_chats = KnownChats()
        self._unwinding: set[asyncio.Task[None]] = set()

    @classmethod
    async def load(cls, model: str, flags: list[str], tasks: tuple[str, ...], context_tokens: int) -> "DryRun":
        """It reads the model's config and tokenizer, but no weights."""
        _forget_files()
        parser = new_parser()
        flags = flags_for_rendering(parser, flags)
        args, model_config = parse_flags(model, [*flags, "--max-model-len", str(context_tokens)], parser)
        args.tool_server = None
        args.enable_log_requests = False
        args.enable_log_outputs = False
        args.enable_server_load_tracking = False
        model_config.quantization = None  # checking it needs the pod's device
        # Should media ever get this far, there is nowhere that it may be fetched from.
        model_config.allowed_media_domains = NO_DOMAINS
        model_config.allowed_local_media_path = ""
        if model_config.multimodal_config:
            model_config.multimodal_config.mm_processor_cache_gb = 0  # it would keep pixels
        with _without_platform_checks():
            config = VllmConfig(model_config=model_config, device_config=DeviceConfig(device="cpu"))
            engine = _NoEngine(config, args.trust_request_chat_template)
        app = FastAPI(exception_handlers={RequestValidationError: _refuse_briefly})
        app.state.args = args
        register_api_routers(args, app, tasks, model_config)
        app.user_middleware.clear()  # it only counts requests
        await init_app_state(engine, app.state, args, tasks)
        dry_run = cls(app, engine)
        if "generate" in tasks and not (run := await dry_run._try("/v1/completions", SELF_TEST)).calls:
            raise RuntimeError(f"this vLLM's API app does not run without an engine: {run.refusal}")
        return dry_run

    def use_adapters(self, adapters: Mapping[str, LoadedAdapter]) -> None:
        """Those that the pods have now, which need not be those of their flags."""
        from vllm.lora.request import LoRARequest

        served = served_models(self._app).lora_requests
        for name in self._adapter_names - adapters.keys():
            served.pop(name, None)
        served.update({name: LoRARequest(name, 1, adapter.path) for name, adapter in adapters.items()})
        self._engine.adapters = adapters
        self._adapter_names = set(adapters)
        self._known_chats = KnownChats()  # each has its adapter's salt

    async def calls(
        self, path: str, body: bytes, tenant: str | None = None, strict: bool = False, fields: Body | None = None
    ) -> list[Call]:
        """Returns none if the app refuses the request, or answers it without the engine.

        When `strict`, a prompt that is refused for its length raises `TooLong` instead. With the body's `fields`,
        a chat is remembered for its next turn.
        """
        names = names_of(fields, tenant) if fields and path == CHAT_ROUTE else []
        chat = self._known_chats.take(names)
        if fields and chat and (call := await self._go_on(chat, fields, tenant)):
            chat.num_messages = len(names)
            chat.body_bytes = len(body)
            self._known_chats.keep(names, chat)
            return [call]
        run = await self._try(path, body, tenant)
        if names and run.templated and len(run.calls) == 1 and run.calls[0].text_digest and not run.calls[0].images:
            call = replace(run.calls[0], prompt=replace(run.calls[0].prompt, tokens=()))
            chat = KnownChat(len(names), len(body), run.templated, run.chat_params, run.add_special_tokens, call)
            self._known_chats.keep(names, chat)
        if strict and not run.calls and (sentence := TOO_LONG.search(run.refusal)):
            raise TooLong(sentence[0])
        return run.calls

    async def refusal(self, path: str, body: bytes) -> str:
        refusal = (await self._try(path, body)).refusal
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(refusal)["error"]["message"])
        return refusal

    def count_tokens(self, text: str) -> int:
        text = text.encode(errors="replace").decode()  # the tokenizer refuses half a surrogate pair
        return len(self._tokenizer.encode(text, add_special_tokens=False)) if self._tokenizer else 0

    async def _go_on(self, chat: KnownChat, fields: Body, tenant: str | None) -> Call | None:
        """Adds the new messages to the chat. Whatever is not a plain text that fits is left to the whole app."""
        _run.set(run := _Capture(conversation=chat.conversation))
        try:
            new_messages = copy.deepcopy(fields["messages"][chat.num_messages :])  # vLLM changes them
            request = ChatCompletionRequest.model_validate({"messages": new_messages})
            _, prompt = await self._engine.render_messages(request.messages, chat.chat_params)
        except Exception:
            return None
        if prompt.keys() != {"prompt"} or len(prompt["prompt"]) > MAX_TOKEN_CHARACTERS * self.context_tokens:
            return None
        ids = await self._engine.pieces.tokenize(prompt["prompt"], chat.add_special_tokens, tenant)
        if len(ids) + max(answer_limit(fields), 1) > self.context_tokens:
            return None
        chat.conversation = run.templated or []
        digest = text_digest(prompt["prompt"], chat.add_special_tokens)
        return replace(chat.call, prompt=replace(chat.call.prompt, tokens=ids), text_digest=digest)

    async def _try(self, path: str, body: bytes, tenant: str | None = None) -> _Capture:
        run = _Capture(tenant=tenant)
        messages: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            if messages:
                return messages.pop()
            await run.ended.wait()
            await asyncio.sleep(UNWIND_AFTER_S)
            return {"type": "http.disconnect"}  # vLLM then cancels the request, as for any client that leaves

        async def send(message: Message) -> None:
            run.is_answering = True
            run.refusal = message.get("body", b"").decode(errors="replace")

        async def serve() -> None:
            _run.set(run)
            headers = [(b"content-type", b"application/json")]
            scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
            try:
                await self._app(scope | {"asgi": ASGI}, receive, send)
            except Exception as error:  # the pod will raise the same, and answer the client with it
                run.refusal = f"{type(error).__name__}: {error}"
                run.calls.clear()
            finally:
                run.ended.set()

        task = asyncio.create_task(serve())
        self._unwinding.add(task)
        task.add_done_callback(self._unwinding.discard)
        await run.ended.wait()
        return run
