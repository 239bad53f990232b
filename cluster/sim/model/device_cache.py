"""A model of one engine's hybrid cache, by the rules of vLLM 0.32's managers and our hook."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from cluster.prefix.hit import Masks, longest_hits
from cluster.prefix.layout import Layout, floor_to
from cluster.routing.expect import shared_units
from cluster.routing.order import Prefill
from cluster.routing.placement import own_checkpoints
from cluster.routing.sources import Copies
from cluster.sim.model.block_pool import BlockPool, Page
from cluster.sim.model.pod_memory import PodMemory
from cluster.sim.setup import ATTENTION, MAMBA, Setup

COMPARED_RUNS = 8
_answer_keys = count(-1, -1)  # for answers that no later prompt holds


@dataclass(eq=False, slots=True)
class Run:
    """A request on an engine."""

    prefill: Prefill
    keys: Sequence[int]  # of the prompt, and of the answer as far as they are known
    answer_tokens: int
    restore: bool = True
    superseded: Sequence[int] = ()
    sources: Sequence[str] = ()
    copies: Copies | None = None
    ticket: str = ""  # until its first prefill has ended
    hit_tokens: int | None = None  # fixed at its first admission
    restored_tokens: int = 0
    expected_restore_s: float = 0
    first_token_s: float | None = None
    ended_s: float | None = None
    preempted_s: float | None = None  # when its answer last stopped for lack of pages
    starved: int = 0  # how often it was preempted while it ran alone, since restores held the pages
    decode_leg: "Run | None" = None  # of a split request, whose prefill leg this is
    done_tokens: int = 0
    junction: int = 0  # where attention reached past the hit
    attention: list[Page] = field(default_factory=list)
    listed_pages: int = 0
    states: dict[int, list[Page]] = field(default_factory=dict)  # by block, a page for each Mamba group
    made: list[int] = field(default_factory=list)  # the positions of the checkpoints that it has left
    copy: str = ""  # its last page is a `hit` inside a block, or holds a state that it `made`, and must be copied

    @property
    def context_tokens(self) -> int:
        return self.prefill.tokens + self.answer_tokens // 2


class Cache:
    def __init__(
        self, layout: Layout, pages: BlockPool, held: Sequence[Masks], pool: PodMemory | None, bit: int
    ) -> None:
        self.layout = layout
        self.pages = pages
        self._held = held
        self._pool = pool
        self._bit = bit
        self._block = layout.block_tokens
        self._unit = layout.match_tokens
        [self._attention] = layout.groups[ATTENTION].engine_groups
        self._mamba = tuple(member for group in layout.groups[MAMBA:] for member in group.engine_groups)
        self._attention_alone = Layout(layout.scheme, layout.groups[:1], self._block, self._unit)
        self._copied: list[Page] = []

    @property
    def free_tokens(self) -> int:
        return len(self.pages.free) * self._block

    @property
    def full(self) -> bool:
        return self.pages.evicting

    def look_up(self, run: Run) -> tuple[int, int]:
        """The local hit, and the hit with a restore."""
        local, run.junction = self._reach(run, self._held, 0)
        hit = local
        if self._pool and run.restore:
            hit, attention = self._reach(run, self._pool.held(run.sources), floor_to(local, self._block))
            run.junction = max(run.junction, attention)
        run.junction *= run.junction > max(local, hit)
        return (floor_to(local, self._block), hit) if hit > local else (local, local)

    def admit(self, run: Run, local: int, hit: int, reserved_tokens: int) -> bool:
        """Takes the pages of a hit, and new ones for its restore, if the whole prompt will fit."""
        block = self._block
        find = self.pages.find
        ends = [*range(block, local + 1, block)]
        if local % block:
            places = range(min(floor_to(local, block) + block, len(run.keys) * self._unit), local - 1, -self._unit)
            ends.append(
                next(at for at in places if at < run.prefill.tokens and find(self._attention, self._key(run, at)))
            )
        attention = [page for at in ends if (page := find(self._attention, self._key(run, at)))]
        states = [page for group in self._mamba if local == hit > 0 and (page := find(group, self._key(run, local)))]
        new_pages = -(-run.prefill.tokens // block) - len(attention) + len(self._mamba)
        new_pages += bool(local % block) * (1 + len(self._mamba)) + reserved_tokens // block
        if new_pages + sum(not page.users for page in attention + states) > len(self.pages.free):
            return False
        self.pages.use(states + attention)
        if hit > local:
            states = [self.pages.take(group) for group in self._mamba]
            attention += [self.pages.take(self._attention) for _ in range(-(-hit // block) - len(attention))]
        run.attention = attention
        run.states = {(hit - 1) // block: states} if hit else {}
        run.done_tokens = hit
        run.listed_pages = local // block
        run.copy = "hit" if local % block else ""
        return True

    def restore(self, run: Run, start: int, hit: int, now_s: float) -> float:
        """Returns the time at which it ends."""
        assert self._pool
        block = self._block
        attention = self._pool.held(run.sources)[ATTENTION]
        keys = [self._key(run, at) for at in range(start + block, hit + 1, block)]
        if hit % block:  # the last page may be that of any prompt that runs as far into the block
            inside = run.keys[hit // self._unit - 1 : (floor_to(hit, block) + block) // self._unit]
            keys.append(next(key for key in reversed(inside) if attention.get(key, 0) & self._bit))
        entries = [(ATTENTION, key) for key in keys]
        if self._mamba:
            entries.append((MAMBA, self._key(run, hit)))
        return self._pool.restore(entries, run.sources, now_s)

    def advance(self, run: Run, end: int) -> bool:
        """Takes the pages for the tokens up to `end`, if there are enough, and lists what they complete."""
        pages = self.pages
        block = self._block
        start = run.done_tokens
        last = (end - 1) // self._block
        behind = [run.states.pop(place) for place in sorted(run.states, reverse=True) if place < (start - 1) // block]
        for of_group in zip(*behind, strict=True):
            pages.release(of_group)
        new_attention = last + 1 - len(run.attention)
        needed = len(self._mamba) * ((last not in run.states) + bool(run.copy)) + new_attention + (run.copy == "hit")
        if needed > len(pages.free):
            return False
        new_states = []
        for member, group in enumerate(self._mamba):
            if run.copy:
                self._copy(run.states[(start - 1) // block], member, run.copy)
            new_states += [] if last in run.states else [pages.take(group)]
        if run.copy == "hit":
            self._copy(run.attention, -1, run.copy)
        run.states.setdefault(last, new_states)
        run.attention += [pages.take(self._attention) for _ in range(new_attention)]
        run.done_tokens = end
        run.copy = ""
        self.list(run)
        return True

    def end_step(self) -> None:
        self.pages.release(self._copied)
        self._copied.clear()

    def list(self, run: Run) -> None:
        """Makes what the run has computed or restored so far findable."""
        pages = self.pages
        block = self._block
        end = run.done_tokens
        tokens = run.prefill.tokens
        for place in range(run.listed_pages, end // block):
            pages.unlist(run.attention[place])
            pages.list(run.attention[place], self._key(run, (place + 1) * block))
        run.listed_pages = end // block
        if end > tokens and end % block == 0:
            self._list_answer(run)
        edge, tail = own_checkpoints(self.layout, tokens)
        for at in (tail, *reversed(run.prefill.checkpoints)):
            if at % block and at <= end:
                pages.list(run.attention[at // block], self._key(run, at))
        if end and end in (edge, tail, floor_to(run.junction, block), *run.prefill.checkpoints):
            for page in run.states[(end - 1) // block]:
                pages.list(page, self._key(run, end))
            run.made.append(end)
            run.copy = "made" if end % block else ""

    def _list_answer(self, run: Run) -> None:
        """The checkpoint at the edge before leaves first, if it is the answer's too."""
        end = run.done_tokens
        key = self._key(run, end)
        for page in run.states[(end - 1) // self._block]:
            self.pages.list(page, key)
        if end - self._block > run.prefill.tokens:
            self.reorder(run, [end - self._block], last=False)

    def save_answer(self, run: Run, now_s: float) -> None:
        edge = floor_to(run.done_tokens, self._block)
        if self._pool and edge > run.prefill.tokens:
            places = range(edge, floor_to(run.prefill.tokens, self._block), -self._block)
            path = [((ATTENTION, self._key(run, at)), True) for at in places]
            if self._mamba:
                path.insert(0, ((MAMBA, self._key(run, edge)), True))
            self._pool.save(path, now_s)

    def save(self, run: Run, now_s: float) -> None:
        """A prefill has ended."""
        if not self._pool:
            return
        block = self._block
        kept = run.prefill.checkpoints
        inside = [at for at in (*kept, own_checkpoints(self.layout, run.prefill.tokens)[1]) if at % block]
        whole = range(block, min(run.prefill.tokens, len(run.keys) * self._unit) + 1, block)
        places = [(at, ATTENTION, True) for at in (*whole, *inside)]
        if self._mamba:
            places += [(at, MAMBA, at in run.made) for at in {run.hit_tokens or 0, *run.made, *kept} if at]
        places.sort(reverse=True)
        self._pool.save([((group, self._key(run, at)), made) for at, group, made in places], now_s)
        superseded = run.superseded if run.prefill.placing else ()
        self._pool.mark_spare([(MAMBA, self._key(run, at)) for at in superseded])
        if run.copies and run.copies.holders:
            hot_tokens, holders = run.copies
            cool = [(group, self._key(run, at)) for at, group, _ in places if at > hot_tokens]
            self._pool.tell_holders(
                holders, cool, [(MAMBA, self._key(run, at)) for at in superseded if at > hot_tokens]
            )

    def release(self, run: Run) -> None:
        for member in zip(*(run.states[place] for place in sorted(run.states, reverse=True)), strict=True):
            self.pages.release(member)
        self.pages.release(reversed(run.attention))
        run.attention = []
        run.states = {}
        run.done_tokens = 0

    def reorder(self, run: Run, positions: Iterable[int], last: bool) -> None:
        for position in filter(None, positions):
            found = [self.pages.find(group, self._key(run, position)) for group in self._mamba]
            if all(found):
                self.pages.reorder(found, last)

    def _copy(self, table: Sequence[Page], place: int, reason: str) -> None:
        source = table[place]
        copy = self.pages.take(source.group)
        if reason == "hit":  # the run goes on in the copy
            table[place] = copy  # type: ignore[index]
            self._copied.append(source)
        else:  # the checkpoint moves to the copy
            keys = source.keys
            self.pages.unlist(source)
            for key in keys:
                self.pages.list(copy, key)
            self._copied.append(copy)

    def _key(self, run: Run, position: int) -> int:
        place = position // self._unit - 1
        return run.keys[place] if place < len(run.keys) else next(_answer_keys)

    def _reach(self, run: Run, held: Sequence[Masks], start: int) -> tuple[int, int]:
        """The hit, and that of attention alone."""
        tokens = run.prefill.tokens
        [(attention, _)] = longest_hits(self._attention_alone, held[:1], run.keys, tokens, self._bit, start)
        [(hit, _)] = longest_hits(self.layout, held, run.keys, attention + 1, self._bit, start)
        return hit, attention


class Endless:
    """One infinite cache for the whole fleet. It resumes anywhere, at once, from every prompt and answer so far.

    The running requests must still fit the device, where they share what they begin alike with.
    """

    full = False

    def __init__(self, layout: Layout, setup: Setup) -> None:
        self.layout = layout
        self._unreserved_tokens = setup.pages * setup.page_tokens
        self._state_tokens = setup.mamba_groups * setup.page_tokens
        self._held_tokens: dict[Run, int] = {}

    @property
    def free_tokens(self) -> int:
        return self._unreserved_tokens + sum(max(run.prefill.tokens - run.done_tokens, 0) for run in self._held_tokens)

    def look_up(self, run: Run) -> tuple[int, int]:
        return run.prefill.hit_tokens, run.prefill.hit_tokens

    def admit(self, run: Run, local: int, hit: int, reserved_tokens: int) -> bool:
        recent = islice(reversed(self._held_tokens), COMPARED_RUNS)
        shared = max((shared_units(run.keys, other.keys) for other in recent), default=0)
        tokens = run.context_tokens + self._state_tokens - shared * self.layout.match_tokens
        if tokens > self._unreserved_tokens:
            return False
        self._unreserved_tokens -= tokens
        self._held_tokens[run] = tokens
        run.done_tokens = hit
        return True

    def release(self, run: Run) -> None:
        self._unreserved_tokens += self._held_tokens.pop(run)

    def advance(self, run: Run, end: int) -> bool:
        run.done_tokens = end
        return True

    def restore(self, run: Run, start: int, hit: int, now_s: float) -> float:
        return now_s

    def _nothing(self, *args: object, **options: object) -> None:
        pass

    end_step = list = save = save_answer = reorder = _nothing
