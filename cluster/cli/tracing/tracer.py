"""From a logged request to the lines of a trace."""

import secrets
from collections.abc import Callable
from typing import Any

from msgspec import json

from cluster.config.flag_trial import try_flag
from cluster.config.flags import flag_value, words_by_flag
from cluster.errors import WarmpodError
from cluster.prefix.layout import Scheme
from cluster.protocol.pod_info import RenderSettings
from cluster.router.tokenize.renderer import Renderer, TooLong
from cluster.routing.request import Rendering
from cluster.routing.seen import SeenPrompts
from cluster.sim.request_logs import BadLine, LoggedRequest
from cluster.sim.trace_lines import FINE_BLOCK_TOKENS

SERVED_NAME = "traced"
MODELS_OWN_CONTEXT = "-1"  # as vLLM's --max-model-len takes it
ID_MASK = (1 << 48) - 1  # an id need only differ from those that follow the same prefix, and fits a JSON number
MAX_REFUSAL_CHARACTERS = 200


class Tracer:
    def __init__(self, model: str, flags: list[str]) -> None:
        self._settings = RenderSettings(model, (*flags, "--served-model-name", SERVED_NAME))
        self._renderer = Renderer()
        # Nothing keeps this root, and an id is too little of a hash to go on from. So no guess can be checked.
        self._scheme = Scheme(FINE_BLOCK_TOKENS, secrets.token_bytes(32))
        self._seen = SeenPrompts()
        self._tenants: dict[object, str] = {}
        self.models: dict[object, str] = {}

    @property
    def count_tokens(self) -> Callable[[str], int]:
        return self._renderer.token_counter(self._settings)

    async def load(self) -> None:
        flags = list(self._settings.flags)
        context = flag_value(flags, "--max-model-len") or MODELS_OWN_CONTEXT
        if not (context.isdecimal() or context == MODELS_OWN_CONTEXT):
            raise WarmpodError(f"Give --max-model-len as a whole number, not {context}")
        try:
            await self._renderer.preload()
        except ImportError as error:
            raise WarmpodError(f"`trace` renders with vLLM, which cannot be imported: {error}") from error
        _check_flags(flags)
        try:
            await self._renderer.load(self._settings, ("generate",), int(context))
        except Exception as error:  # the hub's client, transformers and vLLM each have errors of their own
            raise WarmpodError(f"Cannot load the tokenizer of {self._settings.model}: {error}") from error

    async def lines(self, logged: LoggedRequest) -> list[dict[str, Any]]:
        """One for each of its prompts, without a time or an answer."""
        tenant = _label(self._tenants, "tenant", logged.tenant)
        model = _label(self.models, "model", logged.model)
        rendering = await self._render(logged, f"{tenant} {model}")
        owner = {"tenant": tenant, "model": model}
        common = owner | {"block_size": FINE_BLOCK_TOKENS, "anchors": rendering.anchors} | self._habit(rendering)
        lines = []
        for prompt in rendering.prompts:
            ids = [key & ID_MASK for key in prompt.keys[self._scheme]]
            if ids and not prompt.reads_cache:
                ids[0] = secrets.randbits(ID_MASK.bit_length())
            lines.append({"input_length": prompt.tokens} | common | {"hash_ids": ids})
        return lines

    async def _render(self, logged: LoggedRequest, tenant: str) -> Rendering:
        body = logged.body | {"model": SERVED_NAME}
        raw = json.encode(body)
        try:
            rendering = await self._renderer.render(self._settings, logged.route, raw, body, [self._scheme], tenant)
        except TooLong as error:
            raise BadLine(f"vLLM would refuse it: {error}") from error
        except RecursionError as error:
            raise BadLine("it is nested too deeply") from error
        if not rendering.prompts:
            refusal = " ".join((await self._renderer.refusal(self._settings, logged.route, body)).split())
            if refusal:
                raise BadLine(f"vLLM would refuse it: {refusal[:MAX_REFUSAL_CHARACTERS]}")
        if not rendering.is_exact:
            raise BadLine("it has media whose tokens are not known")
        return rendering

    def _habit(self, rendering: Rendering) -> dict[str, Any]:
        habit, habit_end = rendering.habit(self._seen)
        self._seen.add((), rendering.system)
        return {"habit": habit, "habit_end": habit_end} if habit else {}


def _check_flags(flags: list[str]) -> None:
    """A router passes over a flag that its vLLM refuses, since a pod has taken it. Here nothing has."""
    from cluster.config.vllm_args import new_parser

    parser = new_parser()
    for name, words in words_by_flag(flags).items():
        if refusal := try_flag(parser, words).refusal:
            raise WarmpodError(f"vLLM refuses {name or 'a word after the --'}: {refusal}")


def _label(labels: dict[object, str], kind: str, name: object) -> str | None:
    """A name is text too."""
    return None if name is None else labels.setdefault(name, f"{kind}-{len(labels) + 1}")
