"""A model of one engine's scheduler on a virtual clock. It takes a stretch of decode steps in one go."""

from heapq import heappop, heappush
from itertools import count
from math import ceil, inf

from cluster.prefix.layout import floor_to
from cluster.routing.cost import work_tokens
from cluster.routing.order import Order
from cluster.routing.placement import own_checkpoints
from cluster.sim.model.device_cache import Cache, Endless, Run
from cluster.sim.model.token_gaps import TokenGaps
from cluster.sim.setup import Setup

# A preempted answer starts again here, so two requests could go on restoring into the pages that the other needs.
MAX_STARVED = 3  # after that, a request computes what it lacks


class Engine:
    def __init__(
        self, setup: Setup, cache: Cache | Endless, gaps: TokenGaps, ended: list[Run], warm_first: bool
    ) -> None:
        self._gaps = gaps
        self._ended = ended
        self.cache = cache
        self.order = Order[Run](cache.layout, warm_first)
        self.running: dict[Run, None] = {}  # from the first admitted
        self.announced: list[str] = []  # the tickets of prefills that have ended, for the router to take
        self._setup = setup
        self.now_s = 0.0
        self.decode_step_s = setup.step_s  # of the last step that computed no prompt
        self._steps = 0
        self._restores: dict[Run, float] = {}  # with the time at which each ends
        # The scheduler knows of the restores that had ended by then. It plans a step while the one before runs.
        self._reported_s = 0.0
        # Each decoding request, at the next step in which it takes or frees a page, with its length after that step.
        self._decoding: list[tuple[int, int, Run, int]] = []
        self._decoders: set[Run] = set()
        self._ending: list[Run] = []
        self._prefilled: list[Run] = []
        self._in_vain = False
        self._turned_cold = False  # a prefill did in this step, so the next has another order
        self._numbers = count()
        self._uncached_tokens = 0
        self._decoded_tokens = 0  # the contexts of the decoding requests, halfway through their answers
        self._step_work_tokens = 0.0

    @property
    def requests(self) -> int:
        return len(self.order.prefills) + len(self._decoders)

    @property
    def queued_tokens(self) -> int:
        begun = (run.prefill for run in (*self.running.keys() - self._decoders, *self._restores))
        return self._uncached_tokens - sum(prefill.start_tokens - prefill.hit_tokens for prefill in begun)

    @property
    def context_tokens(self) -> int:
        return self._decoded_tokens + sum(prefill.tokens for prefill in self.order.prefills.values())

    @property
    def cold_tokens(self) -> int:
        return sum(each.tokens - each.start_tokens for each in self.order.prefills.values() if each.cold)

    @property
    def queued_restores_s(self) -> float:
        return sum(run.expected_restore_s for run in self.order.prefills)

    @property
    def free_tokens(self) -> int:
        return self.cache.free_tokens - self.order.wanted_tokens

    def add(self, run: Run) -> None:
        self.now_s = max(self.now_s, run.prefill.arrived_s)
        self.cache.reorder(run, run.prefill.checkpoints, last=True)
        self.order.add(run, run.prefill)
        self._uncached_tokens += run.prefill.tokens - run.prefill.hit_tokens

    def run_until(self, time_s: float) -> None:
        """Starts every step that begins before then. One that ends later takes effect in the next call."""
        while self.advance(time_s):
            pass

    def advance(self, time_s: float) -> bool:
        """Ends the last step and starts the next, as far as they come before then. Says whether it started one."""
        if self.now_s > time_s:
            return False
        self._end_step()
        if self.now_s == time_s or not self.requests:
            return False
        self._step(time_s)
        return True

    def _step(self, until_s: float) -> None:
        setup = self._setup
        self._decode()
        decoders = len(self._decoders)
        self._step_work_tokens = 0
        tokens, requests, rested = self._prefill(setup.step_tokens - decoders) if self.order.prefills else (0, 0, False)
        self.cache.end_step()
        step_s = setup.step_s + setup.request_step_s * (decoders + requests)
        step_s += self._step_work_tokens / setup.prefill_tokens_per_s + self._decoded_tokens / setup.device_tokens_per_s
        if decoders and not tokens:
            self.decode_step_s = step_s
        steps = 1
        if not (tokens or rested or self._ending):  # nothing changes until a page is needed, or something arrives
            until_s = min([until_s, *(end_s for end_s in self._restores.values() if end_s > self._reported_s)])
            if not decoders:
                self.now_s = max(until_s, self.now_s) if self._restores or until_s < inf else self.now_s + step_s
                self._reported_s = self.now_s
                return
            quiet_steps = self._decoding[0][0] - self._steps
            steps = max(ceil(min((until_s - self.now_s) / step_s, quiet_steps)), 1)
        self._gaps.add(step_s, steps * len(self._decoders))
        self._steps += steps
        self.now_s += steps * step_s
        self._reported_s = self.now_s - step_s

    def _decode(self) -> None:
        while self._decoding and self._decoding[0][0] <= self._steps:
            _, _, run, end = heappop(self._decoding)
            if run not in self._decoders or end <= run.done_tokens:
                continue
            run.done_tokens = end - 1
            if self._advance(run, end):
                self._plan_decoding(run, self._steps)

    def _plan_decoding(self, run: Run, step: int) -> None:
        block = self.cache.layout.block_tokens
        done = run.done_tokens
        last = run.prefill.tokens + run.answer_tokens - 1
        if done >= last:
            self._ending.append(run)
            return
        # A block's first token takes pages, its second frees the state before, and its last completes it.
        end = min(done + 1 if done == run.prefill.tokens or done % block < 2 else done - done % block + block, last)
        heappush(self._decoding, (step + end - done, next(self._numbers), run, end))

    def _prefill(self, budget_tokens: int) -> tuple[int, int, bool]:
        for run, end_s in self._restores.items():
            run.prefill.ready = end_s <= self._reported_s
        ordered, turn = self.order.arrange(self._setup.step_tokens, self._setup.prefill_tokens_per_s)
        ready = [run for run in ordered if run.prefill.ready]
        resting = set() if self._in_vain else set(ready) - turn - self._restores.keys()
        tokens = requests = 0
        self._turned_cold = False
        for run in sorted(ready, key=lambda run: (run not in self.running, run not in self._restores)):
            waiting = run not in self.running
            if tokens >= budget_tokens or (waiting and len(self.running) >= self._setup.slots):
                break
            if not waiting and (run in resting or not run.done_tokens):
                continue
            if waiting and run not in self._restores:
                if not self._admit(run, budget_tokens - tokens, run in resting):
                    break
                if run in self._restores:
                    continue
            elif self._restores.pop(run, None):
                self.cache.list(run)
            self.running[run] = None
            start = run.done_tokens
            end = self._chunk_end(run, start, budget_tokens - tokens)
            if end > start and self._advance(run, end):
                run.prefill.done_tokens = end
                self._step_work_tokens += work_tokens(start, end, self._setup.doubling_tokens)
                tokens += end - start
                requests += 1
                if end == run.prefill.tokens:
                    self._prefilled.append(run)
        self._in_vain = bool(resting) and not tokens
        return tokens, requests, self._in_vain or self._turned_cold

    def _chunk_end(self, run: Run, start: int, budget_tokens: int) -> int:
        """A state exists only where a chunk ends, so chunks end at block edges and at each checkpoint."""
        block = self.cache.layout.block_tokens
        tokens = run.prefill.tokens
        if not self._setup.mamba_groups:
            return min(start + budget_tokens, tokens)
        end = tokens if start + budget_tokens >= tokens else floor_to(start + budget_tokens, block)
        stops = [*own_checkpoints(self.cache.layout, tokens), *run.prefill.checkpoints]
        stops += [floor_to(run.junction, block), ceil(start / block) * block]
        return min((stop for stop in stops if start < stop < end), default=max(end, start))

    def _admit(self, run: Run, budget_tokens: int, resting: bool) -> bool:
        local, hit = self.cache.look_up(run)
        if hit == local and (resting or self._chunk_end(run, hit, budget_tokens) == hit):
            return False
        if hit == local and run.hit_tokens is None and self.order.turns_cold(run, hit):
            self._turned_cold = True
            return False
        reserved = sum(max(each.prefill.tokens - each.done_tokens, 0) for each in (*self.running, *self._restores))
        if not self.cache.admit(run, local, hit, reserved * (hit > local)):
            return False
        run.prefill.done_tokens = hit
        if run.hit_tokens is None:
            run.hit_tokens = hit
            run.restored_tokens = hit - local
        if hit > local:
            self._restores[run] = self.cache.restore(run, local, hit, self.now_s)
        return True

    def _advance(self, run: Run, end: int) -> bool:
        """When pages run out, the last request to be admitted gives its own up and starts again."""
        while run in self.running and not self.cache.advance(run, end):
            victim, _ = self.running.popitem()
            self.cache.release(victim)
            victim.prefill.done_tokens = None
            if not self.running:
                victim.starved += 1
            if victim.starved > MAX_STARVED:
                victim.restore = False
            for ended in (self._ending, self._prefilled):
                ended[:] = [each for each in ended if each is not victim]
            if victim in self._decoders:
                self._stop_decoding(victim)
                victim.preempted_s = self.now_s
                self._decoding[:] = sorted(each for each in self._decoding if each[2] is not victim)
                victim.prefill.reads = False  # it follows none
                victim.prefill.cold = False
                self.order.add(victim, victim.prefill)
                self._uncached_tokens += victim.prefill.tokens - victim.prefill.hit_tokens
        return run in self.running

    def _stop_decoding(self, run: Run) -> None:
        self._decoders.remove(run)
        self._decoded_tokens -= run.context_tokens

    def _end_step(self) -> None:
        for run in self._prefilled:
            run.first_token_s = run.first_token_s or self.now_s
            if run.preempted_s is not None:
                self._gaps.add(self.now_s - run.preempted_s, 1)
            self.order.remove(run)
            if run.ticket:
                self.announced.append(run.ticket)
                run.ticket = ""
            self._uncached_tokens -= run.prefill.tokens - run.prefill.hit_tokens
            self.cache.save(run, self.now_s)
            self._decoders.add(run)
            self._decoded_tokens += run.context_tokens
            self._plan_decoding(run, self._steps - 1)
        for run in self._ending:
            self.cache.save_answer(run, self.now_s)
            self.cache.release(run)
            if run.prefill.placing:
                own = own_checkpoints(self.cache.layout, run.prefill.tokens)
                self.cache.reorder(run, [*own, *run.prefill.checkpoints], last=True)
            self.cache.reorder(run, run.superseded, last=False)
            self._stop_decoding(run)
            del self.running[run]
            run.ended_s = self.now_s
            self._ended.append(run)
        self._prefilled = []
        self._ending = []
