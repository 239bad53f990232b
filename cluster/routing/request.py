"""A request as the router has read and tokenized it."""

import time
from dataclasses import dataclass, field
from typing import Any

from cluster.config.classes import RequestClass
from cluster.prefix.layout import Scheme
from cluster.protocol.hints import Hints, PinHint
from cluster.protocol.images import ImageQuestion
from cluster.protocol.pod_info import PodInfo, RenderSettings
from cluster.protocol.summary import Summary
from cluster.protocol.tenancy import cache_tenant
from cluster.routing.placement import Anchor
from cluster.routing.reasons import CHANGING_SYSTEM, MERGED_REMINDERS
from cluster.routing.seen import Phrase, SeenPrompts


@dataclass
class HashedPrompt:
    tokens: int
    keys: dict[Scheme, list[int]]  # for each way in which the fleet's engines hash
    reads_cache: bool
    marks: list[int]  # the router's own finer hashes, for `SeenPrompts`


@dataclass
class TokenIds:
    """A prompt's ids, for a pod whose tokenizer has this fingerprint."""

    tokenizer: str
    text_digest: str
    ids: bytes


@dataclass
class Rendering:
    """What one tokenizer and template make of a request."""

    prompts: list[HashedPrompt]  # empty when the request could not be rendered
    media_hash: int | None = None  # set for a chat with media that no pod will report, such as a video
    token_ids: TokenIds | None = None
    system: tuple[Phrase, ...] = ()  # of a chat's system prompt
    merges_reminders: bool = False
    last_share: float = 1  # of a chat's text, in its last message
    anchors: list[Anchor] = field(default_factory=list)
    has_all_forks: bool = False  # no later prompt is expected to share more than its anchors
    images: list[ImageQuestion] = field(default_factory=list)
    whole: bool = True  # or else the keys stop at media that is not known, and the prompt's length is a guess

    @property
    def is_exact(self) -> bool:
        return bool(self.prompts) and self.whole

    def habit(self, seen: SeenPrompts) -> tuple[str | None, int]:
        """The habit that this chat shows, if any, and the position up to which that hides known text."""
        habit = None
        if seen.changed_its_start(self.system):
            habit = CHANGING_SYSTEM
        elif self.merges_reminders:
            habit = MERGED_REMINDERS
        return habit, round(self.prompts[0].tokens * (1 - self.last_share))

    def has_keys_for(self, pod: PodInfo) -> bool:
        """Prompts are hashed only in the schemes of the pods that were taking requests at the time."""
        return pod.layout is None or all(pod.layout.scheme in prompt.keys for prompt in self.prompts)


@dataclass
class Prefilled:
    """What came of sending a request to a prefill pod."""

    pod: PodInfo
    hints: Hints  # what that pod was told
    saved: bool  # it holds the whole prompt
    cached_tokens: int  # before the request came
    took_s: float = 0
    summary: Summary | None = None  # if it is saved


@dataclass
class Attempt:
    """The last sending of a request to a pod that was to answer it."""

    pod: PodInfo
    hints: Hints
    summary: Summary | None = None


@dataclass
class RoutedRequest:
    path: str = ""
    raw: bytes = b""
    body: dict[str, Any] | None = None
    model: str | None = None
    prompt_tokens: int = 0
    tenant: str | None = None
    pinned: str | None = None  # the pod that it must go to
    stored_id: str | None = None  # of a response that it asks for, or goes on from; that pins it
    renderings: dict[RenderSettings, Rendering] = field(default_factory=dict)  # one, but for the time of a rollout
    answer_limit: int = 0
    weight: int = 1  # what it costs a pod, in plain requests
    skip_reading: bool = False  # as the client asks; the engine adds its own reasons
    generates: bool = False  # the engine gets its prompt once, and goes on from there
    prefilled: Prefilled | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    purged_at_ms: int = 0  # its tenant's cache
    billed: bool = True  # it is a client's, and not an operator's warming
    pin: PinHint | None = None
    attempt: Attempt | None = None
    carried: bool = False  # the proxy has been told to collect the rest of its stream from the pod
    keep_alive_s: float = 0  # the longest that its stream may be silent, if the pods set a limit
    broken_by: str | None = None  # why its answer ended in the middle
    body_bytes: int = 0  # also after `drop_body`
    request_class: RequestClass = "standard"
    priority: int = 0  # for vLLM's priority scheduling
    user: str | None = None  # as the body names them
    sendings: int = 0  # to pods that were to answer it
    waited_s: float = 0  # from its arrival until it was first sent to any pod
    trace_lines: list[dict[str, Any]] = field(default_factory=list)  # for the recorder, once its answer has ended
    shared_bytes: list[int] = field(default_factory=list)  # a job's later bodies begin with so much of this one
    # Against its tenant's tokens a minute:
    reserved_tokens: int | None = None  # until it is planned
    booked_tokens: dict[int, float] = field(default_factory=dict)  # by the second at which they stop counting

    def drop_body(self) -> None:
        """Frees all that grows with the prompt. The request cannot be sent again afterwards."""
        self.raw = b""
        self.body = None
        self.renderings = {}

    @property
    def cache_tenant(self) -> str | None:
        return cache_tenant(self.tenant, self.purged_at_ms)

    def prompts(self, render_settings: RenderSettings) -> list[HashedPrompt]:
        return self.renderings[render_settings].prompts if render_settings in self.renderings else []

    @property
    def context_tokens(self) -> int:
        """What a pod's context must hold: its longest prompt, and the answer."""
        lengths = (prompt.tokens for rendering in self.renderings.values() for prompt in rendering.prompts)
        return max(lengths, default=self.prompt_tokens) + max(self.answer_limit, 1)

    @property
    def media_hash(self) -> int | None:
        return next((rendering.media_hash for rendering in self.renderings.values()), None)
