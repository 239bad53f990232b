"""The connector's scheduler side as a whole, and what it tells the pod."""

import secrets
from collections import Counter
from itertools import count
from typing import Any

from cluster.engine.core.inspect import Unpredictable
from cluster.engine.core.pool.identity import UnknownWeights, space_of
from cluster.engine.core.pool.lookup import Lookup
from cluster.engine.core.pool.restorer import Restorer
from cluster.engine.core.pool.saver import Saver
from cluster.engine.core.pool.work import Outcome, Work
from cluster.engine.core.speed import RecentSpeed
from cluster.engine.messages import PoolSettings, Report
from cluster.index.schema import Pool, StoreNews
from cluster.prefix.layout import Layout, partial_hits_by_default, whole_blocks_only
from cluster.store.backends import open_backend


class Tiers:
    def __init__(self, settings: PoolSettings, vllm_config: Any, manager: Any, layout: Layout) -> None:
        groups = manager.kv_cache_config.kv_cache_groups
        restorable = sum(len(group.engine_groups) for group in layout.groups if group.kind != "draft_window")
        if restorable < len(groups) or layout.replay_tokens:
            raise Unpredictable("some of its cache groups cannot be restored from a copy")
        self.problems: list[str] = []
        store, space = settings.store, secrets.token_hex(16)
        if store:
            try:
                space = space_of(vllm_config, groups, layout, settings)
            except (UnknownWeights, OSError) as reason:
                store = None
                self.problems.append(f"does not use the shared store, since its weights cannot be identified: {reason}")
        partial_hits = partial_hits_by_default(layout) if settings.partial_hits is None else settings.partial_hits
        self.card = Pool(space if store else None, partial_hits, settings.host_bytes)
        layout = layout if partial_hits else whole_blocks_only(layout)
        ranks = vllm_config.parallel_config.world_size
        self._faults: Counter[str] = Counter()
        self.saver = Saver(layout, space, manager, settings.host_bytes, ranks, has_store=bool(store))
        backend = open_backend(store) if store else None
        self.restorer = Restorer(Lookup(layout, space, self.saver.host, backend, ranks), self._faults)
        self.requests: dict[str, Any] = {}
        self._numbers = count()
        self._news = StoreNews()
        self._host_speed, self._store_speed = RecentSpeed(), RecentSpeed()

    def build_work(self, step: Any) -> Work:
        work = Work(next(self._numbers), loads=self.restorer.take_loads())
        self.saver.send(work)
        for new in step.scheduled_new_reqs:
            self.saver.note_hit(self.requests[new.req_id], new.num_computed_tokens)
        states = step.kv_connector_block_state.boundary_state_offloads
        for request_id in step.num_scheduled_tokens.keys() | states.keys():
            if request := self.requests.get(request_id):
                computed_tokens = request.num_computed_tokens + step.num_scheduled_tokens.get(request_id, 0)
                self.saver.note_step(request, computed_tokens, states.get(request_id, []))
        return work

    def receive(self, outcome: Outcome | None, failed_requests: set[str]) -> None:
        for request_id in failed_requests & self.requests.keys():
            self.restorer.fail(request_id)
        if outcome:
            self.saver.receive(outcome)
            self._faults.update(outcome.faults)
            self._news.lost += outcome.lost
            self._news.used += outcome.used
            for restore in outcome.restores:
                (self._store_speed if restore.from_store else self._host_speed).add(restore.tokens_per_s)

    def end(self, request: Any) -> None:
        self.requests.pop(request.request_id, None)
        self.restorer.forget(request.request_id)
        self.saver.note_end(request)

    def has_news(self, was_storing: bool) -> bool:
        news = self.saver.events or self._news.used or self._news.lost or any(self._faults.values())
        return bool(news) or self.saver.busy != was_storing

    def fill(self, report: Report) -> None:
        report.events += self.saver.events
        report.faults |= +self._faults
        self._news.spent = self.saver.spent if self.card.space else []
        report.store_news, self._news, self.saver.events, self.saver.spent = self._news, StoreNews(), [], []
        self._faults.clear()
        report.load.storing, report.load.host_bytes = self.saver.busy, self.saver.used_bytes
        report.load.host_tokens_per_s, report.load.store_tokens_per_s = (
            self._host_speed.read(),
            self._store_speed.read(),
        )
