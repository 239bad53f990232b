"""What a router tells a pod with each request."""

from msgspec import Struct, field, json

from cluster.config.classes import RequestClass
from cluster.protocol.images import ImageQuestion

# Hints reach the scheduler among a request's trace headers, which every release carries and no client can add to.
NO_RESTORE = "warmpod-no-restore"
SCHEDULER_HINTS = "warmpod-scheduler-hints"


class MissBounds(Struct, omit_defaults=True):
    """Positions in one prompt, in tokens."""

    prompt_tokens: int
    local: int = 0  # expected from the chosen pod's device
    restored: int = 0  # and with its restore
    elsewhere: int = 0  # the best hit in the fleet
    once: int = 0  # the hit, had nothing been evicted
    attention: int = 0  # and had there been a checkpoint everywhere
    seen: int = 0  # as far as an earlier prompt went the same way
    habit: str | None = None
    habit_end: int = 0  # the prompt's last message begins here, and is new whatever the habit


class PinHint(Struct):
    name: str
    max_share: float  # of the device's blocks, for all pins together
    version: str = ""  # the digest of its adapter


class SchedulerHints(Struct):
    """The part of the hints that the scheduler applies. Positions are in tokens."""

    hit_tokens: int = 0
    placing: bool = False
    short_first: bool = False
    checkpoints: list[int] = field(default_factory=list)  # to make, or to keep fresh
    superseded: list[int] = field(default_factory=list)  # to evict first
    reused_tokens: int | None = None  # a batch job will not use the rest again, so that is evicted first too
    tenant: str | None = None
    cold: bool = False  # it gives way to the sessions that are cached
    # Addresses of other pods (`PoolInfo.peer_address`).
    sources: list[str] = field(default_factory=list)  # to restore from, the most useful first
    holders: list[str] = field(default_factory=list)  # to tell that their copies are spare, once this pod has its own
    hot_tokens: int = 0  # many prompts begin this way, so up to here no copy is spare
    # For the two legs of a split request.
    for_decode_pod: bool = False  # report the prompt's pages as they are saved
    max_cached_tokens: int | None = None  # what was cached before the prefill pod began
    pin: PinHint | None = None  # keep the prompt's blocks
    request_class: RequestClass = "standard"


class Hints(Struct):
    router: str
    ticket: str
    skip_reading: bool = False
    predicted_tokens: int = 0
    exact: bool = False  # the prediction is meant to equal the hit, and is scored
    compute_tokens: int = 0
    context_tokens: int = 0  # of its prompts, in all
    answer_tokens: int = 0
    restore: bool = True  # false when computing is quicker
    restore_s: float = 0  # as the router expects it
    reason: str = ""
    routing_s: float = 0
    miss_bounds: list[MissBounds] = field(default_factory=list)
    scheduler_hints: SchedulerHints = field(default_factory=SchedulerHints)
    # Token ids of four bytes each come before the client's body: those of the prompt, and those answered so far.
    prompt_tokens: int = 0
    text_digest: str = ""  # of the text that the prompt's ids stand for
    answered_tokens: int = 0
    weight: int = 1  # what it costs, in plain requests
    images: list[ImageQuestion] = field(default_factory=list)
    decode_url: str = ""  # this pod only computes the prompt, and that one will answer
    prefilled: bool = False  # another pod has computed the prompt
    billed: bool = True  # it is a client's, and counts in the figures
    background: bool = False  # it goes on after its answer
    hold_rest: bool = False  # a proxy will collect the stream after its first events (stream_handoff.py)
    kept_alive: bool = False  # the router sends the keep-alive comments until the first event


def decode_hints(header: str) -> Hints:
    return json.decode(header, type=Hints)
