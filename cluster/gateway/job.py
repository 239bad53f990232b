"""A request as the router has read it."""

import logging
import re
import time
from dataclasses import dataclass, field
from typing import Any

from msgspec import DecodeError, json

from cluster.engine.render.renderer import Rendered, Rendering
from cluster.gateway.errors import Refusal
from cluster.gateway.fleet import Fleet
from cluster.index.schema import Recipe

ANSWER_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
BYTES_PER_TOKEN = 4  # to weigh a request that was not rendered
MODEL_IN_FORM = re.compile(rb'; name="model"\r\n(?:[^\r]{1,200}\r\n){0,3}\r\n([^\r]{1,500})\r\n')  # as audio comes

log = logging.getLogger(__name__)


@dataclass
class Job:
    model: str | None
    prompt_tokens: int
    renderings: dict[Recipe, Rendering] = field(default_factory=dict)  # one, but for the time of a rollout
    answer_limit: int = 0
    skip_reading: bool = False  # the client's wish; the engine adds its own reasons
    arrived_at: float = field(default_factory=time.monotonic)

    def prompts(self, recipe: Recipe) -> list[Rendered]:
        return self.renderings[recipe].prompts if recipe in self.renderings else []

    @property
    def media_hash(self) -> int | None:
        return next((rendering.media_hash for rendering in self.renderings.values()), None)


async def read_job(fleet: Fleet, path: str, raw: bytes, render: bool = True) -> Job:
    """Whatever cannot be read or rendered is routed by load, and the engine answers it."""
    try:
        body = json.decode(raw, type=dict[str, Any])
    except (DecodeError, UnicodeDecodeError, RecursionError):
        body = {"model": form[1].decode(errors="replace")} if (form := MODEL_IN_FORM.search(raw)) else {}
        render = False
    job = Job(body["model"] if isinstance(body.get("model"), str) else None, len(raw) // BYTES_PER_TOKEN)
    if not render:
        return job
    skip_reading = body.get("skip_reading_prefix_cache")
    if not isinstance(skip_reading, bool | None):
        raise Refusal(400, "skip_reading_prefix_cache must be true or false.")
    job.skip_reading = bool(skip_reading)
    job.answer_limit = next((max(body[name], 0) for name in ANSWER_LIMITS if type(body.get(name)) is int), 0)
    cards = [pod.card for pod in fleet.pods_of(job.model)]
    for recipe in {card.recipe for card in cards}:
        schemes = {card.layout.scheme for card in cards if card.layout and card.recipe == recipe}
        try:
            job.renderings[recipe] = await fleet.renderer.render(recipe, path, raw, body, schemes)
        except Exception as error:
            log.warning("Routing a request by load after %s in rendering", type(error).__name__)
        job.prompt_tokens = sum(prompt.tokens for prompt in job.prompts(recipe)) or job.prompt_tokens
    return job
