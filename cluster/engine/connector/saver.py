"""The connector's scheduler side for writing: what goes to each tier, and which copies become spare."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cluster.engine.connector.work import Outcome, Work
from cluster.pool.disk import Disk
from cluster.pool.moves import Copy
from cluster.pool.peer_port import in_background
from cluster.pool.peers import PeerClient
from cluster.pool.store.names import entry_name, with_owner
from cluster.pool.table import TierTable
from cluster.prefix.layout import Layout, floor_to
from cluster.routing.placement import dropped_tokens, entries_of, own_checkpoints, resumes_after_answers


@dataclass
class _Path:
    """The entries along one request's tokens."""

    seen_blocks: list[int]  # for each group
    entries: dict[str, int] = field(default_factory=dict)  # with their positions
    superseded: dict[str, int] = field(default_factory=dict)
    shared: int = 0  # how many of the entries were last shared
    is_preempted: bool = False  # or has been


class _Shared(NamedTuple):
    """A path that is complete for now. Once it is saved, it goes to the store, and other pods' copies are spare."""

    entries: list[str]  # from the prompt's start
    holders: list[str]
    hot_entries: int  # so many of the first are never spare
    superseded: list[str]
    is_batch: bool  # then it stays in host memory, lest it push other classes' entries from the disk or the store
    single_use: list[str]  # these are spare here too


@dataclass
class _RunningSave:
    """One work's saves. Their device blocks are pinned until every rank has copied them."""

    copies: list[Copy] = field(default_factory=list)
    pinned: list[Any] = field(default_factory=list)
    batch_entries: set[str] = field(default_factory=set)  # among those of the copies
    paths: list[_Shared] = field(default_factory=list)
    ended_legs: list[str] = field(default_factory=list)  # requests for a decode pod that have nothing more to save
    answers: list[bool] = field(default_factory=list)  # from each rank


class Saver:
    def __init__(
        self,
        layout: Layout,
        space: str,
        manager: Any,
        host: TierTable,
        disk: Disk | None,
        peers: PeerClient | None,
        ranks: int,
        has_store: bool,
    ) -> None:
        self.superseded: list[str] = []  # for the store's evictor
        self.saved_legs: list[str] = []  # requests for a decode pod, whose prompts it can now restore
        self._ahead: dict[str, deque[str]] = {}  # of those still running: the attention pages not yet offered
        self._layout = layout
        self._space = space
        self._manager = manager
        self._host = host
        self._disk = disk
        self._peers = peers
        self._ranks = ranks
        self._has_store = has_store
        self._paths: dict[str, _Path] = {}
        self._answered: list[tuple[Any, _Path]] = []  # requests that have ended, with a state in their answer
        self._next = _RunningSave()
        self._flights: dict[int, _RunningSave] = {}
        self._hand_over_s: float | None = None
        self._unanswered_writes = 0

    @property
    def pins_blocks(self) -> bool:
        return bool(self._next.pinned or any(flight.pinned for flight in self._flights.values()))

    @property
    def busy(self) -> bool:
        unsent = self._next.copies or self._next.paths or self._next.ended_legs or self._answered
        return bool(unsent or self._flights or self._unanswered_writes or self._hand_over_s)

    def send(self, work: Work) -> None:
        """Adds what was noted up to the step before. By now that step's forward pass, and its drafter's, are queued."""
        flight = self._next
        self._next = _RunningSave()
        room = self._host.allocate([len(copy.groups) for copy in flight.copies])
        self._host.arriving.difference_update(copy.entry for copy in flight.copies[len(room) :])
        work.saves = flight.copies = flight.copies[: len(room)]
        for copy, slots in zip(flight.copies, room, strict=True):
            copy.slots = slots
        if flight.copies:
            self._flights[work.number] = flight
        elif self._flights and (flight.paths or flight.ended_legs):  # their entries may be among those on their way
            last = next(reversed(self._flights.values()))
            last.paths += flight.paths
            last.ended_legs += flight.ended_legs
            last.pinned += flight.pinned
        else:
            self._land(flight)
        lasting = [path.entries for path in flight.paths if not path.is_batch]
        if self._disk:
            work.disk = self._disk.plan(work.number, lasting, self._host)
        if self._has_store:
            work.writes = list(lasting)
            if self._hand_over_s and self._host.entries:
                work.writes.append(self._host.by_worth(with_spare=True))
            work.write_s = self._hand_over_s
            self._unanswered_writes += len(work.writes) * self._ranks
        self._hand_over_s = None

    def hand_over(self, seconds: float) -> None:
        self._hand_over_s = seconds

    def note_step(self, request: Any, computed_tokens: int, states: list[tuple[int, int, int]]) -> None:
        """`states` are the Mamba states that vLLM offers: (engine group, block id, position)."""
        states = [state for state in states if state[2] <= request.num_prompt_tokens]  # see `note_answers`
        if request.num_computed_tokens >= request.num_prompt_tokens and not states:
            return  # decoding
        path = self._path(request)
        self._note_states(request, path, states)
        self._note_blocks(request, path, computed_tokens)
        if computed_tokens >= request.num_prompt_tokens:
            self._note_partial_pages(request, path)
            self._share(request, path)

    def note_hit(self, request: Any, hit_tokens: int) -> None:
        """The checkpoint that a request resumes from is in use although it is not computed, as are those it keeps."""
        kept = (at for at in request.warmpod_checkpoints if at < hit_tokens)
        path = self._path(request)
        path.entries |= self._checkpoint_entries(request, [hit_tokens, *kept])
        path.superseded = self._checkpoint_entries(request, request.warmpod_superseded)
        self.superseded += path.superseded
        self._host.spare(path.superseded)
        if self._disk:
            self._disk.table.spare(path.superseded)

    def _checkpoint_entries(self, request: Any, positions: Iterable[int]) -> dict[str, int]:
        return {
            self._entry(request, index, at): at
            for position in positions
            for index, group in enumerate(self._layout.groups)
            for at in entries_of(group, position)
            if position % self._layout.match_tokens == 0 and 0 < at < request.num_prompt_tokens
        }

    def take_ahead(self) -> dict[str, list[str]]:
        """For each request that a decode pod waits for, the pages that have reached host memory since the last call."""
        landed = defaultdict(list)
        for request_id, entries in self._ahead.items():
            while entries and entries[0] not in self._host.arriving:
                entry = entries.popleft()
                if entry in self._host.entries:
                    landed[request_id].append(entry)
        return landed

    def note_end(self, request: Any) -> None:
        if request.warmpod_scheduler_hints.for_decode_pod:
            self._ahead.pop(request.request_id, None)
            self._next.ended_legs.append(request.request_id)
        path = self._paths.pop(request.request_id, None)
        if path is None:
            return
        if resumes_after_answers(self._layout):  # the next turn holds the answer too
            self._note_blocks(request, path, request.num_computed_tokens)
        if self._answer_edges(request):
            self._answered.append((request, path))
        else:
            self._share(request, path)

    def note_preempting(self, request: Any) -> None:
        """Saves the request's blocks that host memory lacks, since it will go on from them."""
        path = self._path(request)
        path.is_preempted = True
        path.seen_blocks = [0] * len(self._layout.groups)
        self._note_blocks(request, path, request.num_computed_tokens)
        is_answering = request.num_computed_tokens >= request.num_prompt_tokens
        if is_answering and request.warmpod_scheduler_hints.reused_tokens is not None:
            self._note_partial_pages(request, path)

    def note_preempted(self, request: Any) -> None:
        """Call it before any block is allocated again."""
        path = self._path(request)
        for edge in self._last_edges(request):
            if self._note_cached_checkpoint(request, path, edge) and not dropped_tokens(self._layout):
                break
        self._next.batch_entries.difference_update(path.entries)
        self._host.claim(path.entries)

    def note_answers(self) -> None:
        """Call it before a step is planned. vLLM lists an answer's last state only once the request has been freed."""
        for request, path in self._answered:
            for edge in self._answer_edges(request):
                if self._note_cached_checkpoint(request, path, edge):
                    break
            self._share(request, path)
        self._answered.clear()

    def _answer_edges(self, request: Any) -> range:
        """Where a chat's next turn may hit."""
        layout = self._layout
        if not (resumes_after_answers(layout) and any(group.kind == "mamba" for group in layout.groups)):
            return range(0)
        return self._last_edges(request)

    def _last_edges(self, request: Any) -> range:
        """The last two of an answer, since the steps that were in flight at its end may have run past one."""
        layout = self._layout
        last_edge = floor_to(len(request.block_hashes) * layout.scheme.unit_tokens, layout.block_tokens)
        return range(last_edge, request.num_prompt_tokens, -layout.block_tokens)[:2]

    def _note_cached_checkpoint(self, request: Any, path: _Path, position: int) -> bool:
        unit = self._layout.scheme.unit_tokens
        for index, group in enumerate(self._layout.groups):
            for at in entries_of(group, position):
                is_hashed = at <= len(request.block_hashes) * unit
                pool = self._manager.block_pool
                blocks = is_hashed and pool.get_cached_block(request.block_hashes[at // unit - 1], group.engine_groups)
                if not blocks:
                    return False
                self._note(request, path, index, at, blocks)
        return True

    def _path(self, request: Any) -> _Path:
        return self._paths.setdefault(request.request_id, _Path([0] * len(self._layout.groups)))

    def _entry(self, request: Any, group: int, position: int) -> str:
        block_hash = request.block_hashes[position // self._layout.scheme.unit_tokens - 1]
        return entry_name(self._space, group, with_owner(request.warmpod_owner, block_hash))

    def _note_states(self, request: Any, path: _Path, states: list[tuple[int, int, int]]) -> None:
        by_position: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        for engine_group, block_id, position in states:
            by_position[position][engine_group] = self._manager.block_pool.blocks[block_id]
        for position, blocks in by_position.items():
            for index, group in enumerate(self._layout.groups):
                if position % self._layout.match_tokens == 0 and all(each in blocks for each in group.engine_groups):
                    self._note(request, path, index, position, [blocks[each] for each in group.engine_groups])

    def _note_blocks(self, request: Any, path: _Path, computed_tokens: int) -> None:
        tables = self._manager.get_blocks(request.request_id).blocks
        for index, group in enumerate(self._layout.groups):
            if group.kind == "mamba":
                continue
            members = [tables[each] for each in group.engine_groups]
            for place in range(path.seen_blocks[index], min(computed_tokens // group.block_tokens, len(members[0]))):
                position = (place + 1) * group.block_tokens
                blocks = [table[place] for table in members]
                # Only what vLLM itself has cached: it leaves out unverified tokens, and windows that no hit can use.
                if all(block.block_hash_num_tokens == position for block in blocks):
                    self._note(request, path, index, position, blocks)
                elif group.kind == "full":
                    break
                path.seen_blocks[index] = place + 1

    def _note_partial_pages(self, request: Any, path: _Path) -> None:
        """The attention page that the prompt ends in, and that of each checkpoint, under vLLM's keys for them."""
        layout = self._layout
        tables = self._manager.get_blocks(request.request_id).blocks
        for index, group in enumerate(layout.groups):
            held_back = 0 if group.draft else max(layout.scheme.lookahead_tokens, 1)
            placed = (at + group.draft * layout.match_tokens for at in request.warmpod_checkpoints)
            ends = [max(request.num_prompt_tokens - held_back, 0), *placed] if group.kind == "full" else []
            for end in ends:
                if (position := floor_to(end, layout.match_tokens)) % group.block_tokens:
                    blocks = [tables[each][position // group.block_tokens] for each in group.engine_groups]
                    self._note(request, path, index, position, blocks)

    def _note(self, request: Any, path: _Path, group: int, position: int, blocks: list[Any]) -> None:
        if not path.is_preempted and self._can_stay_unsaved(request, group, position):
            return
        entry = self._entry(request, group, position)
        goes_ahead = request.warmpod_scheduler_hints.for_decode_pod and entry not in path.entries
        if goes_ahead and self._layout.groups[group].kind == "full":  # of other kinds, only the last entries are needed
            self._ahead.setdefault(request.request_id, deque()).append(entry)
        path.entries[entry] = position
        if entry in self._host.entries:
            self._host.use([entry])
        elif entry not in self._host.arriving:
            self._host.arriving.add(entry)
            self._manager.block_pool.touch(blocks)
            self._next.pinned += blocks
            if request.warmpod_is_batch:
                self._next.batch_entries.add(entry)
            ids = tuple(block.block_id for block in blocks)
            self._next.copies.append(Copy(entry, self._layout.groups[group].engine_groups, ids))

    def _can_stay_unsaved(self, request: Any, group: int, position: int) -> bool:
        """What a batch job will not use again is needed only after a preemption. By then its state would be gone."""
        scheduler_hints = request.warmpod_scheduler_hints
        reused_tokens = scheduler_hints.reused_tokens
        if reused_tokens is None or position <= reused_tokens or scheduler_hints.for_decode_pod:
            return False
        _, tail = own_checkpoints(self._layout, request.num_prompt_tokens)
        return position not in entries_of(self._layout.groups[group], tail)

    def _share(self, request: Any, path: _Path) -> None:
        reused_tokens = request.warmpod_scheduler_hints.reused_tokens
        ends_single_use = reused_tokens is not None and request.is_finished()
        if len(path.entries) > path.shared or ends_single_use:
            path.shared = len(path.entries)
            scheduler_hints = request.warmpod_scheduler_hints
            entries = sorted(path.entries, key=path.entries.__getitem__)
            hot_entries = sum(at <= scheduler_hints.hot_tokens for at in path.entries.values())
            superseded = [
                entry
                for entry, at in path.superseded.items()
                if at > scheduler_hints.hot_tokens and entry not in path.entries
            ]
            single_use = [entry for entry, at in path.entries.items() if ends_single_use and at > reused_tokens]
            shared = _Shared(
                entries, scheduler_hints.holders, hot_entries, superseded, request.warmpod_is_batch, single_use
            )
            self._next.paths.append(shared)

    def receive(self, outcome: Outcome) -> None:
        self._unanswered_writes -= len(outcome.written)
        for number, succeeded in outcome.saved:
            self._flights[number].answers.append(succeeded)
            if len(self._flights[number].answers) == self._ranks:
                self._land(self._flights.pop(number))

    def _land(self, flight: _RunningSave) -> None:
        self._manager.block_pool.free_blocks(reversed(flight.pinned))
        for copy in flight.copies:
            if all(flight.answers):
                self._host.add(copy.entry, copy.slots, is_batch=copy.entry in flight.batch_entries)
            else:
                self._host.abandon(copy.entry)
                self._host.free(copy.slots)
        self.saved_legs += flight.ended_legs
        for path in flight.paths:
            if not path.is_batch:
                self._host.claim(path.entries)
            used_ns = self._host.use(reversed(path.entries))  # its end leaves before its start, which it needs
            self._host.spare(path.single_use)
            if self._peers and path.holders and not path.is_batch:
                held = [entry for entry in reversed(path.entries[path.hot_entries :]) if entry in self._host.entries]
                for holder in path.holders:
                    in_background(self._peers.tell_spare(holder, path.superseded + held, used_ns))
