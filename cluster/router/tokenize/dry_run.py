"""Runs a request through vLLM's own API app, with no engine behind it, to see what the engine would be given.

So every route is converted, rendered and tokenized by the code that the pod runs, with the pod's flags. vLLM's
render server cannot take this place: it has no routes for pooling, knows no adapters, and fetches and processes images.
"""

import asyncio
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache

import msgspec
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

from cluster.config.flag_trial import flags_for_rendering
from cluster.config.patching import replace_name
from cluster.config.vllm_app import served_models
from cluster.config.vllm_args import new_parser, parse_flags
from cluster.prefix.keys import Call
from cluster.protocol.pod_info import LoadedAdapter
from cluster.router.checks.weight import answer_limit
from cluster.router.tokenize.anchors import Anchors
from cluster.router.tokenize.image_capture import NO_DOMAINS
from cluster.router.tokenize.next_turns import NextTurns
from cluster.router.tokenize.no_engine import UNWIND_AFTER_S, Capture, NoEngine, current_run
from cluster.router.tokenize.renderer import Body, TooLong
from cluster.router.tokenize.segments import ChatApis

# Under an older one, Starlette watches a stream's client from a task group, which leaves the request in a cycle.
ASGI = {"spec_version": "2.4"}
SELF_TEST = b'{"prompt": [0], "max_tokens": 1}'
# From renderers/params.py. Anywhere but at the start of the error's message, it might be the client's own text.
TOO_LONG = re.compile(r"""(?:\w+Error: |\{[^\\]{0,99}?"message": ?")(This model's maximum context length is [^"]*)""")
_CACHED = type(cache(int))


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
    def __init__(self, app: FastAPI, engine: NoEngine) -> None:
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
        self._next_turns = NextTurns(engine, ChatApis(app), self._try)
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
            engine = NoEngine(config, args.trust_request_chat_template)
        app = FastAPI(exception_handlers={RequestValidationError: _refuse_briefly})
        app.state.args = args
        register_api_routers(args, app, tasks, model_config)
        app.user_middleware.clear()  # it only counts requests
        await init_app_state(engine, app.state, args, tasks)
        dry_run = cls(app, engine)
        if "generate" in tasks and not (run := await dry_run._try("/v1/completions", SELF_TEST, Capture())).calls:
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
        self._next_turns.forget_settings()  # they hold an adapter's salt

    async def calls(
        self, path: str, body: bytes, tenant: str | None = None, strict: bool = False, fields: Body | None = None
    ) -> list[Call]:
        """Returns none if the app refuses the request, or answers it without the engine.

        When `strict`, a prompt that is refused for its length raises `TooLong` instead. With the body's `fields`,
        only what is new in it goes through vLLM's code, and `body` may be empty.
        """
        if fields and (call := await self._next_turns.call(path, fields, tenant)):
            if len(call.prompt.tokens) <= self.context_tokens:
                return [call]
            # For vLLM's own refusal, the ids spare it parsing and tokenizing the chat again.
            path = "/v1/completions"
            body = json.dumps({"prompt": list(call.prompt.tokens), "max_tokens": answer_limit(fields) or 1}).encode()
        run = await self._try(path, body or msgspec.json.encode(fields), Capture(tenant))
        if strict and not run.calls and (sentence := TOO_LONG.match(run.refusal)):
            raise TooLong(sentence[1])
        return run.calls

    async def refusal(self, path: str, body: bytes) -> str:
        refusal = (await self._try(path, body, Capture())).refusal
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(refusal)["error"]["message"])
        return refusal

    def count_tokens(self, text: str) -> int:
        text = text.encode(errors="replace").decode()  # the tokenizer refuses half a surrogate pair
        return len(self._tokenizer.encode(text, add_special_tokens=False)) if self._tokenizer else 0

    async def _try(self, path: str, body: bytes, run: Capture) -> Capture:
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
            current_run.set(run)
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
