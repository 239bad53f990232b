"""What a router tells a pod, and what the scheduler hook tells its pod. Loads no vLLM."""

from typing import Literal

from msgspec import Struct

from cluster.index.schema import EngineLoad
from cluster.prefix.layout import Layout

SECRET_HEADER = "x-warmpod-secret"
HINTS_HEADER = "x-warmpod-hints"
RESET_PATH = "/warmpod/reset"
HOOK_ADDRESS_VARIABLE = "WARMPOD_HOOK_ADDRESS"


class Hints(Struct, array_like=True):
    router: str
    ticket: str
    skip_reading: bool = False
    predicted_tokens: int = 0
    exact: bool = False  # the prediction is meant to equal the hit, and is scored
    compute_tokens: int = 0
    answer_tokens: int = 0


class Hello(Struct, tag=True):
    """The hook's first message."""

    layout: Layout | None
    probes: tuple[int, ...]
    problems: list[str]


class Event(Struct, array_like=True):
    action: Literal["store", "remove", "clear"]
    engine_group: int = 0
    keys: list[int] = []


class Prefill(Struct, array_like=True):
    """A prompt whose prefill has ended."""

    request_id: str
    prompt_tokens: int
    local_tokens: int
    external_tokens: int


class Report(Struct, tag=True):
    events: list[Event]
    prefills: list[Prefill]
    load: EngineLoad
    unreadable_events: int = 0
