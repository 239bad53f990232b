"""A pod's records: the requests that it is serving, and what its engine reports, kept ready for the publisher."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from cluster.index.counters import ROUTING_BOUNDS, TTFT_BOUNDS, Counters, one_in_bucket
from cluster.index.publisher import Publisher
from cluster.pod.contents import Contents
from cluster.protocol.hints import Hints, MissBounds
from cluster.protocol.images import HeldImage
from cluster.protocol.pod_info import RouterLoad
from cluster.protocol.reports import EndedPrefill, LegProgress, Report, StoreNews
from cluster.routing.cost import USUAL_PREFILL_TOKENS_PER_S
from cluster.routing.reasons import habit_tokens, split_computed


@dataclass(eq=False)
class TrackedRequest:
    """One HTTP request. It may hold several prompts."""

    hints: Hints
    request_id: str = ""
    route: str = ""
    announced: bool = False
    scored: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # the engine's id of each one's first sequence
    waiting: set[str] = field(default_factory=set)  # the engine's ids of the prompts not yet prefilled
    opened_at: float = field(default_factory=time.monotonic)
    # These three are over its prompts so far.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    counted: Counters = field(default_factory=Counters)
    is_counted_by_prefill_pod: bool = False
    prompt: list[int] = field(default_factory=list)  # the ids that the router handed over
    answered: list[int] = field(default_factory=list)  # by a pod that then failed
    images: dict[str, HeldImage] = field(default_factory=dict)  # what the router did not know, by source
    sequences: dict[str, Any] = field(default_factory=dict)  # vLLM's states of them, by the engine's id
    adapter: str | None = None
    took_ids: bool = False
    restore_failed: bool = False
    closed: bool = False
    unclaimed: bool = False  # its summary is for any router
    on_progress: Callable[[LegProgress], None] | None = None  # set if its prompt is computed for a decode pod

    def forget_counts(self) -> None:
        """Whatever a background response does next is summarized apart."""
        self.prompt_tokens = self.cached_tokens = 0
        self.counted = Counters()
        self.sequences = {}


class RequestTracker:
    def __init__(self, publisher: Publisher) -> None:
        self.publisher = publisher
        self._contents = Contents(publisher.holdings) if publisher.holdings else None
        self._prefilling: dict[str, tuple[TrackedRequest, bool]] = {}  # with whether the prompt reads the cache
        self._legs: dict[str, Callable[[LegProgress], None]] = {}  # by the engine's id
        self._unpriced_tokens = 0
        self._progress_at = time.monotonic()
        self.has_hook = False  # until its first report

    def open(self, hints: Hints, request_id: str = "", route: str = "") -> TrackedRequest:
        share = self.publisher.shares.setdefault(hints.router, RouterLoad())
        share.count_request(hints, 1)
        share.count_prefill(hints, 1)
        self.publisher.wake()
        return TrackedRequest(hints, request_id, route, unclaimed=hints.background)

    def submit(self, tracked: TrackedRequest, prompt_id: str, request_id: str, reads_cache: bool) -> None:
        """With `n` above 1, the engine gets a prompt once for each choice. It counts once, as it does in `usage`."""
        self._report_images(tracked)
        if prompt_id not in tracked.prompts:
            if not (self._prefilling or self.publisher.engine.requests):
                self._progress_at = time.monotonic()
            tracked.prompts[prompt_id] = request_id
            tracked.waiting.add(request_id)
            self._prefilling[request_id] = tracked, reads_cache
            if tracked.on_progress:
                self._legs[request_id] = tracked.on_progress

    def close(self, tracked: TrackedRequest) -> None:
        """It is no longer its router's load. Reports of its prompts count until `end`."""
        self._report_images(tracked)  # vLLM may have refused the prompt for their length
        tracked.closed = True
        tracked.prompt = []
        tracked.answered = []
        if tracked.on_progress:
            self._legs = {name: follow for name, follow in self._legs.items() if follow is not tracked.on_progress}
        self._announce(tracked)
        share = self.publisher.shares[tracked.hints.router]
        share.count_request(tracked.hints, -1)
        if not share.requests:
            del self.publisher.shares[tracked.hints.router]
        self.publisher.wake()

    def end(self, tracked: TrackedRequest) -> None:
        """Adds its counts to the pod's own row. The prompts that were not computed count nowhere."""
        while tracked.waiting:
            del self._prefilling[tracked.waiting.pop()]
        if not tracked.prompt_tokens:
            return
        self._score(tracked)
        if tracked.hints.billed:
            self.publisher.served += tracked.counted
            self.publisher.wake()

    def apply(self, report: Report) -> None:
        self.publisher.engine = report.load
        self._progress_at = time.monotonic()
        self.has_hook = True
        if self._contents:
            for event in report.events:
                self._contents.apply(event)
        for request_id in self._prefilling.keys() & report.failed_restores:
            tracked, _ = self._prefilling[request_id]
            tracked.restore_failed = True
        for prefill in report.prefills:
            if prefill.request_id in self._prefilling:
                self.count(prefill)
        for progress in report.legs:
            if follow := self._legs.get(progress.request_id):
                follow(progress)
        if report.counts:
            self.publisher.counters += convert(report.counts, Counters)
        if report.store_news != StoreNews():
            self.publisher.store_news.append(report.store_news)
        if report.pins is not None:
            self.publisher.info = replace(self.publisher.info, pins=report.pins)
        info = self.publisher.info
        if problems := [problem for problem in report.problems if problem not in info.problems]:
            self.publisher.info = replace(info, problems=(*info.problems, *problems))
        self.publisher.wake()

    def gauges(self) -> dict[str, float]:
        engine = self.publisher.engine
        shares = self.publisher.shares.values()
        queued_tokens = max(sum(share.queued_tokens for share in shares) - engine.prefilled_tokens, 0)
        busy = self._prefilling or engine.requests
        return {
            "queued_s": queued_tokens / (engine.prefill_tokens_per_s or USUAL_PREFILL_TOKENS_PER_S),
            "fullness": max(engine.requests / self.publisher.info.slots, engine.held_share),
            "stalled_s": time.monotonic() - self._progress_at if self.has_hook and busy else 0,
        }

    def count(self, prefill: EndedPrefill) -> None:
        tracked, reads_cache = self._prefilling.pop(prefill.request_id)
        hints = tracked.hints
        own = _as_client_sees_it(prefill, tracked.hints)
        hit_tokens = own.local_tokens + own.external_tokens
        hit_before_split = hints.scheduler_hints.max_cached_tokens
        tracked.prompt_tokens += own.prompt_tokens
        tracked.cached_tokens += hit_tokens
        if hints.prefilled:
            tail_tokens = prefill.prompt_tokens - prefill.local_tokens - prefill.external_tokens
            tracked.counted += Counters(split_requests=1, split_tail_tokens=tail_tokens)
        elif hit_before_split is not None:
            tracked.counted.failed_splits += 1
        # If the restore fell short of the prefill pod's hit, that hit was of no use.
        tracked.is_counted_by_prefill_pod = hints.prefilled and hit_tokens == hit_before_split
        if not tracked.is_counted_by_prefill_pod:
            tracked.counted += self._prompt_counters(own, tracked, reads_cache)
        tracked.waiting.remove(prefill.request_id)
        if not tracked.waiting:
            self._score(tracked)

    def _prompt_counters(self, prefill: EndedPrefill, tracked: TrackedRequest, reads_cache: bool) -> Counters:
        info = self.publisher.info
        hit_tokens = prefill.local_tokens + prefill.external_tokens
        bounds = _take_bounds(tracked.hints.miss_bounds, prefill.prompt_tokens)
        computed = split_computed(bounds, info.layout, hit_tokens, reads_cache, tracked.restore_failed)
        counted = Counters(computed=computed, saved_s=self._saved_s(hit_tokens))
        if bounds.habit:
            counted.habits = {bounds.habit: habit_tokens(bounds, computed)}
        if reads_cache:
            counted.hbm_hit_tokens = prefill.local_tokens
            counted.hbm_query_tokens = prefill.prompt_tokens
        if reads_cache and info.pool:
            counted.external_hit_tokens = prefill.external_tokens
            counted.external_query_tokens = prefill.prompt_tokens - prefill.local_tokens
        return counted

    def _saved_s(self, hit_tokens: int) -> float:
        """Hits that come before the engine's speed is known are priced with the first that comes after."""
        self._unpriced_tokens += hit_tokens
        if not (speed := self.publisher.engine.prefill_tokens_per_s):
            return 0
        tokens = self._unpriced_tokens
        self._unpriced_tokens = 0
        return tokens / speed

    def _score(self, tracked: TrackedRequest) -> None:
        """Counts the request itself, once. Of a split request, the decode pod does."""
        if tracked.scored:
            return
        tracked.scored = True
        self._announce(tracked)
        hints = tracked.hints
        hit_tokens = tracked.cached_tokens
        if hints.decode_url:
            return
        ttft_s = hints.routing_s + time.monotonic() - tracked.opened_at
        error_tokens = abs(hints.predicted_tokens - hit_tokens) if hints.exact else 0
        tracked.counted += Counters(
            requests=1,
            tokenized_once=int(tracked.took_ids),
            ttft_s=ttft_s,
            ttft_buckets=one_in_bucket(TTFT_BOUNDS, ttft_s),
            routing_s=hints.routing_s,
            routing_buckets=one_in_bucket(ROUTING_BOUNDS, hints.routing_s),
            predictions=int(hints.exact),
            exact_predictions=int(hints.exact and not error_tokens),
            prediction_error_tokens=error_tokens,
        )

    def _report_images(self, tracked: TrackedRequest) -> None:
        if tracked.images:
            images = tracked.images
            tracked.images = {}
            self.publisher.add_images(images)

    def _announce(self, tracked: TrackedRequest) -> None:
        if not tracked.announced:
            tracked.announced = True
            self.publisher.shares[tracked.hints.router].count_prefill(tracked.hints, -1)
            self.publisher.announced.append(tracked.hints.ticket)


def _as_client_sees_it(prefill: EndedPrefill, hints: Hints) -> EndedPrefill:
    """A resumed answer's tokens are no prompt, and what a prefill pod computed for this very request is no hit."""
    prompt_tokens = max_tokens = prefill.prompt_tokens - hints.answered_tokens
    if hints.scheduler_hints.max_cached_tokens is not None:
        max_tokens = min(max_tokens, hints.scheduler_hints.max_cached_tokens)
    local_tokens = min(prefill.local_tokens, max_tokens)
    external_tokens = min(prefill.external_tokens, max_tokens - local_tokens)
    return EndedPrefill(prefill.request_id, prompt_tokens, local_tokens, external_tokens)


def _take_bounds(miss_bounds: list[MissBounds], prompt_tokens: int) -> MissBounds:
    """Prompts end in any order, so they are told apart by length. The router may have guessed an image's."""
    for place, bounds in enumerate(miss_bounds):
        if bounds.prompt_tokens == prompt_tokens or len(miss_bounds) == 1:
            return replace(miss_bounds.pop(place), prompt_tokens=prompt_tokens)
    return MissBounds(prompt_tokens)
