"""A pod's books: the requests that it is serving, and what its engine reports, kept ready for the publisher."""

from dataclasses import dataclass, field

from cluster.engine.messages import Hints, Prefill, Report
from cluster.engine.server.contents import Contents
from cluster.index.publisher import Publisher
from cluster.index.schema import Counters, Share
from cluster.routing.cost import USUAL_PREFILL_TOKENS_PER_S


@dataclass
class Visit:
    """One HTTP request. It may hold several prompts."""

    hints: Hints
    announced: bool = False
    prompts: set[str] = field(default_factory=set)
    waiting: set[str] = field(default_factory=set)  # the engine's ids of the prompts not yet prefilled
    hit_tokens: int = 0


class Ledger:
    def __init__(self, publisher: Publisher) -> None:
        self.publisher = publisher
        self._contents = Contents(publisher.holdings) if publisher.holdings else None
        self._prefilling: dict[str, tuple[Visit, bool]] = {}  # with whether the prompt reads the cache

    def open(self, hints: Hints) -> Visit:
        share = self.publisher.shares.setdefault(hints.router, Share())
        share.requests += 1
        share.queued_tokens += hints.compute_tokens
        share.answer_tokens += hints.answer_tokens
        self.publisher.wake()
        return Visit(hints)

    def submit(self, visit: Visit, prompt_id: str, request_id: str, reads_cache: bool) -> None:
        """With `n` above 1, the engine gets a prompt once for each choice. It counts once, as it does in `usage`."""
        if prompt_id not in visit.prompts:
            visit.prompts.add(prompt_id)
            visit.waiting.add(request_id)
            self._prefilling[request_id] = visit, reads_cache

    def close(self, visit: Visit) -> None:
        for request_id in visit.waiting:
            del self._prefilling[request_id]
        self._announce(visit)
        share = self.publisher.shares[visit.hints.router]
        share.requests -= 1
        share.answer_tokens -= visit.hints.answer_tokens
        if not share.requests:
            del self.publisher.shares[visit.hints.router]
        self.publisher.wake()

    def apply(self, report: Report) -> None:
        if self._contents:
            for event in report.events:
                self._contents.apply(event)
        for prefill in report.prefills:
            if prefill.request_id in self._prefilling:
                self._count(prefill, *self._prefilling.pop(prefill.request_id))
        if report.faults:
            self.publisher.counters += Counters(**report.faults)
        if report.store_news.used or report.store_news.lost:
            self.publisher.store_news.append(report.store_news)
        self.publisher.engine = report.load
        self.publisher.wake()

    def demand(self) -> dict[str, float]:
        """For the autoscaler."""
        engine, shares = self.publisher.engine, self.publisher.shares.values()
        queued_tokens = max(sum(share.queued_tokens for share in shares) - engine.prefilled_tokens, 0)
        return {
            "queued_s": queued_tokens / (engine.prefill_tokens_per_s or USUAL_PREFILL_TOKENS_PER_S),
            "fullness": max(engine.requests / self.publisher.card.slots, engine.held_share),
        }

    def _count(self, prefill: Prefill, visit: Visit, reads_cache: bool) -> None:
        counters = self.publisher.counters
        if reads_cache:
            counters.hbm_hit_tokens += prefill.local_tokens
            counters.hbm_query_tokens += prefill.prompt_tokens
        if reads_cache and self.publisher.card.pool:
            counters.external_hit_tokens += prefill.external_tokens
            counters.external_query_tokens += prefill.prompt_tokens - prefill.local_tokens
        visit.hit_tokens += prefill.local_tokens + prefill.external_tokens
        visit.waiting.remove(prefill.request_id)
        if visit.waiting or visit.announced:
            return
        self._announce(visit)
        if visit.hints.exact:
            error_tokens = abs(visit.hints.predicted_tokens - visit.hit_tokens)
            counters.predictions += 1
            counters.exact_predictions += not error_tokens
            counters.prediction_error_tokens += error_tokens

    def _announce(self, visit: Visit) -> None:
        if not visit.announced:
            visit.announced = True
            self.publisher.shares[visit.hints.router].queued_tokens -= visit.hints.compute_tokens
            self.publisher.announced.append(visit.hints.ticket)
